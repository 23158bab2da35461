"""Finds schedules for lowered graphs, and searches only when no known schedule will do."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cachetools import LRUCache

from lowwater import _core
from lowwater.torch.planning.lowered import Lowered
from lowwater.torch.planning.search import QUICK_EFFORT, SEEDED_EFFORT, as_scheduled
from lowwater.torch.planning.settings import Settings
from lowwater.torch.rewriting import convolutions, fusing, splitting
from lowwater.torch.trace import Trace
from lowwater.torch.tracing.stored import search

T = TypeVar("T")

_SCHEDULES_KEPT = 12

lock = threading.RLock()
"""Held while a step chooses its programs, since two threads may call one step."""


def variants(trace: Trace, settings: Settings) -> Iterator[Trace]:
    """The trace fused, and then versions of it in ever finer slices. The budget plays no part."""
    yield _fused(trace)
    if settings.may_split:
        yield from (_fused(v) for v in splitting.variants(trace) if _agrees(v, trace))


def _fused(trace: Trace) -> Trace:
    fused = fusing.fuse(convolutions.parted(trace))
    return fused if _agrees(fused, trace) else trace


def _agrees(rewritten: Trace, trace: Trace) -> bool:
    """Another rank may not rewrite its trace alike, and both must communicate in one order."""
    return rewritten is trace or rewritten.communication_order == trace.communication_order


def plain_peak(lowered: Lowered) -> int:
    return _core.check(lowered.graph, list(range(len(lowered.ops))))


def first_that_fits(
    variants: Iterable[Lowered], budget: float, attempt: Callable[[Lowered], tuple[T, int]]
) -> tuple[T, int]:
    """The first attempt whose peak is within `budget`, or else the one with the least peak."""
    missed, too_large = [], []
    for variant in variants:
        if variant.floor > budget:  # Even measuring it would take more than the budget.
            too_large.append(variant)
            continue
        missed.append(attempt(variant))
        if missed[-1][1] <= budget:
            return missed[-1]
    for variant in sorted(too_large, key=lambda variant: variant.floor):
        if all(variant.floor < peak for _, peak in missed):
            missed.append(attempt(variant))
    return min(missed, key=lambda found: found[1])


Found = tuple[Lowered, "_core.Planned"]


def quickest_that_fits(
    variants: Iterator[Lowered], budget: int, attempt: Callable[[Lowered], tuple[Found, int]]
) -> Found:
    """The first that fits, unless it is in slices anyway and finer ones would offload less."""

    def time(found: Found) -> float:
        return found[0].cost * (1 + found[1]["added_cost"])

    best, _ = first_that_fits(variants, budget, attempt)
    while best[0].trace.is_split and best[1]["transfers"] and (finer := next(variants, None)):
        found, peak = attempt(finer)
        if peak > budget or time(found) >= time(best):
            break
        best = found
    return best


@dataclass
class Planner:
    """Remembers the schedules found for each structure of graph, for use at other sizes."""

    strategy: str = "search"
    _known: dict[Any, list[list[int]]] = field(default_factory=dict)
    _missed: LRUCache[Any, Lowered] = field(default_factory=lambda: LRUCache(_SCHEDULES_KEPT))
    _lowest: dict[Any, "_core.Planned"] = field(default_factory=dict)

    def within(self, lowered: Lowered, budget: int, *, quick: bool = False) -> "_core.Planned":
        """The cheapest schedule found within `budget`, or else the lowest.

        If `quick`, it starts from the schedules of other sizes, and takes one that fits.
        """
        known = self._known.setdefault(lowered.structure, [])
        if quick and known and self.strategy == "search":
            known.sort(key=lambda schedule: sum(lowered.ops[op]["cost"] for op in schedule))
            tried = []
            # Offloading could make the plain order fit, where a known schedule is quicker.
            for schedule, most in [
                (list(range(len(lowered.ops))), None),
                *((s, budget) for s in known),
            ]:
                tried.append((_core.check(lowered.graph, schedule, most), schedule))
                if tried[-1][0] <= budget:
                    return as_scheduled(lowered.graph, schedule, budget)
            peak, lowest = min(tried)
            missed = self._missed.get((lowered.structure, budget))
            if missed is not None and missed.is_no_larger_than(lowered):
                return as_scheduled(lowered.graph, lowest, peak) | {"fits": False}
            outcome = search(lowered.graph, budget=budget, known=lowest, effort=SEEDED_EFFORT)
        else:
            effort = QUICK_EFFORT if quick else 1.0
            outcome = search(lowered.graph, budget=budget, strategy=self.strategy, effort=effort)
        if not outcome["fits"]:
            self._missed[lowered.structure, budget] = lowered
        known.append(outcome["schedule"])
        del known[:-_SCHEDULES_KEPT]
        return outcome

    def lowest(self, lowered: Lowered, *, least: bool) -> "_core.Planned":
        """The least peak, at any cost if `least`, and else within one extra forward.

        A smaller size of a known graph keeps its schedule, since the memory was there for it.
        """
        known = self._lowest.get(lowered.structure)
        options: dict[str, Any] = {"least": least, "strategy": self.strategy}
        if known is not None and self.strategy == "search":
            if (
                _core.check(lowered.graph, known["schedule"], known["peak_bytes"])
                <= known["peak_bytes"]
            ):
                return as_scheduled(lowered.graph, known["schedule"], known["peak_bytes"])
            options |= {"known": known["schedule"], "effort": SEEDED_EFFORT}
        outcome = self._lowest[lowered.structure] = search(lowered.graph, **options)
        return outcome
