"""Runs chains of row-wise operators in slices, so that their wide tensors never exist whole."""

from collections.abc import Iterator

from lowwater.torch.rewriting.splitting import losses, rewriting
from lowwater.torch.rewriting.splitting.chains import Chain, Finder
from lowwater.torch.trace import Trace

# Into how many slices each variant cuts the largest tensor.
_LADDER = (4, 16, 64)

# Slices this many times smaller than a tensor that stays whole have little left to give.
_NEGLIGIBLE = 8

# A finer variant is offered only if it plans about as quickly: so many times the calls, and a few.
_GROWTH, _SPARE_CALLS = 4, 2000


def sliced(trace: Trace, slices: int) -> Trace:
    """`trace` with its largest tensor in about so many slices, where that spares any memory."""
    finder = Finder(losses.as_sums(trace))
    chains = finder.chains(max(-(-finder.largest_bytes // slices), 1))
    return rewriting.rewrite(finder, chains) if chains else trace


def variants(trace: Trace) -> Iterator[Trace]:
    """Rewrites of `trace` in ever finer slices, or none if nothing is worth cutting."""
    finder = Finder(losses.as_sums(trace))
    previous: list[Chain] = []
    for slices in _LADDER:
        slice_bytes = max(-(-finder.largest_bytes // slices), 1)
        chains = finder.chains(slice_bytes)
        if not chains or chains == previous:
            continue
        calls = sum(len(cut) for chain in chains for cut in chain.values())
        if previous and calls > _GROWTH * len(finder.calls) + _SPARE_CALLS:
            return
        previous = chains
        variant = rewriting.rewrite(finder, chains)
        yield variant
        written = (value for call in variant.forward + variant.backward for value in call.writes)
        if slice_bytes * _NEGLIGIBLE <= max(variant.values[value].bytes for value in written):
            return
