"""Joins the hand-overs of small gradients where a plan has room, since each costs a node."""

from collections.abc import Sequence

from lowwater.torch.planning.lowered import Buckets, HandOver, Lowered
from lowwater.torch.trace import Call
from lowwater.torch.tracing.steps import steps_of

# More would delay DDP's collectives, and the kernels behind so many bytes hide a node's time.
_MOST_BYTES = 8 << 20


def choose(lowered: Lowered, schedule: Sequence[int], order: Sequence[int], spare: int) -> Buckets:
    """Runs of the arguments in `order`, which raise the schedule's peak by at most `spare`."""
    steps = steps_of(lowered, schedule)
    most = max(step.holds for step in steps) + spare
    starts, waiting, is_open = set(), 0, False
    for step in steps:
        action = step.operator.action
        # Ranks may choose other buckets, and must still communicate in one order.
        is_open &= step.holds + waiting <= most and not (
            isinstance(action, Call) and action.is_effect
        )
        if isinstance(action, HandOver):
            size = sum(lowered.bytes[value] for value in step.operator.reads)
            if not is_open or waiting + size > _MOST_BYTES:
                starts.add(action.gradients[0].input)
                waiting = 0
            waiting, is_open = waiting + size, True
    buckets: list[tuple[int, ...]] = []
    for position in order:
        buckets.append(
            (position,) if position in starts or not buckets else (*buckets.pop(), position)
        )
    return tuple(buckets)
