"""What a call would return, worked out with no data."""

from typing import Any

import torch
from torch import Tensor

from lowwater.torch import compat
from lowwater.torch.trace import Ref, leaves, map_leaves


def results_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result on the meta device. Each tensor among the arguments is given as a `Ref`."""

    def without_data(arg: Any) -> Any:
        if type(arg) is Ref:
            storage = torch.empty(arg.offset + arg.extent, dtype=arg.dtype, device="meta")
            return storage.as_strided(arg.shape, arg.stride, arg.offset)
        return torch.device("meta") if isinstance(arg, torch.device) else arg

    with compat.without_dispatch_modes(), compat.without_autocast():
        named = {name: map_leaves(arg, without_data) for name, arg in kwargs.items()}
        return op(*map_leaves(args, without_data), **named)


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [arg for arg in leaves((args, tuple(kwargs.values()))) if isinstance(arg, Tensor)]
