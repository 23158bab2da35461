"""Kernels that put the results of slices together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowwater.torch.kernels.operators import wide_type

Placement = tuple[Sequence[int], Sequence[int], int]
"""A shape, its strides and an offset."""

_BLOCKS = 16
_FEW_ELEMENTS = 1 << 16


def joined(
    shape: Sequence[int], stride: Sequence[int], places: list[Placement], pieces: list[Tensor]
) -> Tensor:
    whole = pieces[0].new_empty_strided(shape, stride)
    for place, piece in zip(places, pieces, strict=True):
        whole.as_strided(*place).copy_(piece)
    return whole


def total(parts: list[Tensor], weights: list[float]) -> Tensor:
    wide = wide_type(parts[0].dtype)
    terms = [part.to(wide) * weight for part, weight in zip(parts, weights, strict=True)]
    return torch.stack(terms).sum(0).to(parts[0].dtype)


def add_widened(running: Tensor, part: Tensor, weight: float) -> None:
    """`add_`, which on the CPU would first make a widened copy of the whole part."""
    blocks = _BLOCKS if part.is_cpu and part.numel() > _FEW_ELEMENTS else 1
    dim = part.shape.index(max(part.shape))
    for ours, theirs in zip(running.chunk(blocks, dim), part.chunk(blocks, dim), strict=True):
        ours.add_(theirs, alpha=weight)
