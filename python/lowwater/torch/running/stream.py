"""Moves the weights, gradients and optimizer state that live far, ahead of need and behind use."""

import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch import UntypedStorage

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.kernels import execution
from lowwater.torch.running import assignment
from lowwater.torch.running.places import Place, Transit
from lowwater.torch.trace import CPU

_MOST_AHEAD = 8

_Load = tuple[Hashable, int, int]
"""A storage's name, and a range of its bytes."""

_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()


def window_use(device: torch.device) -> int:
    """The bytes that transfers hold on `device` outside any step's budget."""
    return sum(s.behind_bytes + s.ahead_bytes for s in _streams if s.device == device)


class Stowed:
    """A storage that lives far. Its successor in the next step has the same `name`."""

    def __init__(self, stream: "Stream", name: Hashable, count: int) -> None:
        self.stream, self.name, self.count = stream, name, count
        self.parcel = stream.place.reserve(count)
        self.version = 0
        stream.register(self)

    def load(self, start: int = 0, stop: int | None = None) -> UntypedStorage:
        return self.stream.load(self, start, self.count if stop is None else stop)

    def store(self, storage: UntypedStorage, start: int = 0) -> None:
        """Nothing may change `storage` afterwards. Call `settle` on the stream soon."""
        self.version += 1
        self.stream.store(self, storage, start)

    def on_host(self, may_change: bool) -> UntypedStorage:
        """Its very bytes, which keep their address until the next call of the step."""
        stream = self.stream
        stream.flush()
        if self not in stream.exposed or may_change:
            stream.exposed.setdefault(
                self, stream.place.on_host(self.parcel, self.count, may_change)
            )
        return stream.exposed[self]


@dataclass
class _Move:
    stowed: Stowed
    start: int
    storage: UntypedStorage
    transit: Transit | None


class Stream:
    """Reads that are ahead and writes that are behind each have half of `window` bytes."""

    def __init__(self, place: Place, device: torch.device) -> None:
        self.place, self.device, self.window = place, device, 0
        self.by_name: weakref.WeakValueDictionary[Hashable, Stowed] = weakref.WeakValueDictionary()
        self.exposed: dict[Stowed, UntypedStorage] = {}
        self.behind_bytes = 0
        self._behind: deque[_Move] = deque()
        self._ahead: dict[_Load, _Move] = {}
        self._latest: tuple[_Load | None, _Load | None] = (None, None)
        self._followers: dict[tuple[_Load | None, _Load | None], _Load] = {}
        """What came after each pair of loads. One alone is ambiguous: a backward turns round."""
        _streams.add(self)
        self._has_stowed = False

    def register(self, stowed: Stowed) -> None:
        self.by_name[stowed.name] = stowed
        if not self._has_stowed:
            self._has_stowed = True
            assignment.watch_while_alive(self)

    @property
    def ahead_bytes(self) -> int:
        return sum(move.storage.nbytes() for move in self._ahead.values())

    def load(self, stowed: Stowed, start: int, stop: int) -> UntypedStorage:
        load = (stowed.name, start, stop)
        self._followers[self._latest], self._latest = load, (self._latest[1], load)
        for move in reversed(self._behind):
            if _overlaps(move, stowed, start, stop - start):
                # This serves even if the write has failed.
                if (move.start, len(move.storage)) == (start, stop - start):
                    return execution.copy_bytes(move.storage, 0, stop - start, self.device)
                self.flush()
                break
        found = self._ahead.pop(load, None)
        if found is None or found.stowed is not stowed:
            found = self._read(stowed, start, stop)
        elif self.device == CPU:
            _core.count(found.storage)
        self._read_ahead()
        assert found.transit is not None
        found.transit.wait()
        return found.storage

    def store(self, stowed: Stowed, storage: UntypedStorage, start: int) -> None:
        self._ahead = {
            load: it
            for load, it in self._ahead.items()
            if not _overlaps(it, stowed, start, len(storage))
        }
        self._behind.append(_Move(stowed, start, storage, stowed.parcel.write(storage, start)))
        self.behind_bytes += len(storage)

    def settle(self) -> None:
        """Waits until the writes that are left fit the window, which then counts them."""
        self._wait_until(self.window // 2)
        for move in self._behind if self.device == CPU else ():
            _core.uncount(move.storage)

    def flush(self) -> None:
        self._ahead = {}
        self._wait_until(0)

    def _wait_until(self, most: int) -> None:
        """A write that fails keeps its storage, and is tried again the next time."""
        while self.behind_bytes > most:
            move = self._behind[0]
            transit, move.transit = move.transit, None
            try:
                (transit or move.stowed.parcel.write(move.storage, move.start)).wait()
            except BaseException:
                for later in self._behind:  # Or the second try would land on top of them.
                    later.transit = None
                raise
            self.behind_bytes -= len(self._behind.popleft().storage)

    def _read(self, stowed: Stowed, start: int, stop: int) -> _Move:
        with compat.without_dispatch_modes():
            storage = execution.empty_bytes(stop - start, self.device)
        return _Move(stowed, start, storage, stowed.parcel.read(storage, start))

    def _read_ahead(self) -> None:
        expected: dict[_Load, Stowed] = {}
        latest, room = self._latest, self.window // 2
        for _ in range(_MOST_AHEAD):
            if (load := self._followers.get(latest)) is None:
                break
            (name, start, stop), latest = load, (latest[1], load)
            stowed, room = self.by_name.get(name), room - (stop - start)
            if room < 0 or stowed is None or not stowed.version or stop > stowed.count:
                continue
            if not any(_overlaps(move, stowed, start, stop - start) for move in self._behind):
                expected[load] = stowed
        self._ahead = {load: it for load, it in self._ahead.items() if load in expected}
        for load, stowed in expected.items():
            if load not in self._ahead:
                self._ahead[load] = _core.uncounted(partial(self._read, stowed, *load[1:]))


def _overlaps(move: _Move, stowed: Stowed, start: int, count: int) -> bool:
    is_within = move.start < start + count and start < move.start + len(move.storage)
    return move.stowed is stowed and is_within
