"""The deferred calls behind a stand-in, and the real tensors that they start from."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from torch import Tensor

from lowwater import _core
from lowwater.torch.kernels import execution
from lowwater.torch.trace import Call, Ref, Value

numbers = count()
"""Ids for parts, which are the values of deferred calls."""


@dataclass(eq=False)
class Part:
    """One version of a storage. Either a deferred call makes it, or it is real."""

    value: Value
    maker: "Deferred | None" = None
    saved: _core.Saved | None = None
    copy: Tensor | None = None
    is_end: bool = False
    """It comes of a product or a sum over a wide result, and is no use in pieces."""
    was_deferred: bool = False
    is_saved: bool = False
    """Autograd saved it for the backward."""
    assembled: _core.Saved | None = None
    """A pass in slices put it together too, and a backward with the room may read that."""
    wants_gradient: bool = False

    @property
    def id(self) -> int:
        return self.value.layout.value

    @property
    def depth(self) -> int:
        return 0 if self.maker is None else self.maker.depth

    def fetch(self) -> Tensor:
        """The tensor of a part that is real."""
        if self.copy is not None:
            return self.copy
        assert self.saved is not None
        return self.saved.fetch()

    def keep_privately(self, is_shared: bool) -> None:
        """From now on it depends on nothing that the user can change."""
        tensor = self.fetch()
        self.copy, self.saved = execution.copy_storage(tensor) if is_shared else tensor, None


@dataclass(eq=False)
class Deferred:
    """A call that has not run whole."""

    call: Call
    operands: dict[int, Part]
    results: dict[int, Value]
    flops: int
    runs: int = 0
    parts: "weakref.WeakValueDictionary[int, Part]" = field(
        default_factory=weakref.WeakValueDictionary
    )
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((part.depth for part in self.operands.values()), default=0)


def layout_of(tensor: Tensor, number: int, offset: int = 0) -> Ref:
    return Ref(number, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)


def chain_of(targets: Iterable[Part]) -> tuple[list[Deferred], list[Part]]:
    """The calls that make `targets`, in their order, and the real parts that those read."""
    calls: dict[Deferred, None] = {}
    leaves: dict[Part, None] = {}
    pending = list(targets)
    while pending:
        part = pending.pop()
        if part.maker is None:
            leaves[part] = None
        elif part.maker not in calls:
            calls[part.maker] = None
            pending += part.maker.operands.values()
    return sorted(calls, key=lambda c: c.call.writes[0]), sorted(leaves, key=lambda p: p.id)
