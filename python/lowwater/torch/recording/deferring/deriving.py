"""Drafts the backward of a head and its loss, as autograd will ask for it, before autograd does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lowwater.torch.compat import aten
from lowwater.torch.kernels import execution
from lowwater.torch.recording.deferring import drafting
from lowwater.torch.recording.deferring.parts import Deferred, Part, numbers
from lowwater.torch.trace import Call, Ref, Value


@dataclass(frozen=True)
class _Window:
    ref: Ref
    part: Part

    def t(self) -> "_Window":
        shape, stride = self.ref.shape[::-1], self.ref.stride[::-1]
        return _Window(replace(self.ref, shape=shape, stride=stride), self.part)

    @property
    def is_by_columns(self) -> bool:
        return self.ref.stride == (1, self.ref.shape[0])


class Derived(NamedTuple):
    seed: Part
    """The loss's own gradient, which is one."""
    gradients: list[Part]


class _UnknownError(Exception):
    pass


def derive(loss: Deferred) -> Derived | None:
    """The gradients of the head's operands, if only calls of `_STEPS` lie between it and `loss`."""
    if loss.call.target is not aten.nll_loss_forward.default:
        return None
    args, (value, total_weight) = _arguments(loss), map(_whole, loss.parts.values())
    if value.ref.shape or not args[0].part.wants_gradient:
        return None
    seed = _one(value.part.value)
    try:
        gradient = _call(aten.nll_loss_backward.default, _whole(seed), *args, total_weight)
        while True:
            maker, gradient = _back_through_view(args[0], gradient)
            result, args = _whole(args[0].part), _arguments(maker)
            if maker.call.target in (aten.mm.default, aten.addmm.default):
                found = _of_product(gradient, *args[::-1])
                return Derived(seed, found) if found and not maker.call.kwargs else None
            if maker.call.target not in _STEPS or any(type(a) is _Window for a in args[1:]):
                return None
            gradient = _STEPS[maker.call.target](gradient, result, *args)
    except _UnknownError:
        return None


def _back_through_view(window: _Window, gradient: _Window) -> tuple[Deferred, _Window]:
    """The call that made `window`, and `gradient` in the shape of that call's result."""
    maker, layout = window.part.maker, window.part.value.layout
    is_reshaped = window.ref.numel == layout.numel and all(map(_is_by_rows, (window.ref, layout)))
    # A gradient for a seed of one would underflow, where the real seed is scaled up.
    if maker is None or not is_reshaped or layout.dtype == torch.float16:
        raise _UnknownError
    return maker, _Window(layout.on(gradient.part.id), gradient.part)


def _is_by_rows(ref: Ref) -> bool:
    return ref.is_dense and list(ref.stride) == sorted(ref.stride, reverse=True)


def _of_product(
    gradient: _Window, right: _Window, left: _Window, bias: _Window | None = None
) -> list[Part]:
    if any(operand and operand.part.maker for operand in (left, right, bias)):
        raise _UnknownError
    found = []
    for operand, factors in ((left, (gradient, right.t())), (right, (left.t(), gradient))):
        if operand.part.wants_gradient:
            flipped = [factor.t() for factor in reversed(factors)]
            found.append(_call(aten.mm.default, *flipped if operand.is_by_columns else factors))
    if bias and bias.part.wants_gradient:
        found.append(_call(aten.sum.dim_IntList, gradient, [0], True))
    return [window.part for window in found]


def _one(like: Value) -> Part:
    value = Value(like.layout.on(next(numbers)), like.device)
    number = value.layout.value
    call = Call(execution.filled, ((), (), value.layout.dtype, value.device, 1), {}, (number,))
    return drafting.parts_of(Deferred(call, {}, {number: value}, 0), is_end=False)[number]


def _whole(part: Part) -> _Window:
    return _Window(part.value.layout, part)


def _arguments(deferred: Deferred) -> list[Any]:
    args = deferred.call.args
    return [_Window(a, deferred.operands[a.value]) if type(a) is Ref else a for a in args]


def _call(op: Any, *args: Any, **kwargs: Any) -> _Window:
    drafted = drafting.draft(
        op, args, kwargs, lambda arg: (arg.ref, arg.part) if type(arg) is _Window else None
    )
    if drafted is None:
        raise _UnknownError
    return _whole(drafting.parts_of(drafted[0], is_end=False)[drafted[1].value])


# Each takes the gradient, the call's result and its arguments.
_STEPS: dict[Any, Callable[..., _Window]] = {
    aten._log_softmax.default: lambda g, result, x, dim, _: _call(
        aten._log_softmax_backward_data.default, g, result, dim, x.ref.dtype
    ),
    aten._to_copy.default: lambda g, _, x: _call(aten._to_copy.default, g, dtype=x.ref.dtype),
    aten.div.Tensor: lambda g, _, _x, number: _call(aten.div.Tensor, g, number),
    aten.mul.Tensor: lambda g, _, _x, number: _call(aten.mul.Tensor, g, number),
    aten.tanh.default: lambda g, result, _: _call(aten.tanh_backward.default, g, result),
}
