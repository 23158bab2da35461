"""Tensors whose fields are known, in which the recorder finds where torch keeps each field."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lowwater.torch import compat

# torch promises to keep the numbers of its types.
_TYPES = {torch.float32: 6, torch.int64: 4, torch.complex64: 9}


@dataclass(frozen=True)
class Sample:
    tensor: Tensor
    storage: UntypedStorage
    tensor_body: int
    """The address of its `TensorImpl`."""
    storage_body: int
    keys: int
    """Its dispatch keys, as bits."""
    dtype: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    address: int
    length: int
    users: int
    version: int
    sharing_body: int
    """Of a tensor that shares its version counter."""
    others: list[Tensor]
    """They make the count of users differ between samples."""


def samples() -> list[Sample]:
    """No two fields are equal in all of them."""
    with (
        compat.without_dispatch_modes(),
        compat.without_torch_function(),
        compat.without_transforms(),
        torch.inference_mode(False),
    ):
        return [_sample(number, dtype) for number, dtype in enumerate(_TYPES, start=1)]


def _sample(number: int, dtype: torch.dtype) -> Sample:
    base = torch.empty(80 * number, dtype=dtype, device="cpu")
    shape, stride = (3 * number, *[2] * number), (5 + number, *[1] * number)
    tensor: Any = base.as_strided(shape, stride, 7 * number)
    others = [base, *(base.detach() for _ in range(10 * number))]
    storage = tensor.untyped_storage()
    compat.increment_version([tensor] * (40 + number))
    return Sample(
        tensor,
        storage,
        tensor._cdata,
        storage._cdata,
        torch._C._dispatch_keys(tensor).raw_repr(),
        _TYPES[dtype],
        shape,
        stride,
        tensor.storage_offset(),
        storage.data_ptr(),
        storage.nbytes(),
        compat.tensors_on(storage) + 1,
        tensor._version,
        others[-1]._cdata,
        others,
    )
