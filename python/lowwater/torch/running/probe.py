"""Measures what a kernel allocates, by running it once for each distinct signature."""

import os
import re
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, TypeVar, cast

import torch
from cachetools import LRUCache
from torch import Tensor

from lowwater.progress import progress
from lowwater.torch import compat
from lowwater.torch.kernels import devices, execution, operators
from lowwater.torch.running import draws, heap, source
from lowwater.torch.trace import CPU, Call, Ref, Value, leaves

T = TypeVar("T")

_SCALARS = 32
"""Bytes that a kernel may spend on wrapping its scalar arguments."""
_BYTES_BETWEEN_TRIMS = 32 << 20
_PARTICULAR = re.compile("assert|attention|multinomial|embedding_bag|ctc|repeat_interleave")


@dataclass(frozen=True)
class Usage:
    workspace: int
    """Bytes held while the kernel runs, beyond its inputs and results."""
    written: tuple[int, ...]
    """Bytes of each result, which can be more than its shape needs."""


_known: LRUCache[Hashable, Any] = LRUCache(100_000)
_knowing = threading.Lock()


def remembered(signature: Hashable, find: Callable[[], T]) -> T:
    with _knowing:
        if signature in _known:
            return cast(T, _known[signature])
    found = find()
    with _knowing:
        _known[signature] = found
    return found


@cache
def _worker(_process: int) -> ThreadPoolExecutor:
    """A thread has none of the user's modes, autocast or profiler. A forked child needs its own."""
    return ThreadPoolExecutor(1, thread_name_prefix="lowwater-probe")


def aside(work: Callable[[], T]) -> T:
    """Run `work` where it leaves no mark on the user's thread."""
    threads = torch.get_num_threads()

    def run() -> T:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with torch.no_grad():
            return work()

    return _worker(os.getpid()).submit(run).result()


def workspace_of(work: Callable[[], T], device: torch.device) -> tuple[int, T]:
    """The most that `work` holds beyond what it leaves behind, and its result."""
    if device != CPU:  # At worst all that it allocates is live at once.
        (held, total), result = devices.allocator_counters(device), work()
        live, allocated = devices.allocator_counters(device)
        return allocated - total - (live - held), result
    results: list[T] = []
    changes = compat.allocations(lambda: results.append(work()))
    levels = list(accumulate(changes, initial=0))
    return max(levels) - levels[-1], results[0]


def usages(
    calls: Sequence[Call], values: Sequence[Value], real: Mapping[int, Tensor], device: torch.device
) -> list[Usage]:
    """What each call allocates. `real` has tensors to read instead of making stand-ins."""
    settings = devices.kernel_settings()

    keys = [(settings, device, call.signature(values)) for call in calls]
    with _knowing:
        found: dict[Hashable, Usage] = {key: _known[key] for key in keys if key in _known}
    unseen = {key: call for key, call in zip(keys, calls, strict=True) if key not in found}

    def size(key: Any) -> int:
        return sum(values[value].bytes for value in (*unseen[key].reads, *unseen[key].writes))

    def measure_all(report: Callable[[float], None]) -> None:
        # Largest first, so that the holes which one leaves in the heap can take the next.
        order, untrimmed = sorted(unseen, key=size, reverse=True), 0
        for done, key in enumerate(order):
            report(done / len(order))
            measure = partial(_measure_unless_implied, unseen[key], values, real, device)
            found[key] = remembered(key, measure)
            untrimmed += size(key)
            if untrimmed > max(size(order[0]), _BYTES_BETWEEN_TRIMS):
                heap.trim()
                untrimmed = 0

    if unseen:
        with progress("measuring kernels") as report:
            if device == CPU:
                aside(lambda: measure_all(report))
            else:  # The stream, cuBLAS's workspace and cuDNN's choices belong to the thread.
                with torch.no_grad(), compat.without_autocast(), compat.without_dispatch_modes():
                    measure_all(report)
        heap.trim()
    return [found[key] for key in keys]


def _family(call: Call, values: Sequence[Value]) -> Hashable:
    """Equal for two calls that differ only in their sizes."""

    def describe(arg: Any) -> Any:
        if type(arg) is not Ref:
            return type(arg), arg
        # Whether a kernel must copy an operand depends on how its dimensions nest.
        ends = [size * step for size, step in zip(arg.shape, arg.stride, strict=True)]
        nesting = [
            (step < 2 and step, step in ends and ends.index(step) + 1) for step in arg.stride
        ]
        return arg.dtype, values[arg.value].device, *nesting, *(size == 1 for size in arg.shape)

    return call.target, *map(describe, leaves((call.args, tuple(call.kwargs.items()))))


def _measure_unless_implied(
    call: Call, values: Sequence[Value], real: Mapping[int, Tensor], device: torch.device
) -> Usage:
    """An ATen kernel that needs no workspace at one size needs none at a smaller one."""
    family = (devices.kernel_settings(), device, _family(call, values))
    sizes = [size for ref in call.refs for size in ref.shape]
    traced = tuple(values[value].bytes for value in call.writes)
    known: list[tuple[list[int], int]] = remembered(family, list)
    for larger, workspace in known:
        if all(size <= most for size, most in zip(sizes, larger, strict=True)):
            return Usage(workspace, traced)
    usage = _measure(call, values, real, device)
    # A convolution picks its algorithm by size, and on a card so does a reduction.
    is_steady = call.kind.startswith("aten.") and "conv" not in call.kind and device == CPU
    if is_steady and usage.workspace <= _SCALARS and usage.written == traced:
        known.append((sizes, usage.workspace))
    return usage


def _measure(
    call: Call, values: Sequence[Value], real: Mapping[int, Tensor], device: torch.device
) -> Usage:
    traced = tuple(values[value].bytes for value in call.writes)
    if call.is_effect:
        # A transport may stage a copy of each buffer, and holds them as long as the result.
        staged = sum(traced) + sum(values[value].bytes for value in call.reads)
        return Usage(0, tuple(size + staged * operators.is_staged(call.target) for size in traced))
    if call.kind.startswith("triton."):  # It allocates nothing, and may take any number as a place.
        return Usage(0, traced)
    selectors = operators.selectors(call.target, call.args, call.kwargs)
    # Zeros are valid indices; ones are valid divisors and probabilities.
    for fill in (0, 1) if device == CPU or _is_safe_on_a_card(call) else ():
        try:
            return _run_on_stand_ins(call, values, real, device, fill, selectors)
        except (RuntimeError, IndexError, ValueError):
            continue
    # It wants particular data, or more memory than there is: allow it a copy of everything.
    positions = sum(mask.numel * len(mask.shape) * torch.int64.itemsize for mask in selectors)
    return Usage(sum(traced) + sum(values[value].bytes for value in call.reads) + positions, traced)


def _is_safe_on_a_card(call: Call) -> bool:
    """A failed assertion there ends the process's CUDA, and a stand-in for a seed is no pointer."""
    # Only the native allocator counts all that it has handed out.
    is_seen = torch.cuda.is_available() and torch.cuda.get_allocator_backend() == "native"
    return (
        is_seen and call.kind.startswith(("aten.", "fused.")) and not _PARTICULAR.search(call.kind)
    )


def _run_on_stand_ins(
    call: Call,
    values: Sequence[Value],
    real: Mapping[int, Tensor],
    device: torch.device,
    fill: int,
    selectors: Sequence[Ref],
) -> Usage:
    changed = [old for old, _ in call.updates]

    def operand(value: int) -> Tensor:
        if any(selector.value == value for selector in selectors):
            return _stand_in(values[value], 1)  # A later batch may select everything.
        if value in real and value not in changed and execution.is_allocated(real[value]):
            return real[value]
        return _stand_in(values[value], fill)

    inputs = {value: operand(value) for value in call.reads}

    kernel = None
    if call.draw is not None:
        kernel = draws.without_advancing(call.target, values[call.writes[0]].device)
    workspace, written = workspace_of(
        partial(source.for_one_call(call, values, kernel), inputs), device
    )
    sizes = [
        0 if written[v] is None else written[v].untyped_storage().nbytes() for v in call.writes
    ]
    return Usage(workspace, tuple(sizes))


def _stand_in(value: Value, fill: int) -> Tensor:
    layout = value.layout
    flat = torch.full(
        (layout.offset + layout.extent,), fill, dtype=layout.dtype, device=value.device
    )
    return flat.as_strided(layout.shape, layout.stride, layout.offset)
