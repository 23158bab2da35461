"""The cap that a step needs over its peak, in a model of CUDA's caching allocator.

Usage: fragmentation.py [MODEL...]. The allocations are those of steps on the CPU at 40% of
eager's peak, scaled up to peaks that are usual on a card.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate, count

import meter
from caching_allocator import Allocator
from torch.profiler import ProfilerActivity, profile
from zoo import ZOO

import lowwater

STEPS, PEAKS = 3, (2 << 30, 16 << 30)
Event = tuple[int, int]
"""An address, and the bytes that are allocated there, or freed if negative."""


def events_of(work: Callable[[], object]) -> list[Event]:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        work()
    events = list(profiled.profiler.kineto_results.experimental_event_tree())
    for event in events:
        events += event.children
    found = sorted((e for e in events if e.name == "[memory]"), key=lambda e: e.start_time_ns)
    return [(event.extra_fields.ptr, event.extra_fields.alloc_size) for event in found]


def least_cap(events: Sequence[Event], peak: int, is_expandable: bool) -> tuple[float, int]:
    """As a multiple of `peak`, to a hundredth, and how often the cache is then given back."""
    scale = peak / max(accumulate(size for _, size in events))
    for percent in count(100):
        allocator, blocks = Allocator(peak * percent // 100, is_expandable), {}
        try:
            for address, size in events:
                if size > 0:
                    blocks[address] = allocator.allocate(int(size * scale))
                elif address in blocks:
                    allocator.free(blocks.pop(address))
        except MemoryError:
            continue
        return percent / 100, allocator.flushes
    raise AssertionError


def compare(name: str) -> None:
    case = ZOO[name]()

    def train(step: Callable[..., object], steps: int) -> None:
        for _ in range(steps):
            step(case.model, *case.inputs).backward()

    train(case.loss, 1)
    fitted = lowwater.fit(case.loss, meter.peak_bytes(lambda: train(case.loss, 1)) * 2 // 5)
    events = events_of(lambda: train(fitted, STEPS))
    caps = (least_cap(events, peak, mode) for peak in PEAKS for mode in (False, True))
    print(f"{name:12}", *(f"{cap:12.2f} ({flushes:3})" for cap, flushes in caps), flush=True)


if __name__ == "__main__":
    modes = (f"{peak >> 30} GiB {mode}" for peak in PEAKS for mode in ("fixed", "expandable"))
    print(f"{'cap (flushes)':12}", *(f"{mode:>18}" for mode in modes))
    for model in sys.argv[1:] or ZOO:
        compare(model)
