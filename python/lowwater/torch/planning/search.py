"""Calls the search, with a progress bar."""

from typing import Any

from lowwater import _core
from lowwater.plan import Checkpoint, show_bytes
from lowwater.progress import progress

SEEDED_EFFORT = 0.05
"""A search that starts from the schedule of another size has little left to find."""
QUICK_EFFORT = 0.25
"""Later sizes interrupt training, where the first one only delays it."""


def search(graph: _core.Graph, **options: Any) -> "_core.Planned":
    with progress("planning") as report:
        return _core.plan(graph, progress=report, **options)


def checkpoints_of(graph: _core.Graph, outcome: "_core.Planned") -> tuple[Checkpoint, ...]:
    kept = map(graph.tensor, outcome["checkpoints"] or [])
    return tuple(Checkpoint(*tensor) for tensor in kept if tensor is not None)


def as_scheduled(graph: _core.Graph, schedule: list[int], budget: int | None) -> "_core.Planned":
    """The plan that runs `schedule`, and offloads what it can to meet `budget`."""
    peak = _core.check(graph, schedule, budget)
    return _core.plan(graph, budget=max(budget or 0, peak), known=schedule, reuse=True)


def traffic_of(outcome: "_core.Planned") -> str:
    if (kept := outcome["kept_bytes"]) is None:
        return ""
    return (
        f"keeps {show_bytes(kept)} for the backward, repeats {outcome['repeats']:,} calls, and"
        f" offloads {outcome['traffic']}"
    )
