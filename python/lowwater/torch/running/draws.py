"""Lets a random call be repeated with the numbers of its first run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowwater.torch.compat import OpOverload
from lowwater.torch.kernels import devices, operators
from lowwater.torch.trace import CPU, Call, leaves

T = TypeVar("T")

# Or steps in two threads could start from one state, and draw the same numbers.
_drawing = threading.RLock()


class Draws:
    """The generator state before each random call of one run."""

    def __init__(self) -> None:
        self._states: dict[int | None, Tensor] = {}

    def run(self, call: Call, device: torch.device, execute: Callable[[Call], T]) -> T:
        """Only a call's first run advances the default generator."""
        if call.draw in self._states:
            return replay(call, self._states[call.draw], device, execute)
        with _drawing:
            state = self._states[call.draw] = devices.generator_state(device)
            ours = torch.Generator(device).set_state(state)
            seeded = _drawing_from(ours, call)
            result = execute(seeded or call)
            if seeded:
                devices.set_generator_state(ours.get_state(), device)
            return result


def replay(call: Call, state: Tensor, device: torch.device, execute: Callable[[Call], T]) -> T:
    """Run `call` from `state`, and leave the default generator as it is."""
    if seeded := _drawing_from(torch.Generator(device).set_state(state), call):
        return execute(seeded)
    with _drawing, devices.generator_restored(device):
        devices.set_generator_state(state, device)
        return execute(call)


def draw_repeatably(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any] | None
) -> tuple[Any, Callable[..., Any] | None]:
    """Run a random operator. Also returns a kernel that draws the same numbers again."""
    kwargs = kwargs or {}
    if not operators.may_draw(op, args, kwargs):
        return op(*args, **kwargs), None
    tensors = (arg.device for arg in leaves(args) if isinstance(arg, Tensor))
    device = kwargs.get("device") or next(tensors, CPU)
    if device.type == "meta":
        return op(*args, **kwargs), None
    given = next((a for a in (*args, *kwargs.values()) if isinstance(a, torch.Generator)), None)
    generator = given or devices.default_generator(device)
    seeded = None if any(arg is given for arg in args if given) else operators.generator_form(op)
    with _drawing:
        start = generator.clone_state()

        def repeat(*args: Any, **kwargs: Any) -> Any:
            if seeded is not None:
                return seeded(*args, **kwargs | {"generator": start.clone_state()})
            with _drawing, _starting_from(generator, start):
                return op(*args, **kwargs)

        if seeded is None:
            return op(*args, **kwargs), repeat
        ours = start.clone_state()
        result = seeded(*args, **kwargs | {"generator": ours})
        generator.set_state(ours.get_state())
        return result, repeat


@contextmanager
def _starting_from(generator: torch.Generator, start: torch.Generator) -> Iterator[None]:
    now = generator.clone_state()
    generator.set_state(start.get_state())
    try:
        yield
    finally:
        generator.set_state(now.get_state())


def _drawing_from(generator: torch.Generator, call: Call) -> Call | None:
    """Another thread may draw from the default generator at any moment, so it is a last resort."""
    target = operators.generator_form(call.target)
    if target is None:
        return None
    return replace(call, target=target, kwargs=call.kwargs | {"generator": generator})
