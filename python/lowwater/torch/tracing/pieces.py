"""Runs the graphs of a step that Dynamo cuts into several, with the recorder keeping the budget.

Each graph's fused calls are recorded as they run, and what its backward reads is saved as autograd
would save it. So one plan covers all the graphs, and the eager code between them.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

from cachetools import LRUCache
from torch import Tensor

from lowwater import _core
from lowwater.torch.planning.courses import NEVER
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.lowered import Lowered, Part, Surroundings
from lowwater.torch.planning.settings import Settings
from lowwater.torch.recording.deferring.stand_in import real
from lowwater.torch.recording.descriptions import Description
from lowwater.torch.recording.scope import Scope
from lowwater.torch.tracing import bridge, planner
from lowwater.torch.tracing.capture.template import REMEMBERED_SIZES, Used
from lowwater.torch.tracing.invocation import Invocation
from lowwater.torch.tracing.program import Program
from lowwater.torch.tracing.run import Run

# A graph is cut into slices unless its largest call leaves this share of the budget to the rest.
_SHARE_FOR_THE_REST = 0.25
# No rehearsal measures such a backward, so the recorder sets aside room for several slices.
_SLICES_AT_ONCE = 6


class Pieces:
    is_whole_step = False

    def __init__(self, settings: Settings, limit: Limit) -> None:
        self._settings, self._limit = settings, limit
        self._planner = planner.Planner()
        self._programs: LRUCache[Hashable, Program] = LRUCache(16 * REMEMBERED_SIZES)

    def call(self, scope: Scope, invocation: Invocation, args: Sequence[Any]) -> list[Any]:
        used = invocation.shape.template.likely_used
        with scope.lifted():
            program = self._program(invocation, used, Part.WHOLE, invocation.shape.held)
            invocation.run = _RecordedRun(scope.step, list(invocation.run.inputs.values()))
        # What its nodes saved is not where a rehearsal would find it.
        scope.step.decisions.can_rehearse = False
        if program.lowered.trace.is_split:
            scope.step.slicer.note_slices()
        invocation.program, invocation.used = program, used
        return bridge.call(invocation, args, self)

    def before_backward(self, invocation: Invocation, used: Used) -> None:
        if invocation.program is None or used != invocation.used:
            invocation.drop_saved()
            invocation.program = self._program(invocation, used, Part.RESUMED, invocation.held)
            invocation.used = used

    def _program(
        self, invocation: Invocation, used: Used, part: Part, held: frozenset[int]
    ) -> Program:
        around = Surroundings(False, held, invocation.non_leaves)
        key = (invocation.shape, used, part, around)
        with planner.lock:
            if key not in self._programs:
                room = (self._limit.bytes or float("inf")) * (1 - _SHARE_FOR_THE_REST)
                traces = planner.variants(invocation.shape.trace(used), self._settings)
                graphs = (Lowered(trace, part, around, None) for trace in traces)
                lowered = next(graphs)
                if lowered.floor > room:
                    finer = chain([lowered], graphs)
                    lowered, _ = planner.first_that_fits(
                        finer, room / _SLICES_AT_ONCE, lambda g: (g, g.floor)
                    )
                schedule = list(range(len(lowered.ops)))
                if part is Part.RESUMED:
                    schedule = self._planner.lowest(lowered, least=False)["schedule"]
                self._programs[key] = Program(lowered, schedule, is_recorded=True)
            return self._programs[key]


class _Sources(dict[int, Any]):
    """Saved inputs, which come back when they are read."""

    def __getitem__(self, value: int) -> Any:
        held = super().__getitem__(value)
        return held.fetch() if isinstance(held, _core.Saved) else held


class _RecordedRun(Run):
    def __init__(self, recorder: _core.Recorder, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self._recorder = recorder

    def forward(self, program: Program) -> list[Tensor]:
        wide_bytes = self._recorder.wide_bytes
        if program.lowered.trace.is_split:  # It has its own slices, so nothing is deferred.
            self._recorder.wide_bytes = NEVER
        try:
            outputs = super().forward(program)
        finally:
            self._recorder.wide_bytes = wide_bytes
        # The step may yet change an input, and the recorder keeps or remakes this version of it.
        self.sources = _Sources({value: self.save(t) for value, t in self.sources.items()})
        self.inputs = {}
        return outputs

    def save(self, tensor: Tensor) -> _core.Saved:
        return self._recorder.refer(tensor)

    def record(self, kind: str, kernel: Callable[..., Any], *operands: Any) -> Any:
        """A fused or Triton kernel reads memory itself, and makes no call that a mode sees."""
        described = Description(kind, kernel, written=getattr(kernel, "written", ()))
        return self._recorder.call(kernel, (*map(real, operands),), None, described)
