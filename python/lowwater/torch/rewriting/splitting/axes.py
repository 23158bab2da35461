"""The directions along which one call can be cut, and what a slice of it reads and writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from math import prod

from lowwater.torch.rewriting.splitting import windows
from lowwater.torch.rewriting.splitting.windows import Span
from lowwater.torch.trace import Call, Ref

Box = tuple[Span, ...]
"""One slice of a call: a span of each axis."""

Cut = tuple[Box | None, ...]
"""A call's share of each slice of its chain. It may have no part in some."""

Labels = tuple[int | None, ...]
"""The axis that each dimension runs along. A dimension with none is never cut."""


@dataclass(frozen=True)
class Labelled:
    """An operand or a result."""

    ref: Ref
    labels: Labels
    lead: int | None = None
    """Where along its axis a dimension starts, if it is shorter than the axis."""


@dataclass(frozen=True)
class Axes:
    """A call as a loop nest. A result is summed over any axis that it lacks."""

    sizes: tuple[int, ...]
    operands: tuple[Labelled, ...]
    """One for each of the call's `refs`."""
    results: tuple[Labelled, ...]
    """One for each of the call's `writes` that is no token."""
    tokens: tuple[int, ...] = ()
    """Values written whose contents nothing depends on, so that any slice's will do."""
    averages: bool = False
    """Results are means, not sums, over the axes that they lack."""
    needs_runs: bool = False
    """The kernel ignores strides, so a slice of an operand must have no gaps."""
    resize: Callable[[Call, Box, Ref], Call] | None = None
    """Corrects the arguments that state sizes, given a slice and the layout of its result."""

    @property
    def whole(self) -> Box:
        return tuple((0, size) for size in self.sizes)

    @property
    def pads(self) -> bool:
        """Whether some slices may have no part in an operand."""
        return any(operand.lead is not None for operand in self.operands)

    def window(self, tensor: Labelled, box: Box) -> Ref:
        spans = []
        for length, axis in zip(tensor.ref.shape, tensor.labels, strict=True):
            if axis is None:
                spans.append((0, length))
                continue
            (start, stop), size = box[axis], self.sizes[axis]
            lead = (tensor.lead or 0) * (length < size)
            spans.append((min(max(start - lead, 0), length), min(max(stop - lead, 0), length)))
        return windows.narrowed(tensor.ref, spans)

    def regions(self, tensor: Labelled, cut: Cut) -> list[Ref | None]:
        found = (None if box is None else self.window(tensor, box) for box in cut)
        return [window if window and window.numel else None for window in found]

    def is_shared(self, tensor: Labelled, cut: Cut) -> bool:
        """Whether several slices read the same elements, or add to them."""
        lacking = [axis for axis in range(len(self.sizes)) if axis not in tensor.labels]
        return any(box[a] != (0, self.sizes[a]) for a in lacking for box in cut if box is not None)

    def share(self, tensor: Labelled, box: Box) -> float:
        """The fraction of the terms of a sum that are in `box`."""
        lacking = (axis for axis in range(len(self.sizes)) if axis not in tensor.labels)
        return prod((box[axis][1] - box[axis][0]) / self.sizes[axis] for axis in lacking)

    def follow(self, tensor: Labelled, regions: Sequence[Ref | None]) -> Cut | None:
        """The cut whose slices meet `tensor` in `regions`, if that is a sound one."""
        cut: list[Box | None] = []
        for region in regions:
            spans = None if region is None else windows.overlap(tensor.ref, region)
            box = list(self.whole)
            for span, length, axis in zip(spans or (), tensor.ref.shape, tensor.labels):  # noqa: B905
                if axis is not None:
                    (start, stop), size = span, self.sizes[axis]
                    lead = (tensor.lead or 0) * (length < size)
                    box[axis] = (start and start + lead, size if stop == length else stop + lead)
                elif span != (0, length):
                    return None
            cut.append(None if spans is None else tuple(box))
        return tuple(cut) if self.admits(tuple(cut)) else None

    def admits(self, cut: Cut) -> bool:
        """Whether running these slices, and no others, amounts to the call."""
        boxes = tuple(box for box in cut if box is not None)
        if len(cut) < 2 or not _tile(boxes, self.whole):
            return False
        for result in self.results:
            # Partial sums can be added only if they are of the very same elements.
            kept = [axis for axis in result.labels if axis is not None]
            targets = dict.fromkeys(tuple(box[axis] for axis in kept) for box in boxes)
            if not _tile(tuple(targets), tuple(self.whole[axis] for axis in kept)):
                return False
        if not self.needs_runs:
            return True
        read = (self.window(operand, box) for operand in self.operands for box in boxes)
        return all(window.extent <= window.numel for window in read)


@lru_cache(256)
def _tile(boxes: tuple[Box, ...], whole: Box) -> bool:
    def volume(box: Box) -> int:
        return prod(stop - start for start, stop in box)

    def meet(first: Box, second: Box) -> bool:
        return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(first, second, strict=True))

    is_filled = sum(map(volume, boxes)) == volume(whole)
    return is_filled and not any(meet(*pair) for pair in combinations(boxes, 2))
