"""What the recorder must know of each operator. It asks once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lowwater.torch import compat
from lowwater.torch.compat import OpOverload, aten
from lowwater.torch.compat.dispatcher import Signature, signature
from lowwater.torch.kernels import costs, operators
from lowwater.torch.recording.first_runs import Start, start_of
from lowwater.torch.running import draws

_UNWRITTEN = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
_GATHERING = {aten.embedding, aten.gather, aten.index, aten.index_select, aten.take}
_RESIZING = {aten.resize_, aten.resize_as_}
PRODUCTS = {aten.addmm.default: 1, aten.baddbmm.default: 1, aten.bmm.default: 0, aten.mm.default: 0}
"""With the position of each one's left factor."""
# The gradients of a gather and of a loss start so, and that of a sum is a broadcast scalar.
_WIDE_GRADIENTS = {
    aten.div.Scalar,
    aten.div.Tensor,
    aten.mul.Scalar,
    aten.mul.Tensor,
    aten.neg.default,
    aten.new_zeros.default,
    aten.nll_loss_backward.default,
    aten.rsub.Scalar,
}


@dataclass(frozen=True)
class Description:
    name: str
    kernel: Callable[..., Any]
    start: Start | None = None
    """Makes the first run instead, and also returns a kernel that repeats it."""
    flops: Callable[..., tuple[int, int]] | None = None
    """Takes the arguments, keywords and result. Gives the call's FLOPs, and its backward's."""
    written: tuple[tuple[int, str], ...] = ()
    """The position and name of each argument that it changes."""
    statistics_switch: int | None = None
    """If those are running statistics, the position of an argument without which they stay."""
    is_higher_order: bool = False
    is_ignored: bool = False
    """It makes no storage, and writes to none."""
    is_repeatable: bool = True
    is_load: bool = False
    """It fetches a tensor that lives far."""
    is_random: bool = False
    leaves_unwritten: bool = False
    is_staged: bool = False
    """A transport's thread copies its buffers, where we cannot count them."""
    passes: int = 1
    """How many times as long as a sum it takes over a byte."""
    gathers: bool = False
    """It may read only a small part of an operand."""
    may_widen: bool = False
    """Its result may be much larger than its operands, and can be made in pieces."""
    may_widen_gradient: bool = False
    """The same, but only in a backward."""
    factors_at: int | None = None
    """The position of a matrix product's left factor."""
    signature: Signature | None = None
    """With one, its calls can reach the recorder and their kernel with no Python between."""


def describe(op: Any) -> Description:
    if not isinstance(op, OpOverload):
        return Description(str(op), op, is_higher_order=True)
    packet, names = op.overloadpacket, [a.name for a in compat.schema(op).arguments]
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    is_metadata = torch.Tag.inplace_view in op.tags or packet in (
        aten.set_,
        aten._unsafe_view,
        aten._efficientzerotensor,
    )
    written = names[:1] if packet in _RESIZING else operators.mutable_arguments(op)
    switch = None
    if operators.keeps_statistics(op):
        # One that has no such switch always updates them.
        switch = names.index("training" if "training" in names else "momentum")
    start = partial(draws.draw_repeatably, op) if is_random else start_of(op)
    return Description(
        name=str(op).removesuffix(".default"),
        kernel=operators.quickest(op),
        start=start,
        flops=partial(costs.flops_both_ways, op) if costs.has_flops(op) else None,
        written=tuple((names.index(name), name) for name in written),
        statistics_switch=switch,
        is_ignored=packet not in _RESIZING
        and (op.is_view or is_metadata or op.namespace in ("prim", "profiler")),
        # Any other library's operator may have effects, or be the user's own Python.
        is_repeatable=op.namespace in ("aten", "prims") and packet not in _RESIZING,
        is_random=is_random,
        leaves_unwritten=packet in _UNWRITTEN,
        is_staged=operators.is_staged(op),
        passes=costs.NORMALISING_PASSES
        if op is aten.native_batch_norm.default
        else costs.passes(str(op)),
        gathers=packet in _GATHERING,
        may_widen=op in PRODUCTS or op is aten.convolution.default,
        may_widen_gradient=op in _WIDE_GRADIENTS,
        factors_at=1 if op is aten._sparse_addmm.default else PRODUCTS.get(op),
        signature=None if start else signature(op),
    )
