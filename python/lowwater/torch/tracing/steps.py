"""Turns a schedule into steps that say what to move and what to free."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from lowwater.torch.planning.lowered import Lowered, Operator

Transfer = tuple[int, bool, int, int]
"""A tensor's index, whether it is reloaded, and the steps that it starts and ends before."""


class Stage(IntEnum):
    """In the order that they come before a step."""

    OFFLOAD = 0
    OFFLOADED = 1
    RELOAD = 2
    RELOADED = 3


@dataclass(frozen=True, slots=True)
class Move:
    stage: Stage
    value: int
    frees_near: bool
    frees_far: bool


@dataclass(frozen=True, slots=True)
class Step:
    operator: Operator
    frees: tuple[int, ...]
    """The values whose present copy nothing reads later."""
    destroys: tuple[int, ...]
    """Those of them that this step may write over."""
    holds: int
    """About the most bytes that are live while it runs."""
    moves: tuple[Move, ...]
    """They come before it."""


def steps_of(
    lowered: Lowered, schedule: Sequence[int], transfers: Sequence[Transfer] = ()
) -> list[Step]:
    stages: defaultdict[int, list[tuple[Stage, int]]] = defaultdict(list)
    for tensor, is_reload, start, wait in transfers:
        stages[start].append((Stage(2 * is_reload), lowered.value_at(tensor)))
        stages[wait].append((Stage(2 * is_reload + 1), lowered.value_at(tensor)))
    steps = []
    read_later: set[int] = set()
    moved_later: set[int] = set()
    live = 0
    for position, index in reversed([*enumerate(schedule)]):
        operator = lowered.operators[index]
        frees = tuple(v for v in (*operator.reads, *operator.writes) if v not in read_later)
        destroys = tuple(v for v in operator.destroys if v in frees)
        written = sum(lowered.bytes[v] for v in operator.writes)
        workspace = lowered.ops[index].get("workspace", 0)
        during = live + sum(lowered.bytes[v] for v in frees)
        live = during - written
        read_later.difference_update(operator.writes)
        read_later.update(operator.reads)
        moves = []
        for stage, value in sorted(stages.get(position, ()), key=lambda it: it[0])[::-1]:
            moves.append(Move(stage, value, value not in read_later, value not in moved_later))
            live += lowered.bytes[value] * (moves[-1].frees_near - (stage is Stage.RELOAD))
            moved_later.add(value)
            (read_later.discard if stage is Stage.RELOAD else read_later.add)(value)
        steps.append(Step(operator, frees, destroys, during + workspace, tuple(moves[::-1])))
    return steps[::-1]
