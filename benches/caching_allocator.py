"""A model of CUDA's caching allocator on one stream, after `CUDACachingAllocator.cpp`."""

from dataclasses import dataclass, field

MIB = 1 << 20
_LEAST_BLOCK, _SMALL, _SMALL_SEGMENT, _MEDIUM, _LARGE_SEGMENT = (
    512,
    MIB,
    2 * MIB,
    10 * MIB,
    20 * MIB,
)
_ADDRESSES = 1 << 50


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(eq=False)
class Segment:
    size: int
    is_small: bool
    blocks: dict[int, int] = field(default_factory=dict)
    """The end of each live block, by its start."""
    pages: set[int] | None = None
    """Those that are mapped, if it is expandable."""

    @property
    def page(self) -> int:
        return _SMALL_SEGMENT if self.is_small else _LARGE_SEGMENT

    @property
    def reserved(self) -> int:
        return self.size if self.pages is None else len(self.pages) * self.page

    def gaps(self) -> list[tuple[int, int]]:
        starts = sorted(self.blocks)
        ends = [0, *(self.blocks[start] for start in starts)]
        return [(a, b) for a, b in zip(ends, [*starts, self.size], strict=True) if a < b]

    def holes(self) -> list[tuple[int, int, int]]:
        """Each free and mapped range: the size that it could grow to, its start and its end."""
        if self.pages is None:
            return [(end - start, start, end) for start, end in self.gaps()]
        firsts = sorted(page for page in self.pages if page - 1 not in self.pages)
        lasts = sorted(page + 1 for page in self.pages if page + 1 not in self.pages)
        runs = [(a * self.page, b * self.page) for a, b in zip(firsts, lasts, strict=True)]
        met = ((max(a, c), min(b, d), b) for a, b in self.gaps() for c, d in runs)
        return [(most - start, start, end) for start, end, most in met if start < end]

    def pages_of(self, start: int, end: int) -> set[int]:
        return set(range(start // self.page, -(-end // self.page)))


Block = tuple[Segment, int]


class Allocator:
    """`cap` is what `set_per_process_memory_fraction` allows it to reserve."""

    def __init__(self, cap: int, is_expandable: bool) -> None:
        self._cap, self._is_expandable = cap, is_expandable
        pools = (False, True) * is_expandable
        self._segments = [Segment(_ADDRESSES, is_small, pages=set()) for is_small in pools]
        self.flushes = 0
        """How often it has given back its cache, for which it waits for the device."""

    @property
    def reserved(self) -> int:
        return sum(segment.reserved for segment in self._segments)

    def allocate(self, requested: int) -> Block:
        size = _rounded(requested, _LEAST_BLOCK)
        is_small = size <= _SMALL
        pool = [segment for segment in self._segments if segment.is_small == is_small]
        fits = [(*hole, s) for s in pool for hole in s.holes() if hole[2] - hole[1] >= size]
        _, start, end, segment = min(fits, key=lambda f: f[0]) if fits else self._grow(size)
        is_split = is_small or self._is_expandable or end - start - size > _SMALL
        segment.blocks[start] = start + size if is_split else end
        return segment, start

    @staticmethod
    def free(block: Block) -> None:
        del block[0].blocks[block[1]]

    def _grow(self, size: int) -> tuple[int, int, int, Segment]:
        is_small = size <= _SMALL
        wanted = _rounded(size, _SMALL_SEGMENT) if is_small or size >= _MEDIUM else _LARGE_SEGMENT
        if self.reserved + wanted > self._cap:
            self._flush()
        if self.reserved + wanted > self._cap:
            raise MemoryError
        if not self._is_expandable:
            self._segments.append(Segment(wanted, is_small))
            return wanted, 0, wanted, self._segments[-1]
        segment = self._segments[is_small]
        assert segment.pages is not None
        start, end = next(gap for gap in segment.gaps() if gap[1] - gap[0] >= size)
        segment.pages |= segment.pages_of(start, start + size)
        return size, start, end, segment

    def _flush(self) -> None:
        self.flushes += 1
        for segment in self._segments:
            if segment.pages is not None:
                used = (segment.pages_of(*block) for block in segment.blocks.items())
                segment.pages = set().union(*used)
        self._segments = [s for s in self._segments if s.blocks or s.pages is not None]
