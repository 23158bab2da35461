"""Turns a call into a deferred one, if the rules of slicing describe it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowwater.torch.kernels import costs, execution, operators
from lowwater.torch.recording.deferring import shapes
from lowwater.torch.recording.deferring.parts import Deferred, Part, layout_of, numbers
from lowwater.torch.rewriting.splitting import losses, rules
from lowwater.torch.trace import CPU, Call, Ref, Value, leaves, map_leaves

Operand = Callable[[Any], tuple[Ref, Part] | None]
"""Gives the window and the part for an argument that is a tensor."""


def draft(
    op: Any, args: Any, kwargs: dict[str, Any], operand: Operand
) -> tuple[Deferred, Any] | None:
    """The deferred call, and what it returns with a `Ref` in place of each tensor."""
    operands: dict[int, Part] = {}

    def traced(arg: Any) -> Any:
        if (found := operand(arg)) is None:
            return arg
        operands[found[1].id] = found[1]
        return found[0]

    args = map_leaves(tuple(args), traced)
    kwargs = {name: map_leaves(arg, traced) for name, arg in kwargs.items()}
    devices = {part.value.device for part in operands.values()}
    device = next(iter(devices - {CPU}), CPU)
    if torch.Tag.nondeterministic_seeded in op.tags and operators.may_draw(op, args, kwargs):
        return None
    if (kwargs.get("device") or device) != device:
        return None
    try:
        sized = shapes.results_of(op, args, kwargs)
    except Exception:  # The real call will raise the error that the user should see, if any.
        return None

    results: dict[int, Value] = {}
    updates: tuple[tuple[int, int], ...] = ()
    if changed := operators.mutated(op, args, kwargs):
        old, new = changed[0].value, next(numbers)
        if changed != [args[0]] or operands[old].maker is None:
            return None
        results[new], updates = Value(operands[old].value.layout.on(new), device), ((old, new),)
        returned = args[0].on(new)
    else:

        def declared(result: Any) -> Any:
            if not isinstance(result, Tensor):
                return result
            layout = layout_of(result, next(numbers))
            results[layout.value] = Value(layout, device)
            return layout

        returned = map_leaves(sized, declared)
    fresh = tuple(r.value if type(r) is Ref and not updates else None for r in leaves(returned))
    call = Call(op, args, kwargs, fresh, updates)
    if op in operators.FILLS:
        fill = (returned.shape, returned.stride, returned.dtype, device, operators.FILLS[op])
        call, operands = replace(call, target=execution.filled, args=fill, kwargs={}), {}
    values: Any = {number: part.value for number, part in operands.items()} | results
    if op not in losses.FORWARDS and rules.axes_of(call, values) is None:
        return None
    return Deferred(call, operands, results, costs.flops(call, values)), returned


def parts_of(deferred: Deferred, is_end: bool) -> dict[int, Part]:
    parts = {
        n: Part(value, deferred, is_end=is_end, was_deferred=True)
        for n, value in deferred.results.items()
    }
    deferred.parts.update(parts)
    return parts
