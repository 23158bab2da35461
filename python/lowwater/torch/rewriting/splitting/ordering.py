"""Orders the calls of a rewritten trace, so that each slice runs through its whole chain."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import pairwise

from lowwater.torch.trace import Call

Turn = tuple[int, int]
"""When a call would like to run: a position in the original trace, and a slice."""


def stretches(calls: Sequence[Call], first: int, is_backward: bool) -> Iterator[range]:
    """The runs of positions within which calls may move.

    Nothing crosses an effect in the backward. Gradients are handed over as they are ready, and
    ranks that split differently must still agree on the order of those and of collectives.
    """
    effects = [i for i, call in enumerate(calls) if call.is_effect and is_backward]
    ends = sorted({0, len(calls), *effects, *(i + 1 for i in effects)})
    return (range(first + start, first + stop) for start, stop in pairwise(ends))


def in_turn(calls: Sequence[tuple[Turn, Call]]) -> tuple[Call, ...]:
    """Always run the ready call with the earliest turn. Draws and effects keep their order."""
    writers: dict[int, int] = {}
    followers: dict[int, list[int]] = defaultdict(list)
    waits: list[int] = []
    ready: list[tuple[Turn, int]] = []
    last_seen: list[int] = []
    for index, (turn, call) in enumerate(calls):
        earlier = {writers[value] for value in call.reads if value in writers}
        if call.is_seen:
            earlier.update(last_seen)
            last_seen = [index]
        for other in earlier:
            followers[other].append(index)
        waits.append(len(earlier))
        writers |= dict.fromkeys(call.writes, index)
        if not earlier:
            heappush(ready, (turn, index))

    ordered = []
    while ready:
        _, index = heappop(ready)
        ordered.append(calls[index][1])
        for follower in followers[index]:
            waits[follower] -= 1
            if not waits[follower]:
                heappush(ready, (calls[follower][0], follower))
    return tuple(ordered)
