"""What generated code needs around its kernels: windows, copies and layouts."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lowwater.torch import compat
from lowwater.torch.kernels import operators
from lowwater.torch.trace import CPU, Call, Ref, Value

Dims = tuple[int, ...]
Layout = tuple[torch.dtype, int, Dims, Dims]
"""A type, an offset, a shape and strides."""

_TRANSPORT_SECONDS = 0.05


def strided(base: Tensor, shape: Dims, stride: Dims, skipped: int) -> Tensor:
    return base.as_strided(shape, stride, base.storage_offset() + skipped)


def window(base: Tensor, ref: Ref, layout: Ref) -> Tensor:
    """`ref` as a tensor, where `base` is the window `layout` on the same value."""
    if ref == layout:
        return base
    if ref.dtype == layout.dtype:
        return strided(base, ref.shape, ref.stride, ref.offset - layout.offset)
    start = (base.storage_offset() - layout.offset) * base.itemsize // ref.dtype.itemsize
    retyped = base.new_empty(0, dtype=ref.dtype)
    return retyped.set_(base.untyped_storage(), start + ref.offset, ref.shape, ref.stride)


def extent(tensor: Tensor) -> int:
    return Ref(0, tensor.dtype, tuple(tensor.shape), tensor.stride()).extent


def is_allocated(tensor: Tensor) -> bool:
    """FSDP2 frees a weight between uses by shrinking its storage, and reading it would crash."""
    end = (tensor.storage_offset() + extent(tensor)) * tensor.itemsize
    return bool(end <= tensor.untyped_storage().nbytes())


def copy_storage(base: Tensor) -> Tensor:
    """A copy with the same strides, even if they skip or repeat elements."""
    if base.is_contiguous():
        return base.clone()
    return base.as_strided((extent(base),), (1,)).clone().as_strided(base.shape, base.stride())


def filled(
    shape: list[int], stride: list[int], dtype: torch.dtype, device: torch.device, fill: Any
) -> Tensor:
    """What `zeros_like` and its kin return, with no need of the tensor that they imitate."""
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return tensor if fill is None else tensor.fill_(fill)


def draw_mask(
    shape: list[int], stride: list[int], keep: float, generator: torch.Generator | None = None
) -> Tensor:
    mask = torch.empty_strided(shape, stride, dtype=torch.bool, device="cpu")
    return mask.bernoulli_(keep, generator=generator)


def reusable(call: Call, values: Sequence[Value]) -> list[int]:
    """The inputs that the call's only result may be written over."""
    if operators.out_form(call.target):
        operands = call.refs
    elif operators.in_place_twin(call.target):
        operands = call.refs[:1]
    else:
        return []
    result = values[call.writes[0]]
    return [
        value
        for value in dict.fromkeys(ref.value for ref in operands)
        if (values[value].bytes, values[value].device) == (result.bytes, result.device)
        and all(ref == result.layout.on(value) for ref in call.refs if ref.value == value)
    ]


def outlast_transport(result: Tensor) -> None:
    """Gloo's thread lets go of a result a moment after its wait, and until then it is not freed."""
    deadline = time.monotonic() + _TRANSPORT_SECONDS
    while result.is_cpu and compat.references(result) > 1 and time.monotonic() < deadline:
        time.sleep(1e-5)


def as_traced(tensor: Tensor, shape: Dims, stride: Dims) -> Tensor:
    """Windows assume the traced strides, which a few kernels and many gradients do not have."""
    if tensor is None or tensor.stride() == stride:
        return tensor
    if tensor.shape != shape:  # An opaque result, which only its own backward reads.
        return tensor
    steps = zip(shape, stride, tensor.stride(), strict=True)
    if all(size == 1 or traced == real for size, traced, real in steps):
        return tensor.as_strided(shape, stride)
    return tensor.new_empty_strided(shape, stride).copy_(tensor)


def apart_from(result: Tensor, *operands: Tensor) -> Tensor:
    """A custom operator may return its input without saying so, and results get overwritten."""
    is_shared = result is not None and compat.storage_id(result) in map(compat.storage_id, operands)
    return copy_storage(result) if is_shared else result


def layout_in_storage(tensor: Tensor) -> Layout:
    return tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def on_storage(
    storage: UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Dims,
    stride: Dims,
) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def bytes_of(storage: UntypedStorage, start: int, stop: int) -> Tensor:
    return on_storage(storage, torch.uint8, start, (stop - start,), (1,))


def copy_bytes(
    storage: UntypedStorage, start: int, stop: int, device: torch.device | None = None
) -> UntypedStorage:
    with compat.without_dispatch_modes():
        return bytes_of(storage, start, stop).to(device, copy=True).untyped_storage()


def empty_bytes(count: int, device: torch.device | None) -> UntypedStorage:
    return torch.empty(count, dtype=torch.uint8, device=device or CPU).untyped_storage()
