"""Ways to cut the call that a chain starts from."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from operator import mul

from lowwater.torch.rewriting.splitting import windows
from lowwater.torch.rewriting.splitting.axes import Axes, Box, Cut
from lowwater.torch.trace import Ref

_Level = tuple[int, int]
"""An axis, and into how many equal parts it divides what the levels before it left."""


def cuts(axes: Axes, slices: int, views: Iterable[Ref]) -> Iterator[Cut]:
    """Cuts into about so many slices, the most promising first.

    `views` are the windows that the rest of the chain uses. Where they see the first axis as
    several, such as batch and position, a slice must be a box in those too.
    """
    result = axes.results[0]
    labels = (result.labels[dim] for dim in windows.outermost_first(result.ref))
    levels = [(a, axes.sizes[a]) for a in labels if a is not None and axes.sizes[a] > 1]
    if not levels:
        return
    first, size = levels[0]
    finer = (view for view in views if len(view.shape) > len(result.ref.shape))
    factored = [(first, factor) for factor in _factors(size, finer)]
    nests = [factored + levels[1:depth] for depth in range(1, len(levels) + 1)]
    found = (_nested(axes.whole, nest, slices) for nest in [*nests, *([one] for one in levels)])
    yield from filter(axes.admits, dict.fromkeys(found))


def _factors(size: int, views: Iterable[Ref]) -> list[int]:
    counts = {size}
    for view in views:
        dims = (dim for dim in windows.outermost_first(view) if view.stride[dim])
        counts.update(accumulate((view.shape[dim] for dim in dims), mul))
    nested = [1]
    for count in sorted(counts):
        if count > nested[-1] and count % nested[-1] == size % count == 0:
            nested.append(count)
    return [inner // outer for outer, inner in pairwise(nested)]


def _nested(whole: Box, levels: list[_Level], slices: int) -> Cut:
    boxes = [whole]
    for axis, count in levels:
        parts = min(count, slices)
        if slices < count < 4 * slices:  # Or one part would be much larger than was asked for.
            parts = -(-count // (count // slices))
        boxes = [part for box in boxes for part in _divided(box, axis, count, parts)]
        slices = -(-slices // parts)
    return tuple(boxes)


def _divided(box: Box, axis: int, count: int, parts: int) -> Iterator[Box]:
    start, stop = box[axis]
    ends = (start + (stop - start) * (count * part // parts) // count for part in range(parts + 1))
    return ((*box[:axis], span, *box[axis + 1 :]) for span in pairwise(ends))
