"""Chooses which calls to cut, and how. A poor choice costs memory, but is never wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lowwater.torch.rewriting.splitting import grids, rules, windows
from lowwater.torch.rewriting.splitting.axes import Axes, Cut, Labelled
from lowwater.torch.trace import Ref, Trace

Chain = dict[int, Cut]
"""Calls that run slice by slice together, by their position in the forward and backward."""

# A chain passes through values with at least this share of its first one's elements. That takes
# in each half of a gated MLP, and stops at the residual stream, which would join every layer.
_WIDE_SHARE = 0.4

# Layers that repeat get fewer slices each, so that a deep model still plans quickly.
_CALLS_OF_ONE_SIZE = 768
_SLICES_ALWAYS_ALLOWED = 4


@dataclass(frozen=True)
class _Outcome:
    chain: Chain
    spared_bytes: int
    """Over the wide values that never exist whole, their bytes less one slice's."""
    is_sealed: bool
    """Whether that is every wide value that the chain cuts."""


class Finder:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.calls = trace.forward + trace.backward
        found = (rules.axes_of(call, trace.values) for call in self.calls)
        self.axes: dict[int, Axes] = {i: axes for i, axes in enumerate(found) if axes is not None}
        self._writer = {value: i for i, call in enumerate(self.calls) for value in call.writes}
        self._readers: dict[int, list[int]] = defaultdict(list)
        for index, call in enumerate(self.calls):
            for value in call.reads:
                self._readers[value].append(index)
        self._calls_by_size = Counter(
            size for axes in self.axes.values() for size in {t.ref.numel for t in _tensors(axes)}
        )
        # A cast of a weight is pointwise, and cutting that would cut its product the wrong way.
        self._seeds = sorted(
            (index for index in self.axes if index < len(trace.forward)),
            key=lambda i: (
                not self.calls[i].refs or rules.is_pointwise(self.calls[i]),
                -self._numel(i),
            ),
        )
        self.largest_bytes = max(map(self._bytes, self._seeds), default=0)

    def chains(self, slice_bytes: int) -> list[Chain]:
        """Chains that cut values larger than `slice_bytes` down to about that."""
        chains: list[Chain] = []
        taken: set[int] = set()
        tried: set[int] = set()
        narrow = 0
        for seed in self._seeds:
            numel = self._numel(seed)
            # Values of the size that chains already start and end at will exist whole anyway.
            if seed in tried or self._bytes(seed) <= slice_bytes or numel <= narrow:
                continue
            allowed = max(_CALLS_OF_ONE_SIZE // self._calls_by_size[numel], _SLICES_ALWAYS_ALLOWED)
            slices = min(-(-self._bytes(seed) // slice_bytes), allowed)
            best = self._best_chain(seed, slices, taken)
            tried.update(best.chain)
            if best.spared_bytes:
                narrow = max(narrow, self._widest_end(best.chain, numel * _WIDE_SHARE))
                self._bridge(best.chain, taken)
                chains.append(best.chain)
                taken.update(best.chain)
                tried.update(best.chain)
        return chains

    def _numel(self, index: int) -> int:
        return self.axes[index].results[0].ref.numel

    def _bytes(self, index: int) -> int:
        """A result's size once it is widened, as low-precision logits and scores soon are."""
        result = self.axes[index].results[0].ref
        return result.numel * max(result.dtype.itemsize, 4 * result.dtype.is_floating_point)

    def _is_wide(self, tensor: Labelled, wide: float) -> bool:
        return self.trace.values[tensor.ref.value].layout.numel >= wide

    def _best_chain(self, seed: int, slices: int, taken: set[int]) -> _Outcome:
        wide = self._numel(seed) * _WIDE_SHARE
        outcomes = []
        for cut in grids.cuts(self.axes[seed], slices, self._views(seed, wide, taken)):
            outcomes.append(self._judge(self._grow(seed, cut, wide, taken), wide))
            if outcomes[-1].is_sealed and len(cut) >= slices:
                break
        # Evenly cut chains differ by a row or so, which must not decide between them.
        most = max((outcome.spared_bytes for outcome in outcomes), default=0)
        good = (outcome for outcome in outcomes if outcome.spared_bytes >= 0.95 * most)
        return next(good, _Outcome({}, 0, False))

    def _neighbours(self, value: int, taken: set[int]) -> Iterator[tuple[int, Labelled]]:
        """Each free call that writes or reads `value`, with its window on it."""
        for index in (self._writer.get(value), *self._readers[value]):
            if index in self.axes and index not in taken:
                yield from ((index, t) for t in _tensors(self.axes[index]) if t.ref.value == value)

    def _views(self, seed: int, wide: float, taken: set[int]) -> Iterator[Ref]:
        pending, seen = [seed], {seed}
        for index in pending:
            for tensor in _tensors(self.axes[index]):
                if self._is_wide(tensor, wide):
                    yield tensor.ref
                    fresh = {i for i, _ in self._neighbours(tensor.ref.value, taken)} - seen
                    pending += fresh
                    seen |= fresh

    def _grow(self, seed: int, cut: Cut, wide: float, taken: set[int]) -> Chain:
        """Carry `cut` to the readers of each wide result, and the writer of each wide operand."""
        chain, pending = {seed: cut}, [seed]
        first = self.axes[seed].regions(self.axes[seed].results[0], cut)
        for index in pending:
            axes = self.axes[index]
            for tensor in _tensors(axes):
                if not self._is_wide(tensor, wide) or axes.is_shared(tensor, chain[index]):
                    continue
                value, regions = tensor.ref.value, axes.regions(tensor, chain[index])
                writer = self._writer.get(value)
                for other, theirs in self._neighbours(value, taken):
                    if other in chain or writer not in (index, other):
                        continue
                    if followed := _carried(self.axes[other], theirs, regions, first):
                        chain[other] = followed
                        pending.append(other)
        return chain

    def _pieces(self, index: int, cut: Cut) -> Iterator[tuple[Labelled, list[Ref | None]]]:
        axes = self.axes[index]
        return ((r, axes.regions(r, cut)) for r in axes.results if not axes.is_shared(r, cut))

    def _judge(self, chain: Chain, wide: float) -> _Outcome:
        spared, is_sealed = 0, True
        for index, cut in chain.items():
            for result, regions in self._pieces(index, cut):
                value = result.ref.value
                if not self._is_wide(result, wide):
                    continue
                if value in self.trace.leaving or not all(
                    self._reads_pieces(reader, chain, value, regions)
                    for reader in self._readers[value]
                ):
                    is_sealed = False
                    continue
                largest = max(region.numel for region in regions if region is not None)
                spared += (result.ref.numel - largest) * result.ref.dtype.itemsize
        return _Outcome(chain, spared, is_sealed)

    def _reads_pieces(self, index: int, chain: Chain, value: int, pieces: list[Ref | None]) -> bool:
        return index in chain and all(
            read is None or (piece is not None and windows.relocated(read, piece, value))
            for operand in self.axes[index].operands
            if operand.ref.value == value
            for read, piece in zip(
                self.axes[index].regions(operand, chain[index]), pieces, strict=True
            )
        )

    def _widest_end(self, chain: Chain, wide: float) -> int:
        results = (result for i, cut in chain.items() for result, _ in self._pieces(i, cut))
        return max((r.ref.numel for r in results if not self._is_wide(r, wide)), default=0)

    def _bridge(self, chain: Chain, taken: set[int]) -> None:
        """Add the narrow calls between two of the chain's, which would wait for every slice."""
        forward = len(self.trace.forward)
        for members in ([i for i in chain if i < forward], [i for i in chain if i >= forward]):
            pieces: dict[int, list[Ref | None]] = {}
            reached: Chain = {}
            for index in range(min(members, default=0), max(members, default=0)):
                if index not in self.axes or index in taken:
                    continue
                axes = self.axes[index]
                cut_operands = (o for o in axes.operands if o.ref.value in pieces)
                followed = (axes.follow(o, pieces[o.ref.value]) for o in cut_operands)
                if cut := chain.get(index) or next(filter(None, followed), None):
                    reached[index] = cut
                    pieces |= {r.ref.value: regions for r, regions in self._pieces(index, cut)}
            feeds = set(members)
            for index in reversed(reached):
                cut_results = (value for value in self.calls[index].writes if value in pieces)
                if any(not feeds.isdisjoint(self._readers[value]) for value in cut_results):
                    chain[index] = reached[index]
                    feeds.add(index)


def _carried(
    axes: Axes, tensor: Labelled, regions: list[Ref | None], first: list[Ref | None]
) -> Cut | None:
    """The cut that meets `tensor` in `regions`. `first` is how the chain's first value is cut."""
    # A padded gradient should line up with the forward, even where its slices are all zeros.
    if axes.pads and (cut := axes.follow(axes.results[0], first)):
        met = zip(regions, axes.regions(tensor, cut), strict=True)
        if all((a and (a.offset, a.numel)) == (b and (b.offset, b.numel)) for a, b in met):
            return cut
    return axes.follow(tensor, regions)


def _tensors(axes: Axes) -> tuple[Labelled, ...]:
    return axes.results + axes.operands
