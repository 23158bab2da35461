"""One call of one graph: its shape, its run, and the program that its backward will follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lowwater.errors import CaptureError
from lowwater.torch import compat
from lowwater.torch.kernels import execution, subclasses
from lowwater.torch.planning.lowered import Buckets
from lowwater.torch.running.lines import running_line
from lowwater.torch.trace import Trace
from lowwater.torch.tracing.capture.recorder import UntraceableError
from lowwater.torch.tracing.capture.template import Template, Used, sizes_among
from lowwater.torch.tracing.program import Program
from lowwater.torch.tracing.run import Run


@dataclass(frozen=True)
class Shape:
    """A template at one size."""

    template: Template
    sizes: tuple[float, ...]

    def trace(self, used: Used) -> Trace:
        try:
            return self.template.trace(used, self.sizes)
        except UntraceableError as error:
            raise CaptureError(f"cannot trace the backward of {error}") from error

    @property
    def likely(self) -> Trace:
        return self.trace(self.template.likely_used)

    @property
    def held(self) -> frozenset[int]:
        return self.likely.saved_outputs


@dataclass(eq=False)
class Invocation:
    shape: Shape
    run: Run
    non_leaves: frozenset[int]
    """The arguments whose gradient goes on to another node, and not to a `.grad`."""
    used: Used = frozenset()
    program: Program | None = None
    """The program whose backward comes next. Without one, nothing is saved."""
    held: frozenset[int] = frozenset()
    buckets: Buckets = ()

    @classmethod
    def of(cls, template: Template, args: Sequence[Any]) -> "Invocation":
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        plain = [part for tensor in tensors for part in subclasses.unwrap(tensor)]
        _refuse_changed_aliases(template, plain)
        non_leaves = frozenset(p for p in template.receivers if not args[p].is_leaf)
        return cls(Shape(template, sizes_among(args)), Run(plain), non_leaves)

    def drop_saved(self) -> None:
        """Free what the forward saved, for a backward that will compute it again."""
        if not self.shape.likely.can_resume:
            raise CaptureError(
                f"{running_line()}: this backward is not the one that was planned, and"
                " the forward cannot run again because it communicates with other ranks"
            )
        self.program = None
        self.run.drop_saved()


def _refuse_changed_aliases(template: Template, inputs: Sequence[Tensor]) -> None:
    """A trace gives each input a storage of its own, so a change would not reach an alias."""
    if not template.changed_inputs:
        return
    sharing: dict[int, list[int]] = {}
    for value, tensor in enumerate(inputs):
        sharing.setdefault(compat.storage_id(tensor), []).append(value)
    for value in template.changed_inputs:
        for other in set(sharing[compat.storage_id(inputs[value])]) - {value}:
            ours, theirs = _span(inputs[value]), _span(inputs[other])
            if max(ours.start, theirs.start) < min(ours.stop, theirs.stop):
                raise UntraceableError("it changes an input that shares memory with another")


def _span(tensor: Tensor) -> range:
    start = tensor.storage_offset() * tensor.itemsize
    return range(start, start + execution.extent(tensor) * tensor.itemsize)
