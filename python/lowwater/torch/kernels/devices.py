"""What differs between the CPU and a CUDA device."""

import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

_CUDA_BLOCK = 512
_CUDA_UNSPLIT = 1 << 20


def allocated_bytes(requested: int, device: torch.device) -> int:
    """The most that the allocator charges for a request."""
    if device.type != "cuda":
        return requested
    rounded = -(-requested // _CUDA_BLOCK) * _CUDA_BLOCK
    # A large cached block is given whole unless more than this much would be left over.
    return rounded + (_CUDA_UNSPLIT if rounded > _CUDA_UNSPLIT else 0)


def allocator_counters(device: torch.device) -> tuple[int, int]:
    """The bytes that are allocated on an accelerator, and all that ever were."""
    counters = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return counters["current"], counters["allocated"]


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
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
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
