"""A tensor that lives far. Any operator works on it, by fetching it for as long as it runs."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.compat import aten
from lowwater.torch.kernels import execution, operators
from lowwater.torch.running.places import BLOCK_BYTES
from lowwater.torch.running.stream import Stowed, Stream
from lowwater.torch.trace import leaves, map_leaves


def _on_host(name: str, may_change: bool = False) -> Callable[..., Any]:
    def method(self: "FarTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.on_host(may_change), name)(*args, **kwargs)

    return method


class FarTensor(Tensor):
    stowed: Stowed

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls: Any, stowed: Stowed, layout: execution.Layout) -> "FarTensor":
        dtype, offset, shape, stride = layout
        self: FarTensor = compat.wrapper_tensor(
            cls, shape, stride, offset, dtype, stowed.stream.device
        )
        self.stowed = stowed
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def of(cls, tensor: Tensor, stream: Stream, name: Hashable) -> "FarTensor":
        """It takes over from `tensor`, which nothing may change afterwards."""
        storage = tensor.untyped_storage()
        stowed = Stowed(stream, name, storage.nbytes())
        stowed.store(storage)
        return cls(stowed, execution.layout_in_storage(tensor))

    @classmethod
    @compat.never_traced
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    def fetched(self) -> Tensor:
        """A plain copy. In a recorded step it can be dropped and fetched again."""
        fetch = partial(_fetch, self.stowed, self.stowed.version)
        recorder: Any = next((m for m in compat.modes() if isinstance(m, _core.Recorder)), None)
        whole = fetch() if recorder is None else recorder.load(fetch)
        with compat.without_dispatch_modes():
            return execution.on_storage(whole.untyped_storage(), *execution.layout_in_storage(self))

    def elements(self, start: int, stop: int) -> Tensor:
        """A plain copy of a part of it, if it is contiguous and fills its storage."""
        storage = self.stowed.load(start * self.itemsize, stop * self.itemsize)
        return execution.on_storage(storage, self.dtype, 0, (stop - start,), (1,))

    def on_host(self, may_change: bool) -> Tensor:
        with compat.without_dispatch_modes():
            plain = execution.on_storage(
                self.stowed.on_host(may_change), *execution.layout_in_storage(self)
            )
        return self._as_plain(plain)

    def _as_plain(self, plain: Tensor) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(plain, self.requires_grad)
        return plain.requires_grad_(self.requires_grad)

    @staticmethod
    def assign_data(tensor: Tensor, source: Tensor) -> None:
        """As in eager, `tensor` leaves its old bytes alone and shares those of `source`."""
        if tensor.is_leaf and type(tensor) in (Tensor, nn.Parameter, FarTensor):
            if source is not tensor:
                become(tensor, source.data)
        else:
            tensor.data = source.fetched() if isinstance(source, FarTensor) else source

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._as_plain(self.fetched())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_plain(self.fetched()))

    def tolist(self) -> Any:
        return self.fetched().tolist()

    # Each of these reads memory without an operator. Saving so takes none of the device's.
    data_ptr = _on_host("data_ptr")
    numpy = _on_host("numpy", may_change=True)
    untyped_storage = _on_host("untyped_storage")
    __array__ = _on_host("__array__", may_change=True)
    __dlpack__ = _on_host("__dlpack__", may_change=True)
    __reduce_ex__ = _on_host("__reduce_ex__")


# Clipping then takes the same kernels as in eager.
compat.allow_in_foreach(FarTensor)


def become(tensor: Tensor, other: Tensor) -> None:
    """The very object `tensor` is from now on what `other` was, far or near."""
    is_parameter = isinstance(tensor, nn.Parameter)
    compat.replace_contents(tensor, other)
    for name in ("stowed", compat.IS_PARAMETER):
        vars(tensor).pop(name, None)
    if isinstance(other, FarTensor):
        tensor.__class__ = FarTensor
        vars(tensor).update({"stowed": other.stowed, compat.IS_PARAMETER: is_parameter})
    else:
        tensor.__class__ = nn.Parameter if is_parameter else Tensor


def in_blocks(tensor: Tensor, most_bytes: int) -> Iterator[tuple[int, int]]:
    """Ranges of its elements, whose bytes are whole blocks in any type."""
    step = max(most_bytes // tensor.itemsize // BLOCK_BYTES, 1) * BLOCK_BYTES
    return ((at, min(at + step, tensor.numel())) for at in range(0, tensor.numel(), step))


def is_flat(tensor: Tensor) -> bool:
    """Whether its elements fill its storage, in order."""
    is_far = isinstance(tensor, FarTensor)
    return tensor.is_contiguous() and (not is_far or tensor.nbytes == tensor.stowed.count)  # type: ignore[attr-defined]


class SavedFar:
    """What autograd saves for a far tensor. Only plain tensors then reach the backward."""

    def __init__(self, recorder: _core.Recorder, tensor: FarTensor) -> None:
        self.recorder, self._saved = recorder, recorder.save(tensor)

    def fetch(self) -> Tensor:
        far = self._saved.fetch()
        return far.fetched() if isinstance(far, FarTensor) else far


def _fetch(stowed: Stowed, version: int) -> Tensor:
    if stowed.version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace"
            " operation: an offloaded weight was changed after the forward read it"
        )
    with compat.without_dispatch_modes():
        return execution.bytes_of(stowed.load(), 0, stowed.count)


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Under inference mode even `to` and `reshape` arrive whole.
    if op.is_view and (decomposed := op.decompose(*args, **kwargs)) is not NotImplemented:
        return decomposed
    if (op.is_view or op is aten._unsafe_view.default) and isinstance(args[0], FarTensor):
        return _view(op, args, kwargs)
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], FarTensor):
        if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            raise RuntimeError(f"{op} cannot change the storage of a tensor that is offloaded")
        with compat.without_subclasses():
            return op(*args, **kwargs)
    if "foreach" in op.name() and len(args[0]) > 1:
        return _one_by_one(op, args, kwargs)
    changed = [t for t in operators.mutated(op, args, kwargs) if isinstance(t, FarTensor)]
    if not changed:
        return _call(op, args, kwargs, FarTensor.fetched)
    with compat.without_dispatch_modes():
        if op is aten.add_.Tensor and not kwargs and _are_alike(*args):
            return _accumulate(*args)
        return _change(op, args, kwargs, changed)


def _call(op: Any, args: Any, kwargs: dict[str, Any], plain: Callable[[FarTensor], Tensor]) -> Any:
    def near(arg: Any) -> Any:
        return map_leaves(arg, lambda leaf: plain(leaf) if isinstance(leaf, FarTensor) else leaf)

    return op(*near(tuple(args)), **{name: near(arg) for name, arg in kwargs.items()})


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base: FarTensor = args[0]
    with compat.without_dispatch_modes():
        storage = torch.UntypedStorage(base.stowed.count, device="meta")
        views = op(
            execution.on_storage(storage, *execution.layout_in_storage(base)), *args[1:], **kwargs
        )
    if any(view.is_conj() or view.is_neg() for view in leaves(views)):
        return _call(op, args, kwargs, FarTensor.fetched)
    with torch.inference_mode(base.is_inference()):  # A view shares its base's version.
        return map_leaves(
            views, lambda view: FarTensor(base.stowed, execution.layout_in_storage(view))
        )


def _one_by_one(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def member(arg: Any, at: int) -> Any:
        is_list = isinstance(arg, list | tuple) or (type(arg) is Tensor and arg.dim() == 1)
        return arg[at : at + 1] if is_list and len(arg) == len(args[0]) else arg

    results = [op(*(member(arg, at) for arg in args), **kwargs) for at in range(len(args[0]))]
    return None if results[0] is None else list(leaves(results))


def _change(op: Any, args: Any, kwargs: dict[str, Any], changed: list[FarTensor]) -> Any:
    storages: dict[Stowed, torch.UntypedStorage] = {}
    given: dict[int, tuple[Tensor, FarTensor]] = {}

    def plain(far: FarTensor) -> Tensor:
        if far.stowed not in storages:
            storages[far.stowed] = far.stowed.load()
        near = execution.on_storage(storages[far.stowed], *execution.layout_in_storage(far))
        given[id(near)] = near, far
        return near

    result = _call(op, args, kwargs, plain)
    for stowed in {far.stowed for far in changed}:
        stowed.store(storages[stowed])
    changed[0].stowed.stream.settle()
    return map_leaves(result, lambda leaf: given[id(leaf)][1] if id(leaf) in given else leaf)


def _are_alike(total: Tensor, more: Any) -> bool:
    is_plain = type(more) is Tensor and more.layout == torch.strided and more.is_contiguous()
    return is_plain and is_flat(total) and (more.shape, more.dtype) == (total.shape, total.dtype)


def _accumulate(total: FarTensor, more: Tensor) -> Tensor:
    """No rehearsal foresees the sum of two gradients, so it must not need the whole of one."""
    stowed = total.stowed
    for start, stop in in_blocks(total, stowed.stream.window // 8):
        part = _core.uncounted(partial(total.elements, start, stop))
        stowed.store(part.add_(more.view(-1)[start:stop]).untyped_storage(), start * total.itemsize)
        stowed.stream.settle()
    return total
