"""Where a chain of deferred calls starts and ends."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor, nn

from lowwater.torch import compat
from lowwater.torch.compat import aten
from lowwater.torch.recording.deferring.parts import Deferred
from lowwater.torch.recording.descriptions import PRODUCTS

WIDENING = 2
"""A chain starts at a result that is so many times the operand which it grows from."""
LONGEST_CHAIN = 24

# It goes on through results that have this share of its width, as `splitting.chains` does.
_WIDE_SHARE = 0.4


def sizes_of(op: Any, args: Sequence[Any]) -> tuple[int, int]:
    """About the bytes of a result that may be wide, and of the operand that it grows from."""
    if op in PRODUCTS:
        left, right = args[PRODUCTS[op] : PRODUCTS[op] + 2]
        activations = right if isinstance(compat.base_of(left), nn.Parameter) else left
        itemsize = max(left.itemsize, 4)  # Low-precision logits and scores are soon widened.
        return prod(left.shape[:-1]) * right.shape[-1] * itemsize, activations.numel() * itemsize
    if op is aten.convolution.default:
        images, filters, _, stride, _, _, is_transposed = args[:7]
        grown = images.nbytes // max(images.shape[1], 1) * filters.shape[0] // prod(stride)
        return 0 if is_transposed else grown, images.nbytes
    if op is aten.nll_loss_backward.default:
        return args[1].nbytes, 1
    if op is aten.new_zeros.default:
        return prod(args[1]) * args[0].itemsize, 1
    if not isinstance(args[0], Tensor):
        return 0, 1
    return args[0].nbytes, _stored_bytes(args[0])


def _stored_bytes(tensor: Tensor) -> int:
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return tensor.itemsize * prod(sizes)


def starts_chain(deferred: Deferred) -> bool:
    call = deferred.call
    if not deferred.flops:
        return False
    activations = call.refs[-2] if call.target in PRODUCTS else call.refs[0]
    return deferred.results[call.writes[0]].layout.numel >= WIDENING * activations.numel


def ends_chain(deferred: Deferred) -> bool:
    """A product or a sum over a wide result is no use in pieces, and neither is what follows it."""
    lazy = [part for part in deferred.operands.values() if part.was_deferred]
    widest = max((part.value.layout.numel for part in lazy), default=0)
    made = max(value.layout.numel for value in deferred.results.values())
    is_late = deferred.depth > LONGEST_CHAIN or any(part.is_end for part in lazy)
    return bool(lazy) and (is_late or deferred.flops > 0 or made < _WIDE_SHARE * widest)


def meets_wide_tensor(deferred: Deferred) -> bool:
    """As a residual sum does. Its result would keep that tensor, and so spare nothing."""
    made = max(value.bytes for value in deferred.results.values())
    return any(not p.was_deferred and p.value.bytes >= made for p in deferred.operands.values())
