"""Kernels whose repeat is not simply the same call. Each runs, and gives the kernel for that."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowwater.torch.compat import OpOverload, aten

Ran = tuple[Any, Callable[..., Any] | None]
Start = Callable[[Sequence[Any], dict[str, Any] | None], Ran]

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
# A copy of the statistics must be negligible beside what it spares.
_LEAST_PER_CHANNEL = 256


def start_of(op: OpOverload) -> Start | None:
    if op is aten.native_batch_norm.default:
        return _batch_norm
    if op is aten._lazy_clone.default:
        return lambda args, _: (_copy_now(*args), _copy_now)
    return partial(_in_this_grad_mode, op) if op.overloadpacket is aten.mkldnn_rnn_layer else None


def _in_this_grad_mode(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Ran:
    """oneDNN's LSTM keeps what its backward needs only while gradients are enabled."""
    is_enabled = torch.is_grad_enabled()

    def repeat(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(is_enabled):
            return op(*args, **kwargs)

    return op(*args, **kwargs or {}), repeat


def _copy_now(tensor: Tensor) -> Tensor:
    """A later copy would allocate under a lock that dropping either tensor takes too."""
    copy: Tensor = aten._lazy_clone.default(tensor)
    copy.untyped_storage().data_ptr()
    return copy


def _batch_norm(args: Sequence[Any], _kwargs: dict[str, Any] | None) -> Ran:
    """On the CPU most of its time goes into the statistics, which a repeat need not take again."""
    results = torch.native_batch_norm(*args)
    x, *vectors, is_training = args[:6]
    is_dense = any(x.is_contiguous(memory_format=form) for form in _FORMATS) and all(
        vector is None or vector.is_contiguous() for vector in vectors
    )
    is_large = x.numel() >= _LEAST_PER_CHANNEL * x.shape[1]
    if not (is_training and x.is_cpu and x.dtype == torch.float32 and is_dense and is_large):
        return results, None
    return results, partial(_normalise, torch.stack(results[1:]))


def _normalise(
    statistics: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Both modes end in `x * scale + (bias - mean * scale)`, so the bits are the same."""
    mean, inverse = (row.clone() for row in statistics)
    scale = inverse if weight is None else inverse * weight
    ones = torch.ones_like(mean)
    return torch.native_batch_norm(x, scale, bias, mean, ones, False, 0.0, 0.0)[0], mean, inverse
