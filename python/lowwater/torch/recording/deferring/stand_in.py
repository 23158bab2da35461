"""A tensor with no memory, which the user's code takes for a wide result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.kernels import execution
from lowwater.torch.planning.courses import NEVER
from lowwater.torch.recording.deferring.parts import Part, layout_of, numbers
from lowwater.torch.recording.packing import Version
from lowwater.torch.running.far_tensor import FarTensor
from lowwater.torch.trace import Ref, Value


class Owner(Protocol):
    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def make_real(self, cell: "Cell") -> Tensor: ...


@dataclass(eq=False)
class Cell:
    """What the views of one deferred storage share."""

    owner: Owner
    part: Part
    """Its latest version."""
    recorder: object
    """It lives as long as anything that it deferred."""
    tensor: Tensor | None = None
    """Once something may write to it or point at it, this is the storage, for good."""

    def window(self, base: Tensor, ref: Ref) -> Tensor:
        return execution.window(base, ref.on(0), self.part.value.layout.on(0))


def _on_real_tensor(name: str) -> Callable[..., Any]:
    def method(self: "StandIn", *args: Any, **kwargs: Any) -> Any:
        with compat.without_torch_function():
            real = self.real_tensor().detach().requires_grad_(self.requires_grad)
        return getattr(real, name)(*args, **kwargs)

    return method


class StandIn(Tensor):
    cell: Cell

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls: Any, cell: Cell, ref: Ref) -> "StandIn":
        device = cell.part.value.device
        self: StandIn = compat.wrapper_tensor(
            cls, ref.shape, ref.stride, ref.offset, ref.dtype, device
        )
        self.cell = cell
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    @compat.never_traced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if FarTensor in types:  # It calls again, with plain tensors in its place.
            return NotImplemented
        found = (arg for arg in compat.tree_leaves((args, kwargs)) if isinstance(arg, StandIn))
        return next(found).cell.owner.dispatch(op, args, kwargs or {})

    @property
    def ref(self) -> Ref:
        return layout_of(self, self.cell.part.id, int(self.storage_offset()))

    def real_tensor(self) -> Tensor:
        return self.cell.window(self.cell.owner.make_real(self.cell), self.ref)

    @staticmethod
    def assign_data(tensor: Tensor, source: Tensor) -> None:
        if not isinstance(tensor, StandIn):
            tensor.data = real(source)
            return
        if not isinstance(source, StandIn):
            part = Part(
                Value(layout_of(source, next(numbers)), source.device), copy=source.detach()
            )
            cell = Cell(tensor.cell.owner, part, tensor.cell.recorder, part.copy)
            source = StandIn(cell, part.value.layout)
        with compat.without_subclasses():
            compat.TensorBase.data.__set__(tensor, source)
        tensor.cell = source.cell

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        return super().register_hook(lambda gradient: hook(real(gradient)))

    def retain_grad(self) -> None:
        super().register_hook(real)
        super().retain_grad()

    # Each of these reads memory without an operator.
    data_ptr = _on_real_tensor("data_ptr")
    numpy = _on_real_tensor("numpy")
    tolist = _on_real_tensor("tolist")
    untyped_storage = _on_real_tensor("untyped_storage")
    __array__ = _on_real_tensor("__array__")
    __deepcopy__ = _on_real_tensor("__deepcopy__")
    __dlpack__ = _on_real_tensor("__dlpack__")
    __format__ = _on_real_tensor("__format__")
    __reduce_ex__ = _on_real_tensor("__reduce_ex__")

    def __repr__(self) -> str:  # type: ignore[override]
        history = f"grad_fn=<{type(self.grad_fn).__name__}>"
        text: str = _on_real_tensor("__repr__")(self)
        return text.replace("requires_grad=True", history)


def real(tensor: Any) -> Any:
    return tensor.real_tensor() if isinstance(tensor, StandIn) else tensor


class SavedStandIn:
    """What autograd saves for a stand-in."""

    def __init__(self, recorder: _core.Recorder, tensor: StandIn) -> None:
        self.recorder = recorder
        self._cell, self._ref, self._version = tensor.cell, tensor.ref, Version(tensor)
        self._cell.part.is_saved = True

    def fetch(self) -> Tensor:
        self._version.check()
        self.recorder.begin_backward()
        cell = self._cell
        if cell.tensor is not None:
            return cell.window(cell.tensor, self._ref)
        if cell.part.assembled is not None and self.recorder.lifted_bytes == NEVER:
            return cell.window(cell.part.assembled.fetch(), self._ref)
        if cell.part.saved is None:
            return StandIn(cell, self._ref)
        # It was made whole after all, and the backward may yet want it in pieces.
        whole = _core.unpack(cell.part.saved)
        if isinstance(whole, StandIn):
            return StandIn(whole.cell, self._ref)
        return cell.window(whole, self._ref)
