"""Lets a random call be repeated with the numbers of its first run."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowwater.torch.compat import OpOverload
from lowwater.torch.kernels import devices, operators
from lowwater.torch.trace import CPU, leaves

Kernel = Callable[..., Any]

# Or steps in two threads could start from one state, and draw the same numbers.
_drawing = threading.RLock()


class Draws(dict[int, Kernel]):
    """For each random call of one run, a kernel that repeats it."""

    def first(
        self, number: int, target: Kernel, device: torch.device, /, *args: Any, **kwargs: Any
    ) -> Any:
        result, self[number] = _draw(target, devices.default_generator(device), args, kwargs)
        return result


def draw_repeatably(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any] | None
) -> tuple[Any, Kernel | None]:
    """Run a random operator. Also returns a kernel that draws the same numbers again."""
    kwargs = kwargs or {}
    if not operators.may_draw(op, args, kwargs):
        return operators.quickest(op)(*args, **kwargs), None
    tensors = (arg.device for arg in leaves(args) if isinstance(arg, Tensor))
    device = kwargs.get("device") or next(tensors, CPU)
    if device.type == "meta":
        return op(*args, **kwargs), None
    given = next((a for a in (*args, *kwargs.values()) if isinstance(a, torch.Generator)), None)
    return _draw(op, given or devices.default_generator(device), args, kwargs)


def without_advancing(target: Kernel, device: torch.device) -> Kernel:
    """`target`, leaving the default generator as it is."""
    generator = devices.default_generator(device)
    return partial(_repeat, target, generator, generator.clone_state())


def _draw(
    target: Kernel, generator: torch.Generator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Kernel]:
    with _drawing:
        start = generator.clone_state()
        repeat = partial(_repeat, target, generator, start)
        if (seeded := _seeded(target, args)) is None:
            return target(*args, **kwargs), repeat
        ours = start.clone_state()
        result = seeded(*args, **kwargs | {"generator": ours})
        generator.set_state(ours.get_state())
        return result, repeat


def _repeat(
    target: Kernel, generator: torch.Generator, start: torch.Generator, /, *args: Any, **kwargs: Any
) -> Any:
    if seeded := _seeded(target, args):
        return seeded(*args, **kwargs | {"generator": start.clone_state()})
    with _drawing:
        now = generator.clone_state()
        generator.set_state(start.get_state())
        try:
            return target(*args, **kwargs)
        finally:
            generator.set_state(now.get_state())


def _seeded(target: Kernel, args: Sequence[Any]) -> Kernel | None:
    """Another thread may draw from the default generator at any moment, so it is a last resort."""
    is_given = any(isinstance(arg, torch.Generator) for arg in args)
    return None if is_given else operators.generator_form(target)
