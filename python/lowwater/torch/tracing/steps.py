"""Turns a schedule into steps that say what to free."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowwater.torch.planning.lowered import Lowered, Operator


@dataclass(frozen=True, slots=True)
class Step:
    operator: Operator
    frees: tuple[int, ...]
    """The values whose present copy nothing reads later."""
    destroys: tuple[int, ...]
    """Those of them that this step may write over."""
    allocates: int
    """Bytes of its results and workspace."""
    holds: int
    """About the most bytes that are live while it runs."""
    leaves: int
    """About the bytes that are live after it."""


def steps_of(lowered: Lowered, schedule: Sequence[int]) -> list[Step]:
    steps = []
    read_later: set[int] = set()
    live = 0
    for index in reversed(schedule):
        operator = lowered.operators[index]
        frees = tuple(v for v in (*operator.reads, *operator.writes) if v not in read_later)
        destroys = tuple(v for v in operator.destroys if v in frees)
        written = sum(lowered.bytes[v] for v in operator.writes)
        workspace = lowered.ops[index].get("workspace", 0)
        during = live + sum(lowered.bytes[v] for v in frees)
        steps.append(Step(operator, frees, destroys, written + workspace, during + workspace, live))
        live = during - written
        read_later.difference_update(operator.writes)
        read_later.update(operator.reads)
    return steps[::-1]
