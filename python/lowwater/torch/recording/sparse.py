"""Records a product with a sparse matrix by its plain parts, so that it can be repeated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.recording.descriptions import Description


def multiply(
    recorder: _core.Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, at: int
) -> Any:
    """`args[at]` is the matrix."""
    if args[at].layout not in (torch.sparse_coo, torch.sparse_csr):
        return recorder.call(op, args, kwargs)
    parts, join = _taken_apart(args[at])

    def kernel(*given: Any, **named: Any) -> Any:
        return op(*given[:at], join(*given[at]), *given[at + 1 :], **named)

    plain = (*args[:at], parts, *args[at + 1 :])
    return recorder.call(kernel, plain, kwargs, Description(str(op), kernel))


def _taken_apart(matrix: Tensor) -> tuple[list[Tensor], Callable[..., Tensor]]:
    options: dict[str, Any] = {"size": matrix.shape, "check_invariants": False}
    if matrix.layout == torch.sparse_csr:
        parts = [matrix.crow_indices(), matrix.col_indices(), matrix.values()]
        return parts, partial(torch.sparse_csr_tensor, **options)
    options["is_coalesced"] = matrix.is_coalesced()
    return list(compat.sparse_parts(matrix)), partial(torch.sparse_coo_tensor, **options)
