"""Takes tensor subclasses such as DTensor apart into plain tensors, and puts them together."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lowwater.torch import compat


@dataclass(frozen=True)
class Wrapping:
    """How plain tensors make up one subclass instance."""

    kind: Any
    parts: dict[str, "Wrapping | None"]
    others: dict[str, Any]
    context: Any
    shape: Any
    stride: Any


def _arrived(tensor: Any) -> Any:
    """A collective's pending result looks like any subclass, but must be waited for."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def wrapping_of(tensor: Any) -> Wrapping | None:
    tensor = _arrived(tensor)
    if not compat.is_traceable_wrapper_subclass(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    members = {name: getattr(tensor, name) for name in names}
    parts = {name: wrapping_of(m) for name, m in members.items() if isinstance(m, Tensor)}
    others = {name: m for name, m in members.items() if name not in parts}
    return Wrapping(type(tensor), parts, others, context, tensor.shape, tensor.stride())


def unwrap(tensor: Any) -> list[Tensor]:
    tensor = _arrived(tensor)
    if not compat.is_traceable_wrapper_subclass(tensor):
        return [tensor]
    members = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [plain for m in members if isinstance(m, Tensor) for plain in unwrap(m)]


def wrap(wrapping: Wrapping | None, plain: Iterator[Tensor]) -> Tensor:
    """Take as many tensors from `plain` as `wrapping` needs."""
    if wrapping is None:
        return next(plain)
    members = {name: wrap(part, plain) for name, part in wrapping.parts.items()} | wrapping.others
    whole: Tensor = wrapping.kind.__tensor_unflatten__(
        members, wrapping.context, wrapping.shape, wrapping.stride
    )
    return whole


def as_gradient(output: Any) -> Tensor:
    """A tensor laid out as `output`'s gradient will be: that of a partial sum is replicated."""
    coerce = getattr(output, "__coerce_tangent_metadata__", None)
    tangent: Tensor = coerce() if coerce else output
    return tangent


def conform(gradient: Any, wrapping: Wrapping | None) -> Tensor:
    """`gradient`, distributed as the traced backward expects it."""
    found = wrapping_of(gradient)
    if wrapping is not None and found is not None and found.context != wrapping.context:
        gradient = gradient.__coerce_same_metadata_as_tangent__(wrapping.context)
    conformed: Tensor = gradient
    return conformed
