"""Calls a step through Dynamo. One graph is planned whole, and several are recorded."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lowwater.plan import Plan
from lowwater.torch import compat
from lowwater.torch.compat import dynamo
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.settings import Settings
from lowwater.torch.recording.scope import Scope
from lowwater.torch.tracing import entries, region
from lowwater.torch.tracing.capture.recorder import UntraceableError
from lowwater.torch.tracing.invocation import Invocation
from lowwater.torch.tracing.pieces import Pieces
from lowwater.torch.tracing.whole import WholeSteps


class Compiled:
    def __init__(self, step: Callable[..., Any], settings: Settings, limit: Limit) -> None:
        self._step = step
        self._entries: dict[Hashable, entries.Entry] = {}
        self._whole, self._pieces = WholeSteps(settings, limit), Pieces(settings, limit)

    def call(
        self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[[], Plan | None]]:
        """The step's result, and a function that gives its plan."""
        with scope.lifted():
            entry = self._entry([*args, *kwargs.values()])
        call = _Call(self._whole, self._pieces, scope)
        with region.running(call, (args, kwargs)):
            result = entry(self._step, args, kwargs)
        return result, self._whole.plan if call.is_whole else scope.outcome.plan

    def _entry(self, args: Sequence[Any]) -> entries.Entry:
        if compat.is_under_functorch():  # Dynamo would give up, on later calls too.
            return entries.enter
        kind = entries.kind_of(self._step, args)
        if kind not in self._entries:
            dynamo.reconsider_containers()
            self._entries[kind] = entries.compiled(kind)
        return self._entries[kind]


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
        except UntraceableError:
            outputs: Sequence[Any] = graph.graph(*args)
            return outputs
        if not graph.is_whole_step:
            self._graphs = self._scope.outcome.graphs = self._graphs + 1
            return self._pieces.call(self._scope, invocation, plain)
        self.is_whole = True
        self._scope.cancel()
        with compat.without_dispatch_modes():
            return self._whole.call(invocation, plain)
