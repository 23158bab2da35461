"""Assigning to `data` is no operator, so our tensors that have no memory must be told of it."""

import weakref
from typing import Any

from torch import Tensor

from lowwater.torch.compat import patches


def _data_of_any_tensor(original: Any) -> property:
    def assign(tensor: Tensor, source: Tensor) -> None:
        kinds = (type(source), type(tensor))
        handlers = [kind.assign_data for kind in kinds if hasattr(kind, "assign_data")]
        (handlers[0] if handlers else original.__set__)(tensor, source)

    return property(original.__get__, assign)


_patch = patches.Patches((Tensor, "data", _data_of_any_tensor))


def watch_while_alive(owner: object) -> None:
    """A subclass's `assign_data` then takes each assignment to or from one of its instances."""
    token = object()
    _patch.enter(token)
    weakref.finalize(owner, _patch.leave, token)
