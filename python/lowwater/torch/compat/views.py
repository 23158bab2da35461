"""What it takes to send a view from torch's dispatcher straight to its kernel."""

from dataclasses import dataclass
from functools import reduce
from operator import attrgetter, or_
from typing import Any

import torch

from lowwater.torch import compat

_C: Any = torch._C
# Of these we know the C++ class through which torch calls a mode.
_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
# Each takes one tensor, as its first argument.
_VIEWS = """
    _reshape_alias.default _unsafe_view.default alias.default as_strided.default detach.default
    expand.default permute.default select.int slice.Tensor split.Tensor split_with_sizes.default
    squeeze.default squeeze.dim t.default transpose.int unbind.int unsqueeze.default view.default
"""


@dataclass(frozen=True)
class Views:
    operators: list[tuple[object, int]]
    """The dispatcher's handle of each, and how many arguments it has."""
    redispatch: object
    """A kernel that only calls the operator again, with the keys that it is given."""
    python_key: int
    plain_keys: int
    """The dispatch keys that an ordinary tensor may have, as bits."""
    kernel_keys: int
    """Those of them that choose its kernel."""


def views() -> Views | None:
    if ".".join(torch.__version__.split(".")[:2]) not in _VERSIONS:
        return None
    operators = [attrgetter(name)(compat.aten) for name in _VIEWS.split()]
    kernel_keys = _bits("CPU", "CUDA")
    return Views(
        [(op._handle, len(compat.schema(op).arguments)) for op in operators],
        torch.library.get_kernel(operators[0], "PreDispatch"),
        int(_C.DispatchKey.Python),
        kernel_keys | _bits("ADInplaceOrView", "AutogradCPU", "AutocastCPU", "AutocastCUDA"),
        kernel_keys,
    )


def _bits(*names: str) -> int:
    keys = [_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names]
    return int(reduce(or_, keys).raw_repr())
