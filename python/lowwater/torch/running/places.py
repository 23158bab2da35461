"""The far places: a file in a folder, and pinned host memory."""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from threading import current_thread
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from lowwater import _core
from lowwater.plan import show_bytes
from lowwater.torch import compat
from lowwater.torch.kernels import costs, devices, execution
from lowwater.torch.trace import CPU

BLOCK_BYTES = 64 << 10
"""A transfer covers whole blocks of a parcel."""

# Pinning is slow, so the pool is pinned as it is first used, this much at a time.
_PINNED_AT_ONCE = 256 << 20
_STAGING_BYTES = 32 << 20
_CHECKED_AT_ONCE = 1 << 20
_STAGER = "lowwater-stage"


class Transit(Protocol):
    """A transfer that has started. It holds its storage until it is waited for."""

    def wait(self) -> None: ...


class Parcel(Protocol):
    """Room in a far place, which is free again once this is gone."""

    def write(self, storage: UntypedStorage, start: int = 0) -> Transit: ...

    def read(self, storage: UntypedStorage, start: int = 0) -> Transit: ...


class Place(Protocol):
    name: str

    def free_bytes(self) -> int: ...

    def reserve(self, count: int) -> Parcel: ...

    def on_host(self, parcel: Any, count: int, may_change: bool) -> UntypedStorage:
        """A parcel's own bytes, as the host can address them."""

    def verify(self) -> None:
        """Raises if it has visibly lost something."""


class Offload:
    """What the user gave as `offload`: `True`, or a folder, which is tried at once."""

    def __init__(self, given: bool | str) -> None:
        self._folder = Folder(given) if isinstance(given, str) else None
        self._places: dict[torch.device, Place] = {}
        if self._folder is None and not torch.cuda.is_available():
            self.place(CPU)

    def serves(self, device: torch.device) -> bool:
        return self._folder is not None or device != CPU

    def place(self, device: torch.device) -> Place:
        if not self.serves(device):
            raise ValueError(
                "offload=True uses the host's memory, which makes no room for a step on the CPU:"
                ' give a folder, as in offload="/scratch"'
            )
        if device not in self._places:
            if self._folder is None:
                self._places[device] = Host(_pool(), device)
            else:
                self._places[device] = (
                    self._folder if device == CPU else Staged(self._folder, device)
                )
        return self._places[device]

    def far(self, device: torch.device, most_bytes: int | None = None) -> dict[str, Any]:
        """The place as a graph has it. Its capacity is left out if `most_bytes` are within it."""
        free = self.place(device).free_bytes()
        capacity = None if most_bytes is not None and most_bytes <= free else free
        return costs.link(device, self._folder is not None) | {"capacity": capacity}


class Folder:
    """For the CPU."""

    def __init__(self, path: str) -> None:
        self.name, self._disk = f"the offload folder {path}", _core.Disk(path)
        self.free_bytes, self.verify = self._disk.free_bytes, self._disk.verify

    def reserve(self, count: int) -> Parcel:
        return self._disk.reserve(count)

    def on_host(self, parcel: _core.Parcel, count: int, may_change: bool) -> UntypedStorage:
        for at in range(0, count, _CHECKED_AT_ONCE):
            with compat.without_dispatch_modes():
                parcel.read(
                    execution.empty_bytes(min(_CHECKED_AT_ONCE, count - at), CPU), at
                ).wait()
        if may_change:
            parcel.trust()
        return _storage_on(parcel.mapped())


class Pool:
    """One stretch of address space. `pin` takes an address and a count of bytes."""

    def __init__(self, capacity: int, pin: Callable[[int, int], None]) -> None:
        self.memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
        self.extents, self._pin, self._pinned = _core.Extents(capacity), pin, 0

    def take(self, count: int) -> _core.Extent:
        extent = self.extents.take(count)
        if extent is None:
            raise MemoryError(
                f"cannot offload {show_bytes(count)} more: the host's pool has"
                f" {show_bytes(len(self.memory))}, which is this rank's half of the free memory"
            )
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        while self._pinned < extent.start + count:
            more = min(_PINNED_AT_ONCE, len(self.memory) - self._pinned)
            try:
                self._pin(base + self._pinned, more)
            except RuntimeError as error:
                raise MemoryError(
                    f"cannot pin {self._pinned + more} bytes of host memory for offloading: {error}"
                ) from error
            self._pinned += more
        return extent

    def pieces(self, start: int, count: int) -> Iterator[Tensor]:
        """A copy may not span two stretches that were pinned apart."""
        end = start + count
        while start < end:
            stop = min(end, (start // _PINNED_AT_ONCE + 1) * _PINNED_AT_ONCE)
            yield torch.frombuffer(self.memory, dtype=torch.uint8, offset=start, count=stop - start)
            start = stop


@cache
def _pool() -> Pool:
    def pin(address: int, count: int) -> None:
        runtime: Any = torch.cuda
        runtime.check_error(runtime.cudart().cudaHostRegister(address, count, 0))

    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Pool(devices.free_bytes(CPU) // 2 // ranks, pin)


class _Lane:
    """A device's stream for transfers. Events order it with compute, so the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self._module, self._device = torch.get_device_module(device), device
        self._stream = self._module.Stream(*[device] * (device != CPU))

    def computing(self) -> Any:
        return self._module.current_stream(self._device)

    def event_on(self, stream: Any) -> Any:
        event = self._module.Event()
        event.record(stream)
        return event

    @contextmanager
    def after(self, event: Any) -> Iterator[None]:
        with compat.without_dispatch_modes(), self._module.stream(self._stream):
            self._stream.wait_event(event)
            yield

    def mark(self) -> Any:
        return self.event_on(self._stream)


class Host:
    """Pinned memory, for a GPU."""

    name = "the host's pool"

    def __init__(self, pool: Pool, device: torch.device) -> None:
        self.pool, self.lane = pool, _Lane(device)

    def free_bytes(self) -> int:
        return len(self.pool.memory) - self.pool.extents.used_bytes()

    def reserve(self, count: int) -> Parcel:
        return _Pinned(self, self.pool.take(count))

    def on_host(self, parcel: "_Pinned", count: int, may_change: bool) -> UntypedStorage:
        self.lane.mark().synchronize()
        held: Any = (ctypes.c_char * count).from_buffer(self.pool.memory, parcel.extent.start)
        held.parcel = parcel
        return _storage_on(held)

    def verify(self) -> None:
        pass


@dataclass
class _Pinned:
    host: Host
    extent: _core.Extent

    def write(self, storage: UntypedStorage, start: int = 0) -> Transit:
        return self._copy(storage, start, lambda near, far: far.copy_(near, non_blocking=True))

    def read(self, storage: UntypedStorage, start: int = 0) -> Transit:
        return self._copy(storage, start, lambda near, far: near.copy_(far, non_blocking=True))

    def _copy(
        self, storage: UntypedStorage, start: int, copy: Callable[[Tensor, Tensor], object]
    ) -> Transit:
        lane, done = self.host.lane, 0
        # A reload waits too: earlier kernels may still use the block that it was given.
        with lane.after(lane.event_on(lane.computing())):
            for far in self.host.pool.pieces(self.extent.start + start, storage.nbytes()):
                copy(execution.bytes_of(storage, done, done + len(far)), far)
                done += len(far)
        event = lane.mark()
        return _Pending(lambda: lane.computing().wait_event(event), storage)


class _Pending:
    """Its storage may be used again once compute has been made to wait, so it always is."""

    def __init__(self, finish: Callable[[], object], storage: UntypedStorage) -> None:
        self._running, self._process = [(finish, storage)], os.getpid()

    def wait(self) -> None:
        while self._running:
            finish, _storage = self._running.pop()
            finish()

    def __del__(self) -> None:
        # A forked child has no stream and no thread, and the thread cannot wait for itself.
        if os.getpid() == self._process and not current_thread().name.startswith(_STAGER):
            self.wait()


class Staged:
    """A folder for a GPU. A thread passes each transfer through one pinned buffer."""

    def __init__(self, folder: Folder, device: torch.device) -> None:
        self.name, self.free_bytes, self.verify = folder.name, folder.free_bytes, folder.verify
        self._folder, self._lane, self._thread = (
            folder,
            _Lane(device),
            ThreadPoolExecutor(1, _STAGER),
        )
        try:
            with compat.without_dispatch_modes():
                buffer = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=device != CPU)
        except RuntimeError as error:
            raise MemoryError(f"cannot pin {_STAGING_BYTES} bytes for offloading") from error
        self._buffer = buffer.untyped_storage()

    def reserve(self, count: int) -> Parcel:
        return _StagedParcel(self, self._folder.reserve(count))

    def on_host(self, parcel: Any, count: int, may_change: bool) -> UntypedStorage:
        return self._folder.on_host(parcel.filed, count, may_change)

    def start(self, filed: Parcel, storage: UntypedStorage, start: int, is_read: bool) -> Transit:
        lane, count = self._lane, storage.nbytes()
        ready = lane.event_on(lane.computing())
        lent = [storage]

        def move() -> None:
            storage = lent.pop()
            for at in range(0, count, _STAGING_BYTES):
                staged = self._buffer[: min(_STAGING_BYTES, count - at)]
                if is_read:
                    filed.read(staged, start + at).wait()
                with lane.after(ready):
                    near = execution.bytes_of(storage, at, at + len(staged))
                    host = execution.bytes_of(staged, 0, len(staged))
                    (near if is_read else host).copy_(host if is_read else near)
                if not is_read:
                    filed.write(staged, start + at).wait()

        return _Pending(self._thread.submit(move).result, storage)


@dataclass
class _StagedParcel:
    place: Staged
    filed: Parcel

    def write(self, storage: UntypedStorage, start: int = 0) -> Transit:
        return self.place.start(self.filed, storage, start, is_read=False)

    def read(self, storage: UntypedStorage, start: int = 0) -> Transit:
        return self.place.start(self.filed, storage, start, is_read=True)


def _storage_on(buffer: Any) -> UntypedStorage:
    with compat.without_dispatch_modes():
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


class Trip:
    """A tensor that generated code offloads, and reloads as often as it needs to."""

    def __init__(self, place: Place, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._count, self._device, self._layout = (
            storage.nbytes(),
            tensor.device,
            execution.layout_in_storage(tensor),
        )
        self._parcel = place.reserve(self._count)
        self.wait = self._parcel.write(storage).wait

    def reload(self) -> Tensor:
        storage = execution.empty_bytes(self._count, self._device)
        self.wait = self._parcel.read(storage).wait
        return execution.on_storage(storage, *self._layout)
