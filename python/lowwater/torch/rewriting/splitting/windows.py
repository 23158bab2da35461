"""Arithmetic on strided windows: cutting them, and finding one inside another."""

from lowwater.torch.trace import Ref

Span = tuple[int, int]
"""A half-open range of indices."""


def outermost_first(ref: Ref) -> list[int]:
    return sorted(range(len(ref.shape)), key=lambda dim: (-ref.stride[dim], ref.shape[dim] == 1))


def _moving_dims(ref: Ref) -> list[int]:
    return [dim for dim in outermost_first(ref) if ref.shape[dim] > 1 and ref.stride[dim]]


def packed(ref: Ref, value: int) -> Ref:
    """The layout of `value`, if it holds `ref`'s elements in their order with no gaps."""
    stride, step = [0] * len(ref.shape), 1
    for dim in reversed(outermost_first(ref)):
        stride[dim], step = step, step * ref.shape[dim]
    return Ref(value, ref.dtype, ref.shape, tuple(stride))


def narrowed(ref: Ref, spans: list[Span]) -> Ref:
    skipped = sum(start * step for (start, _), step in zip(spans, ref.stride, strict=True))
    shape = tuple(stop - start for start, stop in spans)
    return Ref(ref.value, ref.dtype, shape, ref.stride, ref.offset + skipped)


def overlap(ref: Ref, region: Ref) -> list[Span] | None:
    """The indices of `ref` between the ends of `region`. A guess, unless they form a box."""
    up_to_end = region.offset + region.extent - 1 - ref.offset
    down_to_start = ref.offset + ref.extent - 1 - region.offset
    if up_to_end < 0 or down_to_start < 0:
        return None
    spans = [(0, size) for size in ref.shape]
    for dim in _moving_dims(ref):
        top, step = ref.shape[dim] - 1, ref.stride[dim]
        up, down = min(up_to_end // step, top), min(down_to_start // step, top)
        if top - down > up:
            return None
        spans[dim] = (top - down, up + 1)
        up_to_end, down_to_start = up_to_end - up * step, down_to_start - down * step
    return spans


def relocated(ref: Ref, region: Ref, piece: int) -> Ref | None:
    """`ref` as a window on `piece`, which holds `region` packed. None if there is no such window.

    `region` must be a box of a dense layout.
    """
    runs = _runs(region)
    rest, offset, room = ref.offset - region.offset, 0, []
    if rest < 0 or ref.dtype != region.dtype:
        return None
    for size, step, tight in runs:
        index, rest = divmod(rest, step)
        offset += index * tight
        room.append(size - 1 - index)

    # A dimension of one element may have any stride, and equal layouts let a result reuse an input.
    stride = [s if n == 1 else 0 for n, s in zip(ref.shape, packed(ref, piece).stride, strict=True)]
    for dim in _moving_dims(ref):
        left = ref.stride[dim]
        for level, (_, step, tight) in enumerate(runs):
            moves, left = divmod(left, step)
            stride[dim] += moves * tight
            room[level] -= moves * (ref.shape[dim] - 1)
    return Ref(piece, ref.dtype, ref.shape, tuple(stride), offset) if min(room) >= 0 else None


def _runs(region: Ref) -> list[tuple[int, int, int]]:
    """(size, stride, stride once packed), outermost first and merged. The last stride is 1."""
    runs = [(1, 1, 1)]
    for dim in reversed(_moving_dims(region)):
        size, step, tight = runs[0]
        if region.stride[dim] == size * step:
            runs[0] = (size * region.shape[dim], step, tight)
        else:
            runs.insert(0, (region.shape[dim], region.stride[dim], size * tight))
    return runs
