"""The courses that a fitted step has taken, and their plans."""

import threading
from dataclasses import dataclass, replace
from typing import Any

from lowwater import _core
from lowwater.errors import BudgetError
from lowwater.plan import Checkpoint, Plan, Reach, show_bytes
from lowwater.torch.planning.budget import CALLERS_SCALARS
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.search import (
    QUICK_EFFORT,
    SEEDED_EFFORT,
    as_scheduled,
    checkpoints_of,
    search,
    traffic_of,
)
from lowwater.torch.planning.settings import Settings
from lowwater.torch.trace import CPU

NEVER = 2**64 - 1
"""A width that no tensor exceeds."""

_KEPT = 24
# Many steps follow a plan, so a search within a budget goes on for this many times the default.
_PATIENCE = 10
# Courses whose peaks are within this factor of each other share a plan.
_JITTER = 1.05
# Which results are deferred depends on the budget, so a step in slices may need a little more
# at its least budget than it seemed to under a smaller one.
_SLICING_MARGIN = 1.125
# Tensors that the user's code names are worth a word if they are this share of the peak.
_NAMED_SHARE = 0.125


@dataclass(frozen=True)
class Slicing:
    """How a step used slices."""

    is_used: bool = False
    lifted_bytes: int = NEVER
    """Its backward makes saved values that are wider than this piece by piece."""
    repeated_flops: int = 0
    unclaimed_flops: int = 0
    """Those of gradients that its forward made, and that no backward has taken."""
    whole_bytes: int = 0
    """About what its widest chain would have held whole."""
    assembled_bytes: int = 0
    """How much of that it held after all."""
    named: frozenset[tuple[int, ...]] = frozenset()
    """The bytes of the deferred results that the step's code named together, at each moment."""

    def least_from(self, peak: int) -> int:
        """A budget with room for a result twice over makes it whole, and then the code names it."""
        least = peak
        while True:
            real = (sum(size for size in sizes if 2 * size <= least) for sizes in self.named)
            needed = peak + max(real, default=0)
            needed = int(needed * _SLICING_MARGIN) if self.is_used else needed
            if needed <= least:
                return least
            least = needed

    def plain_bytes(self, needs: _core.Needs) -> int:
        """The peak with nothing recomputed and nothing in slices."""
        whole = needs.plain_forward + self.whole_bytes - self.assembled_bytes
        return max(needs.plain, whole) + CALLERS_SCALARS


@dataclass(frozen=True)
class Planned:
    lowered: _core.Lowered
    outcome: "_core.Planned"
    guide: _core.Guide
    checkpoints: tuple[Checkpoint, ...] = ()

    @property
    def peak_bytes(self) -> int:
        return self.outcome["peak_bytes"]

    @property
    def peak_cause(self) -> str:
        op = self.outcome["peak_op"]
        return "the step's start" if op is None else self.lowered.describe(op)


@dataclass(eq=False)
class Known:
    """A course, foreseen or measured."""

    course: _core.Course
    needs: _core.Needs
    budget: int | None
    """With none, the plan sets it."""
    largest_weight: int
    slicing: Slicing
    sightings: int = 0
    """How often a step has run all of it."""
    revisions: int = 0
    input_bytes: int | None = None
    planned: Planned | None = None

    @property
    def plain_bytes(self) -> int:
        return self.needs.plain + CALLERS_SCALARS

    def growth_to(self, needs: _core.Needs, largest_weight: int) -> float:
        """How many times larger another step is, to judge by its forward."""
        ours = (self.needs.largest, self.needs.lean_forward, self.largest_weight)
        theirs = (needs.largest, needs.lean_forward, largest_weight)
        return max(b / max(a, 1) for a, b in zip(ours, theirs, strict=True))


class Courses:
    """What one fitted step has learnt. Hold `lock` to use it, since threads may share the step."""

    def __init__(self, settings: Settings, limit: Limit) -> None:
        self.settings, self.limit = settings, limit
        self.device = CPU
        self.is_gauged = False
        """The allocator must be read at each call, unless a plan says what the call takes."""
        self.lock = threading.RLock()
        self.sightings = _core.Sightings()
        self.recent: list[Known] = []
        """The latest first."""
        self.roomy: tuple[int, Known] | None = None
        """The bytes of the latest step's inputs and its course, if it needed little room."""
        self.has_ties = False
        """Whether a large weight has been seen to take several gradients."""
        self.claims_early_gradients = True
        """Whether each backward has taken the gradients that its forward made."""
        self.trusts_beginnings = True
        """Whether a step that began as the last one did has always gone on so."""

    def remember(self, known: Known, instead_of: Known | None = None) -> None:
        others = (k for k in self.recent if k is not known and k is not instead_of)
        self.recent = [known, *others]
        if len(self.recent) > _KEPT:
            # The largest vouches for all smaller ones, and a plan took time to find.
            largest = max(self.recent, key=lambda k: k.needs.online)
            spare = [k for k in self.recent[_KEPT // 2 :] if k is not largest]
            self.recent.remove(min(reversed(spare), key=lambda k: k.planned is not None))

    def guides(self) -> list[_core.Guide]:
        """A course that has come up twice is worth a plan, if anything must be dropped."""
        for known in self.recent:
            if known.sightings > 1 and self.wants_plan(known):
                self.plan(known)
        return [known.planned.guide for known in self.recent if known.planned]

    def usual_for(self, input_bytes: int) -> Known | None:
        """A course that suits inputs of this size, if they give the same calls at varying sizes.

        Experts do that. What the plan then gets wrong, the online rule must have room to mend.
        """
        alike = [k for k in self.recent if k.input_bytes == input_bytes]
        if len(alike) < 2 or alike[0].sightings > 1 or self.limit.bytes is None:
            return None
        latest = alike[0]
        usual = max(alike[1:], key=lambda k: k.planned is not None)
        is_tight = latest.needs.online * _JITTER < self.limit.bytes < latest.plain_bytes
        is_near = 1 / _JITTER < usual.plain_bytes / latest.plain_bytes < _JITTER
        return usual if is_tight and is_near and latest.course.resembles(usual.course) else None

    def wants_plan(self, known: Known) -> bool:
        is_tight = known.plain_bytes > (known.budget or 0)
        return known.planned is None and (is_tight or self.is_gauged)

    def plan(self, known: Known, *, thoroughly: bool = False) -> Planned:
        """The cheapest plan found within its budget, or else the lowest."""
        if known.planned is None or thoroughly:
            known.planned = self._search(known, thoroughly)
        return known.planned

    def _search(self, known: Known, thoroughly: bool) -> Planned:
        course, budget = known.course, known.budget
        lowered = course.lower(CALLERS_SCALARS, self.limit.far(self.device, course.bytes))
        if self.settings.strategy == "checkpoints":
            bare = course.lower_bare()
            solved = search(bare.graph, strategy="checkpoints")
            checked = _checked(lowered, bare.guide(solved["schedule"]), budget, is_proved=False)
            return replace(checked, checkpoints=checkpoints_of(bare.graph, solved))

        def planned(**options: Any) -> Planned:
            found = search(lowered.graph, **options)
            within = found["peak_bytes"] if budget is None else budget
            return _checked(lowered, lowered.guide(found["schedule"]), within, found["proved"])

        earlier = [] if thoroughly else [k for k in self.recent if k.planned]
        like = next((k.planned for k in earlier if course.resembles(k.course)), None)
        effort = SEEDED_EFFORT if like else QUICK_EFFORT if earlier else 1.0
        may_fit = (budget or 0) >= known.needs.floor
        best = planned(
            budget=budget,
            least=budget is None and self.limit.is_least,
            known=like and lowered.schedule(like.guide),
            effort=effort * (_PATIENCE if may_fit else 1),
        )
        # A refusal's least budget comes from this very search, so that budget is sure to work.
        if may_fit and not earlier and best.peak_bytes > (budget or 0):
            return min(best, planned(budget=0), key=lambda it: it.peak_bytes)
        return best

    def refusal(self, known: Known, budget: int, measured: int) -> BudgetError:
        planned = self.plan(known)
        peak = max(planned.peak_bytes, measured + CALLERS_SCALARS)
        least = known.slicing.least_from(peak)
        cause = planned.peak_cause
        op = planned.outcome["peak_op"]
        idle = None if op is None else planned.lowered.idle(op)
        if idle is not None and idle[0] >= _NAMED_SHARE * least:
            cause += (
                f". Your code then still names {show_bytes(idle[0])} of tensors, such as {idle[1]},"
                " and they cannot be dropped: let go of them, or try compile=True"
            )
        advice = self.limit.advice(
            lambda far: known.course.lower(CALLERS_SCALARS, far).graph,
            self.device,
            budget,
            planned.peak_bytes,
        )
        return self.limit.refusal(budget, least, cause, planned.outcome["proved"], advice)

    def report(self, known: Known, budget: int, measured: int, graphs: int) -> Plan:
        planned, slicing = self.plan(known), known.slicing
        graph, outcome = planned.lowered.graph, planned.outcome
        # We measure the loss's own gradient, and not the rest of the caller's scalars.
        most = max(planned.peak_bytes, measured + CALLERS_SCALARS // 2)
        peak = most if self.limit.is_lowest else max(min(most, budget), measured)
        sliced_flops = (slicing.repeated_flops + slicing.unclaimed_flops) / max(
            known.course.flops, 1
        )
        return Plan(
            peak_bytes=peak,
            budget_bytes=max(budget, peak) if self.limit.is_lowest else budget,
            plain_peak_bytes=slicing.plain_bytes(known.needs)
            if slicing.whole_bytes
            else outcome["plain_peak_bytes"],
            floor_bytes=max(known.needs.floor, slicing.whole_bytes),
            extra_flops=outcome["added_flops"] + sliced_flops,
            extra_cost=outcome["added_cost"] + sliced_flops,
            split=slicing.is_used,
            graphs=graphs,
            checkpoints=planned.checkpoints,
            peak_cause=planned.peak_cause,
            graph=graph,
            plan_json=outcome["plan_json"],
            unplanned=graph,
            backward_phase=1,
            # A larger budget might be met with coarser slices or with none, at another cost.
            reach=Reach(graph, most_bytes=budget if slicing.is_used else None),
            notes=(),
            listing=lambda: planned.lowered.listing(planned.guide),
            measured_bytes=measured,
            offloaded_bytes=outcome["offloaded_bytes"],
            traffic=traffic_of(outcome),
        )


def _checked(
    lowered: _core.Lowered, guide: _core.Guide, budget: int | None, is_proved: bool
) -> Planned:
    """The checker judges the very schedule that the guide runs."""
    outcome = as_scheduled(lowered.graph, lowered.schedule(guide), budget)
    if outcome["transfers"]:
        guide = lowered.guide(outcome["schedule"], outcome["transfers"])
    return Planned(lowered, outcome | {"proved": is_proved}, guide)
