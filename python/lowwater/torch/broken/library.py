"""The graphs of a broken step, lowered and planned one at a time, and remembered."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, tee

from cachetools import LRUCache
from torch import Tensor

from lowwater.torch import planner
from lowwater.torch.capture.template import REMEMBERED_SIZES, Used
from lowwater.torch.lowering.lowered import Lowered, Part, Surroundings
from lowwater.torch.planner import Planner, Settings
from lowwater.torch.running.invocation import Shape
from lowwater.torch.running.program import Program
from lowwater.torch.trace import Trace

_REMEMBERED_GRAPHS = 16 * REMEMBERED_SIZES


@dataclass(frozen=True)
class Request:
    """Which graph to plan."""

    shape: Shape
    used: Used
    part: Part
    around: Surroundings


@dataclass(frozen=True)
class Choice:
    """A program, and which variant of the trace it runs: 0 unless it is split."""

    request: Request
    variant: int
    program: Program


class Library:
    """The graphs and lean programs of one fitted step."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._planner = Planner()
        self._traces: LRUCache[Hashable, Iterator[Trace]] = LRUCache(_REMEMBERED_GRAPHS)
        self._graphs: LRUCache[Hashable, Lowered | None] = LRUCache(_REMEMBERED_GRAPHS)
        self._lean: LRUCache[Hashable, tuple[Program, int]] = LRUCache(_REMEMBERED_GRAPHS)
        self._followed: LRUCache[Hashable, Choice | None] = LRUCache(_REMEMBERED_GRAPHS)

    def graph(
        self, request: Request, variant: int, inputs: Mapping[int, Tensor] | None
    ) -> Lowered | None:
        """Nothing, if the trace has no such variant. Measured, if `inputs` are given."""
        key = (request, variant, inputs is None)
        if key not in self._graphs:
            trace = self._variant(request, variant)
            self._graphs[key] = (
                None if trace is None else Lowered(trace, request.part, request.around, inputs)
            )
        return self._graphs[key]

    def _variant(self, request: Request, variant: int) -> Trace | None:
        """Rewrites take time, so each is made once, and only when it is asked for."""
        key = (request.shape, request.used)
        if key not in self._traces:
            self._traces[key] = self._settings.variants(request.shape.trace(request.used))
        self._traces[key], from_first = tee(self._traces[key])
        return next(islice(from_first, variant, None), None)

    def lean(self, request: Request, room: float, inputs: Mapping[int, Tensor]) -> Choice:
        """The least peak, split only if that is more than `room`."""
        sketches: list[Lowered] = []

        def attempt(sketch: Lowered) -> tuple[Choice, int]:
            variant = sketches.index(sketch)
            if (request, variant) not in self._lean:
                lowered = self.graph(request, variant, inputs)
                assert lowered is not None
                outcome = self._planner.lowest(lowered, least=True)
                self._lean[request, variant] = (
                    Program(lowered, outcome["schedule"]),
                    outcome["peak_bytes"],
                )
            program, peak = self._lean[request, variant]
            return Choice(request, variant, program), peak

        def variants() -> Iterator[Lowered]:
            while sketch := self.graph(request, len(sketches), None):
                sketches.append(sketch)
                yield sketch

        return planner.first_that_fits(variants(), room, attempt)[0]

    def follow(self, planned: Choice, shape: Shape, inputs: Mapping[int, Tensor]) -> Choice | None:
        """`planned`'s schedule for a graph of this shape, if it holds no more than it did."""
        if shape == planned.request.shape:
            return planned
        key = (planned, shape)
        if key not in self._followed:
            self._followed[key] = self._resize(planned, shape, inputs)
        return self._followed[key]

    def _resize(self, planned: Choice, shape: Shape, inputs: Mapping[int, Tensor]) -> Choice | None:
        old = planned.request
        ours, theirs = shape.template, old.shape.template
        if ours.results_kind != theirs.results_kind:
            return None
        # Templates number their arguments differently when some sizes are symbolic.
        positions = dict(zip(theirs.receivers, ours.receivers, strict=False))
        waiting = frozenset(positions[p] for p in old.around.waiting if p in positions)
        request = Request(shape, old.used, Part.WHOLE, Surroundings(False, shape.held, waiting))
        model = planned.program.lowered
        for real in (None, inputs):
            lowered = self.graph(request, planned.variant, real)
            if lowered is None or not lowered.is_no_larger_than(model):
                return None
        assert lowered is not None
        return Choice(request, planned.variant, Program(lowered, planned.program.schedule))
