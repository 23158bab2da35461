"""Plans and runs a step that is one graph."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, tee
from typing import Any

from cachetools import LRUCache
from torch import Tensor

from lowwater import _core
from lowwater.plan import Plan, Reach
from lowwater.torch import compat
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.lowered import Lowered, Part, Surroundings, largest_call
from lowwater.torch.planning.search import as_scheduled, checkpoints_of, traffic_of
from lowwater.torch.planning.settings import Settings
from lowwater.torch.trace import Trace
from lowwater.torch.tracing import buckets, comparison, planner
from lowwater.torch.tracing.capture.template import REMEMBERED_SIZES, Used
from lowwater.torch.tracing.invocation import Invocation
from lowwater.torch.tracing.planner import Planner
from lowwater.torch.tracing.program import Program

# A trace copies its small inputs, which should not decide between the routes.
_AS_MUCH = 1.01
_RESUMED = "This backward was not foreseen, so it starts with nothing saved. Only it is shown."


class WholeSteps:
    """The plans of one fitted step, by size and by which results get a gradient."""

    is_whole_step = True

    def __init__(self, settings: Settings, limit: Limit) -> None:
        self._settings, self._limit = settings, limit
        self._latest: Plan | None = None
        self._planner = Planner(settings.strategy)
        self._estimator = Planner(settings.strategy)
        """For graphs whose workspaces are not measured."""
        self._plans: LRUCache[Hashable, tuple[Program, Plan]] = LRUCache(REMEMBERED_SIZES)
        self._used: dict[Hashable, Used] = {}

    def plan(self) -> Plan | None:
        return self._latest

    def prepare(self, invocation: Invocation, args: Sequence[Any]) -> None:
        """Give `invocation` a program, or raise `BudgetError` or `CostlierError`."""
        shape = invocation.shape
        used = self._used.get(shape.template.results_kind, shape.template.likely_used)
        trace = shape.trace(used)
        self._limit.observe(
            trace.device, (args[p] for p in shape.template.receivers if args[p].is_leaf)
        )
        # A hook may communicate, and a bucket would leave its order to chance.
        is_hooked = any(compat.has_hooks(args[position]) for position in shape.template.receivers)
        around = Surroundings(True, trace.saved_outputs, invocation.non_leaves)
        invocation.program = self._program(invocation, used, Part.WHOLE, around, not is_hooked)
        invocation.used = used

    def before_backward(self, invocation: Invocation, used: Used) -> None:
        if invocation.program is not None:
            self._used[invocation.shape.template.results_kind] = used
            if used == invocation.used:
                return
        invocation.drop_saved()
        around = Surroundings(True, invocation.held, invocation.non_leaves, invocation.buckets)
        invocation.program = self._program(invocation, used, Part.RESUMED, around, may_join=False)
        invocation.used = used

    def _program(
        self, invocation: Invocation, used: Used, part: Part, around: Surroundings, may_join: bool
    ) -> Program:
        shape, inputs = invocation.shape, invocation.run.inputs
        around = replace(around, offload=self._limit.offload)
        key = (shape, used, part, around, may_join)
        with planner.lock:
            if key not in self._plans:
                unfused = shape.trace(used)
                traces = planner.variants(unfused, self._settings)
                fused = next(traces)
                if part is Part.WHOLE and self._limit.bytes is None:
                    self._refuse_costlier(unfused, Lowered(fused, part, around, None), inputs)
                lowered = (self._lower(t, part, around, inputs) for t in chain([fused], traces))
                order = shape.template.receivers[::-1] * may_join
                self._plans[key] = self._plan(next(lowered), lowered, inputs, order)
            program, plan = self._plans[key]
        self._latest = plan
        return program

    def _refuse_costlier(self, unfused: Trace, ours: Lowered, inputs: dict[int, Tensor]) -> None:
        """A trace that is in doubt may take only what an earlier call has needed."""
        most, estimate = self._limit.granted * _AS_MUCH, partial(self._need, self._estimator)
        # Measuring takes memory too, so it comes last.
        if comparison.is_in_doubt(unfused, ours, estimate) and (
            estimate(ours) > most or self._need(self._planner, ours.measured(inputs)) > most
        ):
            raise comparison.CostlierError

    def _need(self, searcher: Planner, lowered: Lowered) -> int:
        """The budget that a graph would get, where that depends on the graph."""
        if self._limit.is_lowest:
            return searcher.lowest(lowered, least=self._limit.is_least)["peak_bytes"]
        return self._limit.for_peak(planner.plain_peak(lowered))

    def _lower(
        self, trace: Trace, part: Part, around: Surroundings, inputs: dict[int, Tensor]
    ) -> Lowered:
        """Measured at once, unless measuring might take more than the budget."""
        is_safe = self._limit.bytes is None or largest_call(trace) <= self._limit.bytes
        return Lowered(trace, part, around, inputs if is_safe else None)

    def _plan(
        self,
        unsplit: Lowered,
        splits: Iterator[Lowered],
        inputs: dict[int, Tensor],
        order: list[int],
    ) -> tuple[Program, Plan]:
        """The gradients of the arguments in `order` may leave in buckets."""
        limit = self._limit
        if limit.bytes is not None and unsplit.floor <= limit.bytes:
            unsplit = unsplit.measured(inputs)
        plain_peak = planner.plain_peak(unsplit)

        if limit.is_lowest and unsplit.part is Part.WHOLE:
            lowered, outcome = unsplit, self._planner.lowest(unsplit, least=limit.is_least)
            budget = limit.grant(outcome["peak_bytes"])
        elif limit.is_lowest:
            lowered, outcome = unsplit, self._planner.within(unsplit, limit.granted)
            budget = limit.grant(outcome["peak_bytes"])
        else:
            lowered, outcome, budget = self._fit(unsplit, splits, plain_peak, inputs)
        reach = _reach(lowered, budget)
        if order and not outcome["transfers"]:
            lowered, outcome = _in_buckets(lowered, outcome, order, budget, inputs)
        program = Program(lowered, outcome["schedule"], outcome["transfers"])
        plan = Plan(
            peak_bytes=outcome["peak_bytes"],
            budget_bytes=budget,
            plain_peak_bytes=plain_peak,
            floor_bytes=unsplit.floor,
            extra_flops=outcome["added_flops"],
            extra_cost=outcome["added_cost"],
            split=lowered.trace.is_split,
            graphs=1,
            checkpoints=checkpoints_of(lowered.graph, outcome),
            graph=lowered.graph,
            plan_json=outcome["plan_json"],
            unplanned=unsplit.graph,
            backward_phase=1,
            peak_cause=lowered.describe(outcome["peak_op"] or 0),
            reach=reach,
            listing=lambda: program.source,
            notes=() if lowered.part is Part.WHOLE else (_RESUMED,),
            offloaded_bytes=outcome["offloaded_bytes"],
            traffic=traffic_of(outcome),
        )
        return program, plan

    def _fit(
        self,
        unsplit: Lowered,
        splits: Iterator[Lowered],
        plain_peak: int,
        inputs: dict[int, Tensor],
    ) -> tuple[Lowered, "_core.Planned", int]:
        limit = self._limit
        budget = limit.for_peak(plain_peak)
        if budget < limit.granted:
            # A short batch may not halve as a full one did, but the full one's memory is there.
            if unsplit.floor <= budget and unsplit.part is Part.WHOLE:
                outcome = self._planner.within(unsplit, budget, quick=True)
                if outcome["fits"]:
                    return unsplit, outcome, budget
            budget = limit.granted

        def attempt(variant: Lowered, quick: bool) -> tuple[tuple[Lowered, "_core.Planned"], int]:
            measured = variant.measured(inputs)
            outcome = self._planner.within(measured, budget, quick=quick)
            return (measured, outcome), outcome["peak_bytes"]

        # Schedules from other sizes usually do. Only a search from scratch may refuse.
        passes = (True, False) if limit.granted else (False,)
        for quick, variants in zip(passes, tee(chain([unsplit], splits)), strict=False):
            lowered, outcome = planner.quickest_that_fits(
                variants, budget, partial(attempt, quick=quick)
            )
            if outcome["fits"]:
                break
        if not outcome["fits"]:
            culprit = lowered.describe(outcome["peak_op"] or 0)
            least = outcome["peak_bytes"]
            advice = limit.advice(lowered.graph_with, lowered.device, budget, least)
            raise limit.refusal(budget, least, culprit, bool(outcome["proved"]), advice)
        return lowered, outcome, limit.grant(budget)


def _in_buckets(
    lowered: Lowered,
    outcome: "_core.Planned",
    order: list[int],
    budget: int,
    inputs: dict[int, Tensor],
) -> tuple[Lowered, "_core.Planned"]:
    """The same schedule with gradients in buckets, if the checker finds that it still fits."""
    schedule = outcome["schedule"]
    chosen = buckets.choose(lowered, schedule, order, budget - outcome["peak_bytes"])
    joined = Lowered(lowered.trace, lowered.part, replace(lowered.around, buckets=chosen), inputs)
    if _core.check(joined.graph, schedule) > budget:
        return lowered, outcome
    checked = as_scheduled(joined.graph, schedule, budget)
    return joined, checked | {"proved": outcome["proved"], "checkpoints": outcome["checkpoints"]}


def _reach(lowered: Lowered, budget: int) -> Reach | None:
    if lowered.part is not Part.WHOLE:
        return None
    # A larger budget might be met with coarser slices or with none, at another cost.
    return Reach(lowered.graph, most_bytes=budget if lowered.trace.is_split else None)
