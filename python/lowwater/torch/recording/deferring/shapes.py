"""What a call would return, worked out with no data."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from lowwater.torch import compat
from lowwater.torch.compat import aten
from lowwater.torch.trace import Ref, leaves, map_leaves


def widening(op: Any, args: Sequence[Any]) -> tuple[int, int]:
    """About the bytes of a result that may be wide, and of the operand that it grows from."""
    if op is aten.new_zeros.default:
        return prod(args[1]) * args[0].itemsize, 1
    if op is aten.div.Scalar:
        return args[0].nbytes, args[0].itemsize * prod(_moving(args[0]))
    if op is aten.convolution.default:
        images, filters, _, stride, _, _, is_transposed = args[:7]
        grown = images.nbytes // max(images.shape[1], 1) * filters.shape[0] // prod(stride)
        return 0 if is_transposed else grown, images.nbytes
    left, right = args[-2:] if op in (aten.mm.default, aten.bmm.default) else args[1:3]
    # Low-precision logits and scores are soon widened.
    result = prod(left.shape[:-1]) * right.shape[-1] * max(left.itemsize, 4)
    activations = right if isinstance(compat.base_of(left), nn.Parameter) else left
    return result, activations.numel() * max(left.itemsize, 4)


def _moving(tensor: Tensor) -> list[int]:
    return [size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step]


def results_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result on the meta device. Each tensor among the arguments is given as a `Ref`."""

    def without_data(arg: Any) -> Any:
        if type(arg) is Ref:
            storage = torch.empty(arg.offset + arg.extent, dtype=arg.dtype, device="meta")
            return storage.as_strided(arg.shape, arg.stride, arg.offset)
        return torch.device("meta") if isinstance(arg, torch.device) else arg

    with compat.without_dispatch_modes(), compat.without_autocast():
        named = {name: map_leaves(arg, without_data) for name, arg in kwargs.items()}
        return op(*map_leaves(args, without_data), **named)


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [arg for arg in leaves((args, tuple(kwargs.values()))) if isinstance(arg, Tensor)]
