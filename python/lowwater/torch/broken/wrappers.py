"""What DDP and FSDP2 allocate when they run inside a fitted step."""

import sys
import traceback
from enum import Enum, auto
from itertools import islice
from pathlib import Path

import torch

from lowwater.torch.private import fsdp

_TORCH = Path(torch.__file__).parent
_DDP = str(_TORCH / "nn" / "parallel" / "distributed.py")
_FSDP = tuple(
    str(_TORCH / "distributed" / "fsdp" / "_fully_shard" / name)
    for name in ("_fsdp_param.py", "_fsdp_collectives.py")
)
# From an operator's caller to the ledger there are only a few of torch's own wrappers.
_FRAMES_SEARCHED = 10


class Wrapper(Enum):
    DDP = auto()
    """Laying out its buckets, which it does once. They are gradient storage."""
    FSDP = auto()
    """Gathering weights, in storages that it resizes out of the ledger's sight."""


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def at_work() -> Wrapper | None:
    """The wrapper whose own housekeeping called the running operator."""
    if not is_distributed():
        return None
    frames = islice(traceback.walk_stack(sys._getframe()), _FRAMES_SEARCHED)
    for code in (frame.f_code for frame, _ in frames):
        if code.co_name == "_sync_buffers":
            return None
        if code.co_filename == _DDP and code.co_name == "_pre_forward":
            return Wrapper.DDP
        if code.co_filename in _FSDP:
            return Wrapper.FSDP
    return None


def sharding_reserve() -> int:
    """The most that FSDP2 holds at once, beyond each rank's shards."""
    units = fsdp.sharded_units()
    staying = [size for size, reshards, _ in units if not reshards]
    passing = max((size for size, reshards, _ in units if reshards), default=0)
    shard = max((-(-size // ranks) for size, _, ranks in units), default=0)
    # A unit that stays gathered has its weights and their gradients. One that passes has those,
    # the next unit's all-gather, and the last one's reduce-scatter with its result.
    return 2 * sum(staying) + 4 * passing + shard
