"""Calls a step through Dynamo. One graph is planned whole, and several are recorded."""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from lowwater.errors import BudgetError
from lowwater.plan import Plan
from lowwater.torch import compat
from lowwater.torch.compat import dynamo
from lowwater.torch.planning.courses import NEVER
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.settings import Settings
from lowwater.torch.recording.scope import Scope
from lowwater.torch.tracing import bridge, entries, region
from lowwater.torch.tracing.capture.recorder import UntraceableError
from lowwater.torch.tracing.comparison import CostlierError
from lowwater.torch.tracing.invocation import Invocation
from lowwater.torch.tracing.pieces import Pieces
from lowwater.torch.tracing.whole import WholeSteps

# As many as `torch.compile` allows a function.
_MOST_RETRACES = 8


class _LeftToTheRecorderError(Exception):
    """A step that is one graph cannot run as that. Nothing of it has happened yet."""

    def __init__(self, refusal: BudgetError | None) -> None:
        self.refusal = refusal


@dataclass
class _Route:
    """How one kind of call runs."""

    entry: dynamo.Compiled
    recorded_from: int = NEVER
    """The bytes of inputs from which it is recorded and not traced."""
    compared_up_to: int = -1
    """The most bytes of inputs at which it was recorded, to see what the default route needs."""
    retraces: int = 0
    """How many calls in a row have been traced anew."""


class Compiled:
    def __init__(self, step: Callable[..., Any], settings: Settings, limit: Limit) -> None:
        self._step = step
        self._routes: dict[Hashable, _Route] = {}
        self._whole, self._pieces = WholeSteps(settings, limit), Pieces(settings, limit)

    def call(
        self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[[], Plan | None]]:
        """The step's result, and a function that gives its plan."""
        route, size = self._route(scope, [*args, *kwargs.values()]), scope.outcome.input_bytes or 0
        recorded_from, compared_up_to = route.recorded_from, route.compared_up_to
        if size < recorded_from and route.retraces < _MOST_RETRACES and not dynamo.would_misread():
            call, drawn = _Call(self._whole, self._pieces, scope), random.getstate()
            before = route.entry.compilations
            try:
                with region.running(call, (args, kwargs)):
                    result = route.entry.run(self._step, args, kwargs)
            except CostlierError:
                recorded_from = size if size <= compared_up_to else recorded_from
                compared_up_to = max(size, compared_up_to)
            except (_LeftToTheRecorderError, dynamo.UnreadableError) as left:
                scope.traced_refusal = getattr(left, "refusal", None)
                recorded_from = size if scope.traced_refusal else 0
            else:
                route.retraces = (route.retraces + 1) * (route.entry.compilations > before)
                return result, self._whole.plan if call.is_whole else scope.outcome.plan
            random.setstate(drawn)  # Dynamo draws Python's numbers before its graph runs.
        scope.outcome.graphs = 0
        result = self._step(*args, **kwargs)
        # Not if the fault was in this call's arguments.
        route.recorded_from, route.compared_up_to = recorded_from, compared_up_to
        return result, scope.outcome.plan

    def _route(self, scope: Scope, args: Sequence[Any]) -> _Route:
        kind = entries.kind_of(self._step, args)
        if kind not in self._routes:
            with scope.lifted():
                dynamo.reconsider_containers()
                self._routes[kind] = _Route(entries.compiled(kind))
        return self._routes[kind]


class _Call:
    """One call of a fitted step. Whether it is one graph shows only when the first arrives."""

    def __init__(self, whole: WholeSteps, pieces: Pieces, scope: Scope) -> None:
        self._whole, self._pieces, self._scope = whole, pieces, scope
        self.is_whole = False
        self._graphs = 0

    def run_region(self, graph: region.Region, args: Sequence[Any]) -> Sequence[Any]:
        try:
            with self._scope.lifted():
                plain = graph.unwrapped(args)
                invocation = Invocation.of(graph.template(plain), plain)
                if graph.is_whole_step:
                    self._whole.prepare(invocation, plain)
        except (UntraceableError, BudgetError) as error:
            if graph.is_whole_step:
                refusal = error.with_traceback(None) if isinstance(error, BudgetError) else None
                raise _LeftToTheRecorderError(refusal) from None
            outputs: Sequence[Any] = graph.graph(*args)
            return outputs
        if not graph.is_whole_step:
            self._graphs = self._scope.outcome.graphs = self._graphs + 1
            return self._pieces.call(self._scope, invocation, plain)
        self.is_whole = True
        self._scope.cancel()
        with compat.without_dispatch_modes():
            return bridge.call(invocation, plain, self._whole)
