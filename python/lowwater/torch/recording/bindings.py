"""The parts of torch that the recorder, which is written in Rust, calls by these names."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lowwater.torch import compat
from lowwater.torch.kernels import devices, execution, subclasses
from lowwater.torch.recording import overwriting
from lowwater.torch.recording.descriptions import describe
from lowwater.torch.running.far_tensor import FarTensor
from lowwater.torch.running.heap import heap
from lowwater.torch.trace import CPU

__all__ = ["describe"]

tensor_type = Tensor
parameter_type = torch.nn.Parameter
fake_type = compat.FakeTensor
strided_layout = torch.strided
alias = compat.make_subclass
"""Takes a type and a tensor. It is `detach`, unseen by any mode."""
storage_use_count = compat.storage_use_count
is_outside_function = compat.is_forward_grad_enabled
"""An `autograd.Function` turns forward-mode gradients off while its forward runs."""
default_dtype, set_default_dtype = torch.get_default_dtype, torch.set_default_dtype
set_frame_hook = compat.set_frame_hook
tend_heap = heap.note
prepare_overwriting = overwriting.prepare
empty_bytes, copy_bytes = execution.empty_bytes, execution.copy_bytes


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


def as_recorded() -> ExitStack:
    """Until it is closed, what has had its say is off: autocast, `vmap` and function modes."""
    guards = ExitStack()
    guards.enter_context(compat.without_autocast())
    guards.enter_context(compat.without_torch_function())
    if compat.is_transformed():
        guards.enter_context(compat.without_transforms())
    return guards


def addresses(tensor: Tensor) -> list[int]:
    """Where the storages of a tensor of any kind begin."""
    if tensor.is_sparse:
        return [address for part in compat.sparse_parts(tensor) for address in addresses(part)]
    parts = (part for part in subclasses.unwrap(tensor) if part.layout == torch.strided)
    return [part.untyped_storage().data_ptr() for part in parts if not isinstance(part, FarTensor)]


def running_sequence_number() -> int | None:
    node: Any = compat.running_node()
    return None if node is None else compat.sequence_number(node)


def free_bytes() -> int:
    return devices.free_bytes(CPU)
