"""A forward and backward as plain data: eager's own kernel calls, over versioned storages.

A *value* is one version of one storage. Views are not calls: each argument carries its own
window on a value. An in-place call turns one value into the next, so no value ever changes.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import torch

from lowwater.errors import CaptureError

CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class Ref:
    """A strided window on a value. Strides and the offset count elements of `dtype`."""

    value: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def extent(self) -> int:
        """Elements from the first that the window touches through the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum(
            (size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)
        )

    @property
    def is_dense(self) -> bool:
        """Whether it has each element from the start of its storage to its own end, once."""
        covered = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and step != covered:
                return False
            covered *= size
        return self.offset == 0 and covered > 0

    def on(self, value: int) -> "Ref":
        return Ref(value, self.dtype, self.shape, self.stride, self.offset)


@dataclass(frozen=True)
class Value:
    """One version of a storage. `layout` is the tensor that its maker returns."""

    layout: Ref
    device: torch.device

    @cached_property
    def bytes(self) -> int:
        return (self.layout.offset + self.layout.extent) * self.layout.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the user's model a call comes from."""

    module: str = ""
    line: str = ""


@dataclass(frozen=True)
class Call:
    """One kernel call."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int | None, ...]
    """The fresh value behind each thing returned, if there is one."""
    updates: tuple[tuple[int, int], ...] = ()
    """(old, new) for each value changed in place."""
    origin: Origin = Origin()
    draw: int | None = None
    """A random call's position among those of the step."""
    is_effect: bool = False
    """Seen from outside, as a collective is: runs exactly once, in traced order."""
    holds: tuple[int, ...] = ()
    """Values that must stay allocated until this call, though it is not given them."""

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(refs_in((self.args, tuple(self.kwargs.values()))))

    @cached_property
    def tensor_positions(self) -> tuple[int, ...]:
        """Which of `args` are windows, or lists that hold some."""
        return tuple(position for position, arg in enumerate(self.args) if any(refs_in(arg)))

    @cached_property
    def reads(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys([*(ref.value for ref in self.refs), *self.holds]))

    @cached_property
    def writes(self) -> tuple[int, ...]:
        return (*(v for v in self.results if v is not None), *(new for _, new in self.updates))

    @property
    def is_seen(self) -> bool:
        """Whether leaving it out or moving it would show, even if nothing reads its results."""
        return self.is_effect or self.draw is not None

    @property
    def kind(self) -> str:
        return getattr(self.target, "__qualname__", "").replace("::", ".") or str(self.target)

    def signature(self, values: Sequence[Value]) -> Hashable:
        """Equal for two calls that differ only in the tensors that they are given."""
        arguments = tuple(
            (arg.dtype, arg.shape, arg.stride, values[arg.value].device)
            if type(arg) is Ref
            else (type(arg), arg)
            for arg in leaves((self.args, tuple(self.kwargs.items())))
        )
        results = (values[value].layout for value in self.writes)
        return self.target, arguments, *((r.dtype, r.shape, r.stride, r.offset) for r in results)

    def map(self, change: Callable[[Any], Any]) -> "Call":
        """This call with `change` applied to every argument and list member, in `refs`' order."""
        args = map_leaves(self.args, change)
        kwargs = {name: map_leaves(arg, change) for name, arg in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)


@dataclass(frozen=True)
class Gradient:
    """What autograd gets for one input: a tensor, or the inner tensors of a subclass."""

    input: int
    """Position among the graph's arguments."""
    refs: tuple[Ref, ...]
    parameter: tuple[int, ...]
    """The input's values, which a hook may change as soon as it has the gradient."""


@dataclass(frozen=True)
class Trace:
    """One graph's forward, and its backward for one choice of outputs."""

    values: tuple[Value, ...]
    inputs: int
    """The first so many values are the inputs."""
    constants: dict[int, torch.Tensor]
    snapshots: frozenset[int]
    """Inputs that are copied on entry, and read from the copy."""
    forward: tuple[Call, ...]
    outputs: tuple[Ref, ...]
    write_backs: tuple[tuple[int, int], ...]
    """(input, its last version) for each input that the forward changes."""
    draws: int
    """How many random calls the forward makes."""
    tangents: tuple[int, ...] = ()
    backward: tuple[Call, ...] = ()
    gradients: tuple[Gradient, ...] = ()
    """In the order that they are handed to autograd."""
    is_split: bool = False

    def is_source(self, value: int) -> bool:
        """Whether the value exists before the forward."""
        return value < self.inputs or value in self.constants

    @cached_property
    def device(self) -> torch.device:
        """The device that the budget is about."""
        return main_device(value.device for value in self.values)

    @cached_property
    def models(self) -> dict[int, Call]:
        """For each call's `id`, the first call with its signature. Layers repeat, so few differ."""
        first: dict[Hashable, Call] = {}
        calls = (*self.forward, *self.backward)
        return {id(call): first.setdefault(call.signature(self.values), call) for call in calls}

    @cached_property
    def returned(self) -> tuple[int, ...]:
        """The values that the forward gives the caller, as outputs or by changing inputs."""
        return (*(ref.value for ref in self.outputs), *(last for _, last in self.write_backs))

    @cached_property
    def handed(self) -> frozenset[int]:
        """The values that the backward gives autograd."""
        return frozenset(ref.value for gradient in self.gradients for ref in gradient.refs)

    @cached_property
    def leaving(self) -> frozenset[int]:
        return self.handed.union(self.returned)

    @cached_property
    def saved(self) -> frozenset[int]:
        """Every value that the backward reads."""
        return frozenset(v for call in self.backward for v in call.reads)

    @cached_property
    def hand_overs(self) -> tuple[int, ...]:
        """How many of the backward's calls precede each gradient's hand-over."""
        weights = {value for gradient in self.gradients for value in gradient.parameter}
        done_after: dict[int, int] = {}
        for count, call in enumerate(self.backward, 1):
            done_after |= dict.fromkeys([*call.writes, *weights.intersection(call.reads)], count)
        touched = ((*g.parameter, *(ref.value for ref in g.refs)) for g in self.gradients)
        ready = (max(done_after.get(value, 0) for value in values) for values in touched)
        return tuple(accumulate(ready, max))

    @property
    def communication_order(self) -> list[int]:
        """How many effects precede each hand-over, which may itself launch a collective."""
        effects = list(accumulate((call.is_effect for call in self.backward), initial=0))
        return [effects[count] for count in self.hand_overs]

    @cached_property
    def saved_outputs(self) -> frozenset[int]:
        return self.saved & {ref.value for ref in self.outputs if not self.is_source(ref.value)}

    @cached_property
    def can_resume(self) -> bool:
        """Whether the backward can start with nothing saved, by running the forward again."""
        return not any(call.is_effect and call.writes for call in self.forward)


def main_device(devices: Iterable[torch.device]) -> torch.device:
    """The device that the budget is about: the accelerator, if the step uses one."""
    others = set(devices) - {CPU}
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        found = " and ".join(sorted(map(str, others)))
        raise CaptureError(f"a budget covers the CPU or one CUDA device, but the step uses {found}")
    return others.pop() if others else CPU


def map_leaves(arg: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(arg, list):
        return [map_leaves(member, change) for member in arg]
    if isinstance(arg, tuple):
        return tuple([map_leaves(member, change) for member in arg])
    return change(arg)


def leaves(arg: Any) -> Iterator[Any]:
    for member in arg if isinstance(arg, (list, tuple)) else (arg,):
        if isinstance(member, (list, tuple)):
            yield from leaves(member)
        else:
            yield member


def refs_in(arg: Any) -> Iterator[Ref]:
    return (leaf for leaf in leaves(arg) if isinstance(leaf, Ref))


def prune(calls: tuple[Call, ...], needed: set[int], *, keep_effects: bool) -> tuple[Call, ...]:
    """Drop the calls that `needed` does not depend on, and add what the rest read to `needed`."""
    kept = []
    for call in reversed(calls):
        if (keep_effects and call.is_seen) or not needed.isdisjoint(call.writes):
            needed.update(call.reads)
            kept.append(call)
    return tuple(reversed(kept))
