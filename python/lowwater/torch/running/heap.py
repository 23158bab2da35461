"""Keeps the process's resident memory near what its tensors need."""

import ctypes
import platform
import threading
import weakref

from lowwater import _core
from lowwater.torch.kernels import devices
from lowwater.torch.trace import CPU

_LEAST_IDLE = 32 << 20
_MAPPED_FROM = 256 << 10
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_owners: weakref.WeakSet[object] = weakref.WeakSet()


class _Thread(threading.local):
    may_keep = is_first = False


_thread = _Thread()


def begin(owner: object, may_keep: bool) -> None:
    """A step of `owner` begins. The pool's pages wait for its next one only while it lives."""
    _thread.may_keep, _thread.is_first = may_keep, owner not in _owners
    if not _thread.is_first:
        return
    _owners.add(owner)
    weakref.finalize(owner, _core.release_pool)
    _core.release_pool()  # Or what waits for another's step would pass for taken.
    # Under a cap on address space, holes count even when they are not resident.
    if devices.address_space_left() is not None:
        map_large_blocks()
        if _glibc is not None:
            _glibc.mallopt(_M_ARENA_MAX, 1)  # Each further thread would reserve 64 MiB.


def map_large_blocks() -> None:
    """From now on each is mapped apart and given back when it is freed, which is slower."""
    _core.release_pool(for_good=True)
    if _glibc is not None:
        _glibc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM)


def rest() -> None:
    """A step is over. Pages are slow to get again, so they wait while there is room."""
    # Until gradients and optimizer state exist, nobody knows how much is spare.
    may_keep, _thread.is_first = _thread.may_keep and not _thread.is_first, False
    idle = _core.pooled_bytes()
    if idle > _LEAST_IDLE and (not may_keep or idle > devices.free_bytes(CPU)):
        _core.release_pool()


def trim() -> None:
    """glibc keeps freed blocks of up to 32 MiB resident, and often cannot use the holes again."""
    if _glibc is not None:
        _glibc.malloc_trim(0)
