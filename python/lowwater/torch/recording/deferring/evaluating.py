"""Makes deferred results: whole where they fit, which changes no bit, and else slice by slice."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.compat import aten
from lowwater.torch.planning.courses import NEVER, Slicing
from lowwater.torch.recording.deferring import programs
from lowwater.torch.recording.deferring.deriving import derive
from lowwater.torch.recording.deferring.early import Early
from lowwater.torch.recording.deferring.parts import Deferred, Part, chain_of
from lowwater.torch.running import source

COPIES = 3
"""A backward holds about so many tensors as wide as a chain's."""

# A slice takes at most these shares of the budget, and of the room that is left.
_SLICE_OF_BUDGET, _SLICE_OF_ROOM = 16, 6
_MOST_SLICES = 128


@dataclass(frozen=True)
class _Pass:
    """One run of a chain in slices."""

    chain: list[Deferred]
    targets: list[Part]
    given: dict[Part, Tensor]
    """The chain's real operands."""
    widest: int
    allowance: int
    room: int
    """What is left of that beside the targets, with all dropped that can be."""

    def slices_with(self, extras: Sequence[Part]) -> int:
        # Each slice reads the whole weight, so one much smaller than that only waits for memory.
        sizes = (part.value.bytes for part in self.given)
        weight = max((size for size in sizes if size < self.widest), default=0)
        wanted = max(self.allowance // _SLICE_OF_BUDGET, weight // 2)
        piece = max(min(wanted, (self.room - _bytes(extras)) // _SLICE_OF_ROOM), 1)
        return min(1 << (max(self.widest - 1, 0) // piece).bit_length(), _MOST_SLICES)

    def program_with(self, extras: Sequence[Part]) -> programs.Program:
        """It returns `extras` after the targets."""
        results = [*self.targets, *extras]
        trace = programs.trace_of(chain_of(results)[0], list(self.given), results)
        return programs.program_for(trace, self.slices_with(extras))


class Evaluator:
    def __init__(self, recorder: _core.Recorder) -> None:
        self._recorder: _core.Recorder = weakref.proxy(recorder)
        self._mode = weakref.ref(recorder)
        self.in_forward = self.so_far = Slicing()
        """How it has used slices."""
        self.may_derive = True
        """Whether the pass for a loss may make its head's gradients too."""
        self.early: weakref.WeakKeyDictionary[Part, Early] = weakref.WeakKeyDictionary()
        """Those gradients, by the scores that the loss read."""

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
        widest = max(value.bytes for deferred in chain for value in deferred.results.values())
        peak = programs.program_for(programs.trace_of(chain, leaves, targets), 1).peak_bytes
        need = max(peak, min(peak + widest, COPIES * widest))
        allowance = recorder.allowance(need)
        if recorder.is_recording and need <= allowance - recorder.fixed_bytes():
            del leaves
            return self._promote(chain, targets)

        given = {part: part.fetch() for part in leaves}
        room = allowance - recorder.fixed_bytes() - _bytes(targets)
        cut = _Pass(chain, targets, given, widest, allowance, room)
        if recorder.is_recording:
            return self._with_gradients(cut) or self._with_saved(cut) or self._run_pass(cut)
        return self._claim(cut) or self._run_pass(cut)

    def _run_pass(self, cut: _Pass, extras: Sequence[Part] = ()) -> Sequence[Tensor]:
        program = cut.program_with(extras)
        self._note_run(cut.chain, COPIES * cut.widest * program.is_split)
        with compat.without_autocast(), torch.no_grad():
            described, operands = program.description, tuple(cut.given.values())
            made: Sequence[Tensor] = self._recorder.call(
                described.kernel, operands, None, described
            )
        return made

    def _with_gradients(self, cut: _Pass) -> Sequence[Tensor] | None:
        """A loss's pass makes its head's gradients too, if they fit beside a scaled copy."""
        loss, targets = cut.chain[-1], cut.targets
        derived = derive(loss) if self.may_derive else None
        room = cut.room - sum(early.bytes for early in self.early.values())
        if derived is None or 2 * _bytes(derived.gradients) > room:
            return None
        program = cut.program_with(derived.gradients)
        if not program.is_split or program.peak_bytes > room:
            return None
        made = self._run_pass(cut, derived.gradients)
        _, total_weight, *gradients = map(self._recorder.refer, made)
        early = Early.of(derived, cut.chain, Part(targets[1].value, saved=total_weight), gradients)
        self.early[loss.operands[loss.call.refs[0].value]] = early
        held = early.bytes + COPIES * cut.widest // cut.slices_with(derived.gradients)
        unclaimed = self.so_far.unclaimed_flops + early.flops
        self.note(replace(self.so_far, unclaimed_flops=unclaimed, assembled_bytes=held))
        return made[: len(targets)]

    def _claim(self, cut: _Pass) -> list[Tensor] | None:
        """The targets, from gradients that the forward made, if those match and there is room."""
        operands = (part for deferred in cut.chain for part in deferred.operands.values())
        early = next(filter(None, map(self.early.get, operands)), None)
        if early is None or early.bytes > cut.room:
            return None
        if (found := early.find(cut.targets, cut.given)) is None:
            return None
        unclaimed = max(self.so_far.unclaimed_flops - early.flops, 0)
        self.note(replace(self.so_far, unclaimed_flops=unclaimed))
        gradients, seed = [saved.fetch() for saved in found[0]], found[1]
        with torch.no_grad():
            return [self._recorder.call(aten.mul.Tensor, (g, seed), None) for g in gradients]

    def _with_saved(self, cut: _Pass) -> Sequence[Tensor] | None:
        """A pass assembles its one saved result, if that fits beside another or a gradient."""
        chain = cut.chain
        saved = [part for deferred in chain for part in deferred.parts.values() if part.is_saved]
        if len(saved) != 1 or saved[0].assembled is not None or not any(d.flops for d in chain):
            return None
        (spare,) = saved
        beside = max(part.value.bytes for part in (*cut.given, spare))
        if spare in cut.targets or spare.value.bytes + beside > cut.room:
            return None
        *results, assembled = self._run_pass(cut, saved)
        spare.assembled = self._recorder.refer(assembled)
        self.note(replace(self.so_far, assembled_bytes=spare.value.bytes))
        return results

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


def _bytes(parts: Sequence[Part]) -> int:
    return sum(part.value.bytes for part in parts)
