"""Launches of a user's Triton kernels, as Dynamo's graphs have them."""

from collections.abc import Sequence
from typing import Any

from torch._higher_order_ops import triton_kernel_wrap

_wrap: Any = triton_kernel_wrap
OPERATOR = _wrap.triton_kernel_wrapper_mutation
"""It takes only keywords: `grid`, the kernel's arguments as `kwargs`, and what `Launch` keeps."""


class Launch:
    """One launch in a graph. It is called with its grids and the arguments that are not fixed."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._fixed = {
            name: arg for name, arg in keywords.items() if name not in ("grid", "kwargs")
        }
        self._names = tuple(keywords["kwargs"])
        stored = _wrap.get_mutated_tensors(
            keywords["kernel_idx"], keywords["constant_args_idx"], keywords["kwargs"], {}
        )
        self.written = tuple((at, name) for at, name in enumerate(self._names, 1) if name in stored)
        """The position and name of each tensor that it stores to: all, if torch cannot tell."""
        kernel = _wrap.get_kernel(keywords["kernel_idx"])
        self.__qualname__ = f"triton.{getattr(kernel, 'base_fn', kernel).__name__}"

    def __call__(self, grids: Sequence[Sequence[int]], *args: Any) -> None:
        # The operator's own dispatch would take longer than most kernels.
        named = dict(zip(self._names, args, strict=True))
        _wrap.triton_kernel_wrapper_mutation_dense(
            **self._fixed, grid=[*map(tuple, grids)], kwargs=named
        )


def is_plain(keywords: dict[str, Any]) -> bool:
    """Whether it has no tensor descriptor, and no tuple that could hide a written tensor."""
    is_nested = any(isinstance(arg, list | tuple) for arg in keywords["kwargs"].values())
    return not (is_nested or keywords["tma_descriptor_metadata"])
