"""Runs an invocation's forward, and answers what autograd then asks of it."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lowwater.errors import CaptureError
from lowwater.torch import compat
from lowwater.torch.kernels import subclasses
from lowwater.torch.running import heap
from lowwater.torch.running.lines import running_line
from lowwater.torch.trace import map_leaves
from lowwater.torch.tracing import staged
from lowwater.torch.tracing.capture.template import Returned, Used
from lowwater.torch.tracing.invocation import Invocation
from lowwater.torch.tracing.program import Program


class Owner(Protocol):
    """Decides how the backward runs, which may not be as planned."""

    is_whole_step: bool

    def before_backward(self, invocation: Invocation, used: Used) -> None:
        """Leave `invocation` with a program for the results in `used`, or raise."""


def call(invocation: Invocation, args: Sequence[Any], owner: Owner) -> list[Any]:
    """Run the forward of the invocation's program, and return what the graph returns."""
    assert invocation.program is not None
    template, lowered = invocation.shape.template, invocation.program.lowered
    invocation.held = lowered.around.held
    invocation.buckets = lowered.around.buckets
    buckets = invocation.buckets or tuple((position,) for position in reversed(template.receivers))
    results = staged.apply(Bridge(invocation, owner), args, buckets, lowered.device)

    for position in template.bumped:
        torch.autograd.graph.increment_version(args[position])
    for position, result in template.updated.items():
        args[position].copy_(results[result])
    invocation.run.note_versions()
    torch.set_grad_enabled(template.leaves_grad_enabled)

    def output(returned: Returned) -> Any:
        if returned.result is not None and returned.window is not None:
            window = map_leaves(
                returned.window, template.symbols.substitute(invocation.shape.sizes)
            )
            return results[returned.result].as_strided(*window)
        if returned.result is not None:
            return results[returned.result]
        if returned.argument is not None:
            return args[returned.argument]
        return template.symbols.substitute(invocation.shape.sizes)(returned.number)

    return [output(returned) for returned in template.returned]


class Bridge:
    """Only autograd's nodes hold it, so a run is freed with its outputs, as in eager."""

    def __init__(self, invocation: Invocation, owner: Owner) -> None:
        self.invocation = invocation
        self._template, self._run, self._owner = invocation.shape.template, invocation.run, owner
        self._spent: set[int] = set()
        """The results whose backward has run without retaining the graph."""
        self._is_released = False
        self._awaited: set[int] = set()

    def forward(self) -> tuple[list[Tensor], list[Tensor]]:
        assert self.invocation.program is not None
        plain = iter(self._run.forward(self.invocation.program))
        results = self._template.results
        outputs = [subclasses.wrap(result.wrapping, plain) for result in results]
        return outputs, [t for t, r in zip(outputs, results, strict=True) if not r.requires_grad]

    def start_backward(self, tangents: Sequence[Tensor | None]) -> None:
        used = frozenset(index for index, tangent in enumerate(tangents) if tangent is not None)
        self._awaited = set()
        if not used:
            self._finish(may_run_again=compat.is_graph_retained())
            return
        self._refuse_unplannable(used)
        with compat.without_dispatch_modes():
            self._owner.before_backward(self.invocation, used)
        program, self.invocation.program = self.invocation.program, None
        assert program is not None
        self._refuse_changed(program)

        wrappings = self._template.backward(used).tangent_wrappings
        conformed = (subclasses.conform(tangents[i], wrapping) for i, wrapping in wrappings.items())
        self._run.start_backward(program, [p for t in conformed for p in subclasses.unwrap(t)])
        self._awaited = {gradient.input for gradient in program.lowered.trace.gradients}
        if not compat.is_graph_retained():
            self._spent |= used
        # `autograd.grad` skips the stages after the last input that it was asked about.
        compat.after_backward(self._finish_pass)
        compat.after_backward(self._run.let_go)

    def gradients(self, bucket: tuple[int, ...]) -> list[Tensor | None]:
        if self._awaited.isdisjoint(bucket):
            return [None] * len(bucket)
        self._awaited.difference_update(bucket)
        plain = iter(self._run.advance())
        if not self._awaited:
            self._run.finish()
            self._finish_pass()
        wrappings = self._template.backward(self.invocation.used).gradient_wrappings
        return [subclasses.wrap(wrappings[p], plain) if p in wrappings else None for p in bucket]

    def _finish_pass(self) -> None:
        # A step may return two losses that share nothing, and each has a backward of its own.
        others = self._template.likely_used - self._spent if self._owner.is_whole_step else ()
        has_more = any(self._template.reach.are_independent(self._spent, [i]) for i in others)
        self._finish(may_run_again=not self._spent or has_more)

    def _finish(self, may_run_again: bool) -> None:
        self.invocation.program = None
        self._run.drop_saved()
        heap.rest()
        if not may_run_again:
            self._is_released = True
            self._run.release()

    def _refuse_unplannable(self, used: Used) -> None:
        if torch.is_grad_enabled():
            raise CaptureError(
                f"{running_line()}: a fitted step has no second derivative, so its"
                " backward cannot run with create_graph=True"
            )
        if self._is_released or self._spent & used:
            raise RuntimeError(
                f"{running_line()}: Trying to backward through the graph a second time."
                " Give the first backward retain_graph=True."
            )

    def _refuse_changed(self, program: Program) -> None:
        if changed := self._run.changed(program):
            value, tensor = changed
            trace = program.lowered.trace
            reader = next(c for c in (*trace.backward, *trace.forward) if value in c.reads)
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an"
                f" inplace operation: the {tensor.dtype} tensor of shape {list(tensor.shape)} that"
                f" {reader.origin.line} reads was changed between the forward and the backward"
            )
