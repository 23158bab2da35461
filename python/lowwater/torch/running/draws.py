"""Lets a random call be repeated with the numbers of its first run."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from lowwater.torch import devices, operators
from lowwater.torch.trace import Call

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


def _drawing_from(generator: torch.Generator, call: Call) -> Call | None:
    """Another thread may draw from the default generator at any moment, so it is a last resort."""
    target = operators.generator_form(call.target)
    if target is None:
        return None
    return replace(call, target=target, kwargs=call.kwargs | {"generator": generator})
