"""Symbolic sizes: one trace serves every size at which its guards hold."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import sympy
import torch

from lowwater.torch.compat import aten, shapes
from lowwater.torch.trace import Ref, Trace, Value, map_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True, slots=True)
class _Formula:
    """Stands in a trace for a number that depends on the sizes."""

    index: int


class Symbols:
    """The sizes of one trace. With no `sizes`, the trace is of one shape only."""

    def __init__(self, sizes: Sequence[float]) -> None:
        self.env = (
            shapes.ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
            if sizes
            else None
        )
        self.sizes = [shapes.new_size(self.env, i, n) for i, n in enumerate(sizes) if self.env]
        self._names = [str(size) for size in self.sizes]
        self._formulas: dict[sympy.Basic, _Formula] = {}
        self._guards = "True"
        self._evaluate: Callable[[dict[str, Any]], tuple[Any, ...]] = lambda _: ()

    def dispatch(self) -> AbstractContextManager[None]:
        """The context to trace in."""
        if self.env is None:
            return nullcontext()
        return shapes.symbolic_dispatch(
            [aten.matmul.default, aten.one_hot.default], _UPSAMPLERS, _LAYOUTS
        )

    def plain(self, number: Any) -> Any:
        """`number`, or a hashable stand-in for it if it is symbolic."""
        if not isinstance(number, SYMBOLIC):
            return number
        expression = shapes.expression(number)
        if expression.is_Integer:
            return int(expression)
        return self._formulas.setdefault(expression, _Formula(len(self._formulas)))

    def are_same(self, left: Any, right: Any) -> bool:
        """Compare nested sizes without adding a guard. Two symbols may have become one."""
        return bool(map_leaves(left, self.plain) == map_leaves(right, self.plain))

    def seal(self) -> None:
        """Take in the guards and formulas that tracing has added."""
        if self.env is not None:
            self._guards = shapes.guard_code(self.env, self.sizes)
            self._evaluate = shapes.evaluator(list(self._formulas))

    def admit(self, sizes: Sequence[float]) -> bool:
        return self.env is None or shapes.guards_hold(self.env, self._guards, sizes)

    def substitute(self, sizes: Sequence[float]) -> Callable[[Any], Any]:
        """A function that puts the numbers for `sizes` into an argument."""
        numbers = self._evaluate(dict(zip(self._names, sizes, strict=False)))

        def number(arg: Any) -> Any:
            return numbers[arg.index] if type(arg) is _Formula else arg

        def concrete(arg: Any) -> Any:
            if type(arg) is not Ref:
                return number(arg)
            shape, stride = tuple(map(number, arg.shape)), tuple(map(number, arg.stride))
            return Ref(arg.value, arg.dtype, shape, stride, number(arg.offset))

        return concrete

    def instantiate(self, trace: Trace, sizes: Sequence[float]) -> Trace:
        if self.env is None:
            return trace
        concrete = self.substitute(sizes)
        return replace(
            trace,
            values=tuple(Value(concrete(v.layout), v.device) for v in trace.values),
            forward=tuple(call.map(concrete) for call in trace.forward),
            backward=tuple(call.map(concrete) for call in trace.backward),
            outputs=map_leaves(trace.outputs, concrete),
            gradients=tuple(replace(g, refs=map_leaves(g.refs, concrete)) for g in trace.gradients),
        )


def _upsample(kernel: Any, image: torch.Tensor, size: Any, *rest: Any) -> Any:
    """The `vec` overload of an upsampler, whose own version needs concrete sizes."""
    *corners, scales = rest
    sides = image.shape[2:]
    if size is None:
        size = [
            side * int(scale) if scale == int(scale) else torch.sym_int(side * scale)
            for side, scale in zip(sides, scales, strict=True)
        ]
    return kernel(image, size, *corners, *(scales or [None] * len(sides)))


def _upsampled_gradient(gradient: torch.Tensor, _size: Any, image_shape: Any, *_: Any) -> Any:
    return gradient.new_empty(image_shape)


_MODES = (
    "nearest1d",
    "nearest2d",
    "nearest3d",
    "linear1d",
    "bilinear2d",
    "trilinear3d",
    "bicubic2d",
)
_PACKETS = {mode: getattr(aten, f"upsample_{mode}") for mode in _MODES}
_UPSAMPLERS: dict[Any, Callable[..., Any]] = {
    packet.vec: partial(_upsample, packet.default) for packet in _PACKETS.values()
}
_LAYOUTS: dict[Any, Callable[..., Any]] = {
    getattr(aten, f"upsample_{mode}_backward").default: _upsampled_gradient for mode in _PACKETS
}
