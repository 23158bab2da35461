"""Keeps the process's resident memory near what its tensors need.

glibc keeps freed blocks of up to 32 MiB for reuse. Small allocations that land between them
leave holes too small for the next tensor, and a step can then hold several times its peak.
"""

import ctypes
import os
import platform

import psutil

from lowwater import _core
from lowwater.torch.kernels import devices
from lowwater.torch.trace import CPU

_LEAST_IDLE = 32 << 20
_BYTES_BETWEEN_LOOKS = 8 << 20
_MAPPED_FROM = 256 << 10
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _Heap:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._before: int | None = None
        """What was resident besides the step's tensors, when it first allocated much."""
        self._others = 0
        """What was resident besides a step's tensors, when last there were no holes."""
        self._free = 0
        self._unseen = 0

    def respect_cap(self) -> None:
        """Under a cap on address space, holes count even when they are not resident."""
        if _glibc is not None and devices.address_space_left() is not None:
            self.map_large_blocks()
            _glibc.mallopt(_M_ARENA_MAX, 1)  # Each further thread would reserve 64 MiB.

    def map_large_blocks(self) -> None:
        """From now on none leaves a hole, which is slower."""
        if _glibc is not None:
            _glibc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM)
            _core.prefer_huge_pages()

    def start_step(self) -> None:
        self._before = None

    def note(self, allocated: int, live: int, peak: float) -> None:
        """A step whose tensors reach `peak` bytes has made `allocated` more, and holds `live`."""
        if _glibc is None:
            return
        if not self._free:
            self._look_around(live)
        if self._before is None:
            self._before = self._resident() - live
        self._unseen += allocated
        if self._unseen >= max(_BYTES_BETWEEN_LOOKS, peak / 4):
            self._unseen = 0
            # Pages given back are slow to get again, so they may lie idle while there is room.
            growth = self._before + 2 * peak
            room = self._others + max(peak, (self._free + peak) / 2)
            if self._resident() > min(growth, room) + _LEAST_IDLE:
                self.trim(live)

    def trim(self, live: int = 0) -> None:
        if _glibc is not None:
            _glibc.malloc_trim(0)
            self._look_around(live)

    def _look_around(self, live: int) -> None:
        self._before = self._others = self._resident() - live
        self._free = devices.free_bytes(CPU) + live

    def _resident(self) -> int:
        if self._process.pid != os.getpid():
            self._process = psutil.Process()
        return self._process.memory_info().rss


heap = _Heap()
