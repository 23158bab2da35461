"""The parts of torch that the recorder, which is written in Rust, calls by these names."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lowwater.torch import compat
from lowwater.torch.compat.samples import samples
from lowwater.torch.kernels import devices, execution, subclasses
from lowwater.torch.recording import overwriting
from lowwater.torch.recording.descriptions import describe
from lowwater.torch.running.far_tensor import FarTensor
from lowwater.torch.trace import CPU

__all__ = ["describe", "samples"]

tensor_type = Tensor
parameter_type = torch.nn.Parameter
fake_type = compat.FakeTensor
alias = compat.make_subclass
"""Takes a type and a tensor. It is `detach`, unseen by any mode."""
reinterpret = compat.reinterpret
is_outside_function = compat.is_forward_grad_enabled
"""An `autograd.Function` turns forward-mode gradients off while its forward runs."""
default_dtype, set_default_dtype = torch.get_default_dtype, torch.set_default_dtype
set_frame_hook = compat.set_frame_hook
prepare_overwriting = overwriting.prepare
empty_bytes, copy_bytes = execution.empty_bytes, execution.copy_bytes


@dataclass(frozen=True)
class Sort:
    """What all tensors of one type and with the same dispatch keys share."""

    dtype: torch.dtype
    itemsize: int
    is_strided: bool
    is_stored: bool
    """A window on one storage describes it."""
    is_on_host: bool
    is_zeros: bool
    """Forward mode has tensors of zeros with no memory."""
    is_conjugated: bool
    is_negated: bool


def sort_of(tensor: Tensor) -> Sort:
    with compat.without_torch_function():
        is_stored = not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        try:
            tensor.untyped_storage()
        except RuntimeError:
            is_stored = False
        return Sort(
            tensor.dtype,
            tensor.itemsize,
            tensor.layout == torch.strided,
            is_stored,
            tensor.is_cpu,
            compat.is_zero_tensor(tensor),
            tensor.is_conj(),
            tensor.is_neg(),
        )


def window(
    storage: UntypedStorage,
    skipped: int,
    layout: execution.Layout,
    is_conjugated: bool,
    is_negated: bool,
) -> Tensor:
    """A tensor on `storage`, which lacks the first `skipped` bytes of the one that it lay on."""
    dtype, offset, shape, stride = layout
    start = max(offset - skipped // dtype.itemsize, 0)
    tensor = execution.on_storage(storage, dtype, start, shape, stride)
    tensor = tensor.conj() if is_conjugated else tensor
    return compat.negated_view(tensor) if is_negated else tensor


def zero_bytes(count: int, device: torch.device | None) -> UntypedStorage:
    return torch.zeros(count, dtype=torch.uint8, device=device or CPU).untyped_storage()


def checksum(storage: UntypedStorage, start: int, stop: int) -> int:
    """Of bytes that the host cannot read."""
    with compat.without_dispatch_modes():
        words = execution.bytes_of(storage, start, stop - (stop - start) % 8).view(torch.int64)
        return int(words.sum()) % 2**64


def as_recorded() -> ExitStack | None:
    """Until it is closed, what has had its say is off: autocast, `vmap` and function modes."""
    is_transformed = compat.is_transformed()
    if not (is_transformed or compat.is_autocast_on() or compat.has_function_modes()):
        return None
    guards = ExitStack()
    guards.enter_context(compat.without_autocast())
    guards.enter_context(compat.without_torch_function())
    if is_transformed:
        guards.enter_context(compat.without_transforms())
    return guards


def addresses(tensor: Tensor) -> list[int]:
    """Where the storages of a tensor of any kind begin."""
    if tensor.is_sparse:
        return [address for part in compat.sparse_parts(tensor) for address in addresses(part)]
    parts = (part for part in subclasses.unwrap(tensor) if part.layout == torch.strided)
    near = (p for p in parts if not (isinstance(p, FarTensor) or compat.is_zero_tensor(p)))
    return [part.untyped_storage().data_ptr() for part in near]


def running_sequence_number() -> int | None:
    node: Any = compat.running_node()
    return None if node is None else compat.sequence_number(node)


def free_bytes() -> int:
    return devices.free_bytes(CPU)
