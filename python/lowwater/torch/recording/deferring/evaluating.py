"""Makes deferred results: whole where they fit, which changes no bit, and else slice by slice."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.planning.courses import NEVER, Slicing
from lowwater.torch.recording.deferring import programs
from lowwater.torch.recording.deferring.parts import Deferred, Part, chain_of
from lowwater.torch.running import source

COPIES = 3
"""A backward holds about so many tensors as wide as a chain's."""

# A slice takes at most these shares of the budget, and of the room that is left.
_SLICE_OF_BUDGET, _SLICE_OF_ROOM = 16, 6
_MOST_SLICES = 128


class Evaluator:
    def __init__(self, recorder: _core.Recorder) -> None:
        self._recorder: _core.Recorder = weakref.proxy(recorder)
        self._mode = weakref.ref(recorder)
        self.in_forward = self.so_far = Slicing()
        """How it has used slices."""

    def note(self, slicing: Slicing) -> None:
        self.so_far = slicing
        if not self._recorder.is_in_backward:
            self.in_forward = slicing

    def whole(self, part: Part) -> Tensor:
        if part.maker is None:
            return part.fetch()
        (tensor,) = self.evaluate([part])
        if part.maker is not None and self._recorder.is_recording:
            part.maker, part.saved = None, self._recorder.refer(tensor)
        return tensor

    def evaluate(self, targets: list[Part]) -> Sequence[Tensor]:
        """The results share one pass over their chain."""
        recorder = self._recorder
        chain, leaves = chain_of(targets)
        trace = programs.trace_of(chain, leaves, targets)
        widest = max(value.bytes for deferred in chain for value in deferred.results.values())
        peak = programs.program_for(trace, 1).peak_bytes
        need = max(peak, min(peak + widest, COPIES * widest))
        allowance = recorder.allowance(need)
        if recorder.is_recording and need <= allowance - recorder.fixed_bytes():
            del leaves
            return self._promote(chain, targets)

        operands = tuple(part.fetch() for part in leaves)
        room = allowance - recorder.fixed_bytes() - sum(part.value.bytes for part in targets)
        spare = self._worth_assembling(chain, leaves, room) if recorder.is_recording else None
        if spare is not None and spare not in targets:
            trace, room = (
                programs.trace_of(chain, leaves, [*targets, spare]),
                room - spare.value.bytes,
            )
        # Each slice reads the whole weight, so one much smaller than that only waits for memory.
        weight = max((part.value.bytes for part in leaves if part.value.bytes < widest), default=0)
        piece = max(min(max(allowance // _SLICE_OF_BUDGET, weight // 2), room // _SLICE_OF_ROOM), 1)
        slices = min(1 << (max(widest - 1, 0) // piece).bit_length(), _MOST_SLICES)
        program = programs.program_for(trace, slices)
        self._note_run(chain, COPIES * widest * program.is_split)
        with compat.without_autocast(), torch.no_grad():
            described = program.description
            results: Sequence[Tensor] = recorder.call(described.kernel, operands, None, described)
        if spare is not None and spare not in targets:
            spare.assembled = recorder.refer(results[-1])
            self.note(replace(self.so_far, assembled_bytes=spare.value.bytes))
        return results[: len(targets)]

    @staticmethod
    def _worth_assembling(chain: list[Deferred], leaves: list[Part], room: int) -> Part | None:
        """A chain's one saved result, if it fits beside another such or a weight's gradient."""
        saved = [part for deferred in chain for part in deferred.parts.values() if part.is_saved]
        if len(saved) != 1 or saved[0].assembled is not None or not any(d.flops for d in chain):
            return None
        beside = max(part.value.bytes for part in (*leaves, saved[0]))
        return saved[0] if saved[0].value.bytes + beside <= room else None

    def _promote(self, chain: list[Deferred], targets: list[Part]) -> list[Tensor]:
        """Make the calls whole after all, each recorded as the user's code asked for it."""
        recorder = self._recorder
        results: dict[int, Tensor] = {}
        wide_bytes, recorder.wide_bytes = recorder.wide_bytes, NEVER
        try:
            while chain:
                made = self._run(chain.pop(0))
                results |= {part.id: made[part.id] for part in targets if part.id in made}
                del made
        finally:
            recorder.wide_bytes = wide_bytes
        return [results[part.id] for part in targets]

    def _run(self, deferred: Deferred) -> dict[int, Tensor]:
        values: Any = {n: part.value for n, part in deferred.operands.items()} | deferred.results
        operands = {number: part.fetch() for number, part in deferred.operands.items()}
        with compat.without_autocast(), self.under_the_mode():
            made = source.for_one_call(deferred.call, values)(operands)
        for number, part in list(deferred.parts.items()):
            part.maker, part.saved = None, self._recorder.refer(made[number])
        return made

    def _note_run(self, chain: list[Deferred], whole_bytes: int) -> None:
        used = self.so_far
        repeated = sum(deferred.flops for deferred in chain if deferred.runs)
        for deferred in chain:
            deferred.runs += 1
        self.note(
            replace(
                used,
                is_used=used.is_used or whole_bytes > 0,
                repeated_flops=used.repeated_flops + repeated,
                whole_bytes=max(used.whole_bytes, whole_bytes),
            )
        )

    @contextmanager
    def under_the_mode(self) -> Iterator[None]:
        is_pushed = compat.innermost_mode() is not self._mode()
        if is_pushed:
            compat.push_mode(self._mode())
        try:
            yield
        finally:
            if is_pushed:
                compat.pop_mode()
