"""Normalisations, softmaxes and losses, each as a reduction and an elementwise formula.

The reductions' results are small, so a plan can keep them and repeat only the elementwise part.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowwater.torch.kernels.operators import MEAN, NO_REDUCTION, wide_type

Scalar = Tensor | float


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(wide_type(tensor.dtype))


def _count(tensor: Tensor, dims: Sequence[int]) -> int:
    return math.prod(tensor.shape[dim] for dim in dims)


def copy(source: Tensor) -> Tensor:
    return source


def moments(
    x: Tensor,
    dims: tuple[int, ...],
    eps: Scalar,
    momentum: Scalar = 0.0,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The mean and inverse deviation, and then any running statistics after their update."""
    x, count = _wide(x), _count(x, dims)
    mean = x.sum(dims, keepdim=True) / count
    squares = (x - mean).square().sum(dims, keepdim=True)
    found = mean, torch.rsqrt(squares / count + eps)
    if running_mean is None or running_var is None:
        return found
    return (
        *found,
        (1 - momentum) * running_mean + momentum * mean.flatten(),
        (1 - momentum) * running_var + momentum * squares.flatten() / (count - 1),
    )


def normalize(
    x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    result = _weighted((x - mean) * scale, weight)
    return result if bias is None else result + bias


def normalize_sums(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    dims: tuple[int, ...],
) -> tuple[Tensor, Tensor]:
    """Without a weight, these are also the gradients of the weight and the bias."""
    gradient = _weighted(_wide(gradient), weight)
    aligned = gradient * ((x - mean) * scale)
    return aligned.sum(dims, keepdim=True), gradient.sum(dims, keepdim=True)


def normalize_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    aligned: Tensor,
    total: Tensor,
    share: Scalar,
    inner_weight: Tensor | None,
    outer_weight: Tensor | None,
) -> Tensor:
    """A weight is inner if it varies among the elements that share a mean."""
    explained = ((x - mean) * scale * aligned + total) * share
    return _weighted((_weighted(_wide(gradient), inner_weight) - explained) * scale, outer_weight)


def _weighted(tensor: Tensor, weight: Tensor | None) -> Tensor:
    return tensor if weight is None else tensor * weight


def softmax_scales(x: Tensor, dim: int, allows_masked_rows: bool) -> tuple[Tensor, Tensor]:
    x = _wide(x)
    top = x.amax(dim, keepdim=True)
    if allows_masked_rows:
        top = torch.where(top == -math.inf, 0, top)
    total = (x - top).exp().sum(dim, keepdim=True)
    return top, torch.where(total == 0, 0, 1 / total)


def softmax(x: Tensor, top: Tensor, scale: Tensor) -> Tensor:
    return (x - top).exp() * scale


def softmax_sum(gradient: Tensor, result: Tensor, dim: int) -> Tensor:
    return (_wide(gradient) * result).sum(dim, keepdim=True)


def softmax_backward(gradient: Tensor, result: Tensor, total: Tensor) -> Tensor:
    return (gradient - total) * result


def log_softmax_shifts(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    x = _wide(x)
    top = x.amax(dim, keepdim=True)
    return top, (x - top).exp().sum(dim, keepdim=True).log()


def log_softmax(x: Tensor, top: Tensor, shift: Tensor) -> Tensor:
    return x - top - shift


def log_softmax_sum(gradient: Tensor, dim: int) -> Tensor:
    return _wide(gradient).sum(dim, keepdim=True)


def log_softmax_backward(gradient: Tensor, result: Tensor, total: Tensor) -> Tensor:
    return gradient - _wide(result).exp() * total


def at_target(x: Tensor, classes: Tensor, target: Tensor) -> Tensor:
    return torch.where(classes == target, x, 0)


def pick_target(x: Tensor, classes: Tensor, target: Tensor) -> Tensor:
    return _wide(at_target(x, classes, target)).sum(1, keepdim=True)


# These two take one number for each target, and run eagerly.


def nll_loss(
    picked: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    classes: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    is_counted = target != ignored
    if weight is None:
        weight = picked.new_ones(()).expand(classes)
    # The look-up is also what refuses a target that is no class.
    weights = weight.index_select(0, (target * is_counted).flatten().long()).view(target.shape)
    weights = _wide(weights) * is_counted
    losses = torch.where(is_counted, -picked.view(target.shape) * weights, 0)
    total = weights.sum()
    if reduction != NO_REDUCTION:
        losses = losses.sum() / total if reduction == MEAN else losses.sum()
    return losses.to(dtype), total.to(dtype)


def nll_loss_slopes(
    gradient: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    """The gradient at each target's class."""
    is_counted = target != ignored
    slopes = -_wide(gradient) / total if reduction == MEAN else -_wide(gradient)
    if weight is not None:
        slopes = slopes * weight[(target * is_counted).long()]
    return torch.where(is_counted, slopes, 0).contiguous()
