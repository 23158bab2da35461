"""Has the commonest nodes of a backward make their gradients in less memory.

An activation or a linear layer writes its input's gradient over the value that it saved, and a
convolution makes its weight's gradient first, and spares a copy of its input's. The kernels are the
same, and so are the bits.
"""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowwater import _core
from lowwater.errors import CaptureError
from lowwater.torch import compat
from lowwater.torch.compat import Node, aten
from lowwater.torch.kernels import execution, operators
from lowwater.torch.recording.deferring.parts import layout_of
from lowwater.torch.trace import Ref

# Each saves one tensor, and makes one call with the gradient and that.
_ACTIVATIONS = "Elu Gelu Hardsigmoid Hardtanh LeakyRelu Relu Sigmoid Silu Softplus Tanh Threshold"


class _Thread(threading.local):
    rehearsed: Node = None


_thread = _Thread()


def prepare(saved: _core.Saved, tensor: Tensor) -> None:
    """A node is about to read `tensor`, and gets a mode for as long as it runs."""
    node = _thread.rehearsed or compat.running_node()
    kind = None if node is None else _MODES.get(node.name())
    if (
        kind is None
        or type(tensor) is not Tensor
        or torch.is_grad_enabled()
        or compat.is_transformed()
    ):
        return
    # A mode beneath ours might put a product off until what it reads is gone.
    if kind is _Linear and (compat.mode_count() or not _is_left_factor(node, saved)):
        return
    mode = kind(node, saved, tensor)
    compat.push_mode(mode)
    if _thread.rehearsed is None:
        # The engine would pop it too, but under a mode it adds no gradients in place.
        def end(*_: Any) -> None:
            handle.remove()
            if compat.mode_count() and compat.innermost_mode() is alive():
                compat.pop_mode()

        alive, handle = weakref.ref(mode), node.register_hook(partial(_core.untraced, end))


def rehearse(node: Node, inputs: Sequence[Tensor | None]) -> list[Any]:
    """Run `node` as the engine would."""
    _thread.rehearsed, modes, is_overwriting = node, compat.mode_count(), False
    try:
        returned = node(*inputs)
    finally:
        _thread.rehearsed = None
        while compat.mode_count() > modes:
            is_overwriting |= compat.innermost_mode().is_overwriting
            compat.pop_mode()
    outputs = returned if isinstance(returned, tuple) else [returned]
    # The engine never adds in place to a storage that Python has seen, nor to a view.
    return [g.view_as(g) if is_overwriting and _is_plain(g) else g for g in outputs]


class _Mode(compat.TorchDispatchMode):
    """It lasts for one node, and holds no tensor on the saved value."""

    def __init__(self, node: Node, saved: _core.Saved, tensor: Tensor) -> None:
        super().__init__()
        self._node, self._saved, self._storage = node, saved, tensor.untyped_storage()
        self._layout, self.is_overwriting = _layout(tensor), False
        self._is_retained = _thread.rehearsed is None and compat.is_graph_retained()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that does so would import it.

    @compat.never_traced
    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(op, args, kwargs or {})

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _is_on_saved(self, arg: Any) -> bool:
        return _is_plain(arg) and arg.untyped_storage() is self._storage

    def _surrender(self) -> bool:
        """Whether a result that is laid out as the saved value may take its place."""
        layout = self._layout
        fills_storage = layout.numel * layout.dtype.itemsize == self._storage.nbytes()
        self.is_overwriting = fills_storage and layout.is_dense and layout.dtype.is_floating_point
        return self.is_overwriting and self._saved.surrender(self._is_retained)

    def _in_its_place(self) -> Tensor:
        layout = self._layout
        return execution.on_storage(self._storage, layout.dtype, 0, layout.shape, layout.stride)


class _Activation(_Mode):
    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        form, tensors = operators.out_form(op), [a for a in args if isinstance(a, Tensor)]
        is_alike = all(_is_plain(t) and _layout(t) == self._layout for t in tensors)
        if form and is_alike and any(map(self._is_on_saved, tensors)) and self._surrender():
            return form[0](*args, **kwargs, **{form[1]: self._in_its_place()})
        return op(*args, **kwargs)


class _Linear(_Mode):
    """The weight's gradient reads the saved input, and the input's gradient does not."""

    _is_read = False
    _early: tuple[list[Ref], Tensor] | None = None
    """The operands of the weight's gradient, and that, if it was made before its turn."""

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is not aten.mm.default or not all(map(_is_plain, args)):
            return op(*args, **kwargs)
        if any(map(self._is_on_saved, args)):
            early, self._early, self._is_read = self._early, None, True
            if early is not None and early[0] != [*map(_layout, args)]:
                raise CaptureError(f"this torch's {self._node.name()} is unknown to Lowwater")
            return op(*args) if early is None else early[1]
        is_early = not self._is_read and self._will_be_read()
        # With a bias the input's gradient comes first, and with none the weight's does.
        is_expected = not is_early or self._node.name() == "AddmmBackward0"
        if not (is_expected and self._is_input_gradient(*args) and self._surrender()):
            return op(*args)
        saved = self._in_its_place()
        if is_early:
            gradient, is_by_columns = args[0], args[1].stride() == (args[1].shape[1], 1)
            operands = (gradient.t(), saved) if is_by_columns else (saved.t(), gradient)
            self._early = [*map(_layout, operands)], op(*operands)
        return aten.mm.out(*args, out=saved)

    def _will_be_read(self) -> bool:
        return _thread.rehearsed is not None or compat.will_run(self._node.next_functions[-1][0])

    def _is_input_gradient(self, gradient: Tensor, weight: Tensor) -> bool:
        shape = (gradient.shape[0], weight.shape[1])
        made = Ref(0, gradient.dtype, shape, (shape[1], 1))
        return made == self._layout and min(*shape, weight.shape[0]) > 1


class _Convolution(_Mode):
    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is not aten.convolution_backward.default or not all(map(_is_plain, args[:3])):
            return op(*args, **kwargs)
        *shared, (wants_input, wants_weight, wants_bias) = args
        is_small = operators.is_weight_small(args[1].nbytes, args[2].nbytes)
        if not (wants_input and wants_weight and is_small):
            return op(*args)
        # With strides it is the input's gradient that has the larger workspace.
        is_strided = max(args[4]) > 1
        if is_strided and not _may_stay_in_onednn(*shared):
            return op(*args)
        _, weight, bias = op(*shared, [False, True, wants_bias])
        if not is_strided:
            return op(*shared, [True, False, False])[0], weight, bias
        # Given its own kind of tensor, oneDNN runs the same kernel and leaves the result as it is.
        # Torch would hold that and two copies of it at once, and here each frees the one before.
        result = op(args[0].contiguous().to_mkldnn(), *shared[1:], [True, False, False])[0]
        result = result.reshape(-1)
        return result.reshape(args[1].shape).to_dense(), weight, bias


def _may_stay_in_onednn(
    gradient: Tensor, images: Tensor, filters: Tensor, _bias_sizes: Any, *settings: Any
) -> bool:
    return (
        (images.dim(), images.dtype) == (4, torch.float32)
        and 2 * gradient.nbytes <= images.nbytes
        and not compat.mode_count()
        and compat.convolves_by_onednn_in_rows(images, filters, *settings)
    )


_MODES: dict[str, type[_Mode]] = {
    **{f"{name}Backward{form}": _Activation for name in _ACTIVATIONS.split() for form in (0, 1)},
    "AddmmBackward0": _Linear,
    "ConvolutionBackward0": _Convolution,
    "MmBackward0": _Linear,
}


def _is_left_factor(node: Node, saved: _core.Saved) -> bool:
    return compat.saved_as(node, "mat1" if node.name() == "AddmmBackward0" else "self") is saved


def _is_plain(arg: Any) -> bool:
    return type(arg) in (Tensor, nn.Parameter) and arg.layout == torch.strided


def _layout(tensor: Tensor) -> Ref:
    return layout_of(tensor, 0, int(tensor.storage_offset()))
