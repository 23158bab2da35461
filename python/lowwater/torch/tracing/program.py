"""Turns a schedule into steps that say what to free."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowwater.torch.planning.lowered import Lowered, Mark, Operator
from lowwater.torch.trace import Call


@dataclass(frozen=True, slots=True)
class Step:
    operator: Operator
    frees: tuple[int, ...]
    """The values whose present copy nothing reads later."""
    destroys: tuple[int, ...]
    """Those of them that this step may write over."""
    allocates: int
    """Bytes of its results and workspace."""
    leaves: int
    """About the bytes that are live after it."""


class Program:
    """A checked schedule, ready to run."""

    def __init__(self, lowered: Lowered, schedule: Sequence[int]) -> None:
        self.lowered = lowered
        self.schedule = list(schedule)
        steps = []
        read_later: set[int] = set()
        self.most_bytes = 0
        """About the most that it holds."""
        live = 0
        for index in reversed(schedule):
            operator = lowered.operators[index]
            frees = tuple(v for v in (*operator.reads, *operator.writes) if v not in read_later)
            destroys = tuple(v for v in operator.destroys if v in frees)
            written = sum(lowered.bytes[v] for v in operator.writes)
            workspace = lowered.ops[index].get("workspace", 0)
            steps.append(Step(operator, frees, destroys, written + workspace, live))
            live += sum(lowered.bytes[v] for v in frees)
            self.most_bytes = max(self.most_bytes, live + workspace)
            live -= written
            read_later.difference_update(operator.writes)
            read_later.update(operator.reads)
        steps.reverse()
        returns = [i + 1 for i, step in enumerate(steps) if step.operator.action is Mark.RETURN]
        self.forward = steps[: sum(returns)]
        self.backward = steps[sum(returns) :]
        calls = (step.operator.action for step in self.backward)
        self.late_reads = {v for call in calls if isinstance(call, Call) for v in call.reads}
        """Every value that the backward reads, repeats included."""
        self.tangents_read = {v for step in self.backward for v in step.operator.reads}
        self.tangents_read.intersection_update(lowered.trace.tangents)
