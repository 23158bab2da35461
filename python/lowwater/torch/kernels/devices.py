"""What differs between the CPU and a CUDA device."""

import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from lowwater.torch import compat
from lowwater.torch.kernels import caching

# Fixed segments can reserve nearly so many times a step's peak: see `benches/fragmentation.py`.
_FRAGMENTED = 2


def allocated_bytes(requested: int, device: torch.device) -> int:
    """The most that the allocator charges for a request."""
    return caching.charged(requested) if device.type == "cuda" else requested


def allocator_counters(device: torch.device) -> tuple[int, int]:
    """The bytes that are allocated on an accelerator, and all that ever were."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    if not statistics:  # CUDA has not started.
        return 0, 0
    counters = statistics["allocated_bytes"]["all"]
    return counters["current"], counters["allocated"]


def limit_fragments(device: torch.device, budget: int) -> None:
    """Turn on expandable segments if room is short, since the allocator can free parts of those."""
    settings = compat.allocator_settings()
    if (
        device.type != "cuda"
        or sys.platform != "linux"
        or "expandable_segments:" in settings.replace(" ", "")
    ):
        return
    if torch.cuda.get_allocator_backend() == "native" and free_bytes(device) < _FRAGMENTED * budget:
        compat.set_allocator_settings(f"{settings},expandable_segments:True".lstrip(","))
        torch.cuda.empty_cache()  # Or its fixed segments would be used again.


def likely_card(device: torch.device) -> torch.device | None:
    """The CUDA device that a step may use, if its inputs are on `device`."""
    if device.type == "cuda":
        return device
    return torch.device("cuda") if torch.cuda.is_initialized() else None


def start_libraries(device: torch.device) -> int:
    """cuBLAS takes a workspace for each thread and stream at its first use, and keeps it.

    Returns the bytes that this use took, on the caller's thread and on autograd's.
    """
    before = allocator_counters(device)[0]
    with compat.without_dispatch_modes(), compat.without_saved_tensor_hooks(), torch.enable_grad():
        square = torch.ones(8, 8, device=device, requires_grad=True)
        torch.autograd.grad(torch.addmm(square[0], square, square @ square).sum(), square)
    del square
    return max(allocator_counters(device)[0] - before, 0)


def name(device: torch.device) -> str:
    """Fake tensors may be on a device that is not there."""
    return torch.cuda.get_device_name(device) if torch.cuda.is_available() else ""


def multiplies_in_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    generator: torch.Generator = module.default_generators[index]
    return generator


@cache
def generator_state_bytes(device: torch.device) -> int:
    """What it costs on `device` to set a generator's state, which passes through the CPU."""
    return torch.get_rng_state().nbytes if device.type == "cpu" else 0


def kernel_settings() -> Hashable:
    """The global switches that change which kernel runs, and so its workspace."""
    backends = torch.backends
    return (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        backends.mkldnn.enabled,
        backends.cudnn.enabled,
        backends.cudnn.benchmark,
        backends.cudnn.deterministic,
        backends.cudnn.fp32_precision,
        multiplies_in_tf32(),
    )


def tracing_settings() -> Hashable:
    """The global switches that change which operators a model calls."""
    cuda = torch.backends.cuda
    autocast = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    ]
    attention = (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )
    return (*autocast, torch.is_autocast_cache_enabled(), attention, kernel_settings())


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
        return min(free + torch.cuda.memory_reserved(device), cap) - allocator_counters(device)[0]
    rooms = (psutil.virtual_memory().available, address_space_left(), _container_room())
    return min(room for room in rooms if room is not None)


def address_space_left() -> int | None:
    """What `ulimit -v` leaves, if it is set."""
    if sys.platform != "linux":
        return None
    process = psutil.Process()
    cap = process.rlimit(psutil.RLIMIT_AS)[0]
    return None if cap == psutil.RLIM_INFINITY else cap - process.memory_info().vms


def _container_room() -> int | None:
    """What the container's limit leaves. Its file cache gives way, so that does not count."""
    group = Path("/sys/fs/cgroup")
    with suppress(OSError, ValueError):  # No control group, or a limit of "max".
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return int((group / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"])
    return None
