"""Writes a checked schedule out as one Python generator.

It yields at the forward's return and at each hand-over. Tensors pass both ways through `run`, so
that no reference to one stays behind in its frame.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lowwater.torch.kernels import execution
from lowwater.torch.planning.lowered import HandOver, Lowered, Mark, Part
from lowwater.torch.running.places import Trip
from lowwater.torch.running.source import Source, local
from lowwater.torch.trace import Call, Origin
from lowwater.torch.tracing.steps import Stage, Step, Transfer, steps_of


class Program:
    """A checked schedule, ready to run.

    If it `is_recorded`, what its forward keeps is saved with the recorder, which may drop that.
    """

    def __init__(
        self,
        lowered: Lowered,
        schedule: Sequence[int],
        transfers: Sequence[Transfer] = (),
        is_recorded: bool = False,
    ) -> None:
        self.lowered, trace = lowered, lowered.trace
        steps = steps_of(lowered, schedule, transfers)
        cut = sum(i + 1 for i, step in enumerate(steps) if step.operator.action is Mark.RETURN)
        calls = (step.operator.action for step in steps[cut:])
        late_reads = {v for call in calls if isinstance(call, Call) for v in call.reads}
        self.watched = trace.saved | (late_reads - trace.snapshots)
        """The values that must not change between the forward and the backward."""
        writer = _Writer(lowered, is_recorded)
        if cut:
            writer.forward(steps[:cut])
        writer.backward(steps[cut:])
        self.source, self.start = writer.source.text, writer.source.compile()


class _Writer:
    def __init__(self, lowered: Lowered, is_recorded: bool) -> None:
        self._lowered, self._trace = lowered, lowered.trace
        self._is_recorded = is_recorded
        self.source = Source("step(run)", self._trace.values, is_plain=not is_recorded)
        self._live: set[int] = set()
        self._saved: set[int] = set()
        """Those of the live values that the recorder has."""
        self._drawn: set[int] = set()
        self._origin = Origin()

    def forward(self, steps: Sequence[Step]) -> None:
        self.source.line("given = run.sources")
        last_uses = {
            v: step for step in steps for v in (*step.operator.reads, *step.operator.writes)
        }
        for step in steps:
            action = step.operator.action
            self._move(step)
            if isinstance(action, Call) and self._is_recorded:
                # A repeat may still want what an operand holds.
                self._call(action, step if action.updates else replace(step, destroys=()), True)
            elif isinstance(action, Call):
                self._call(action, step)
            else:
                self._return(step)
            for value in (*step.operator.reads, *step.operator.writes) * self._is_recorded:
                if last_uses[value] is step and value in self._live:
                    self.source.line(f"{local(value)} = run.save({local(value)})")
                    self._saved.add(value)
        self.source.line("del given")
        self.source.line("yield")

    def backward(self, steps: Sequence[Step]) -> None:
        source = self.source
        source.comment("The backward")
        source.line("given, held = run.sources, run.held")
        read = {value for step in steps for value in step.operator.reads}
        for at, value in enumerate(self._trace.tangents):
            if value in read:
                tangent = source.laid_out(f"run.tensors[{at}]", value)
                source.line(f"{local(value)} = {tangent}")
                self._live.add(value)
        source.line("run.tensors = []")
        for step in steps:
            action = step.operator.action
            self._move(step)
            if isinstance(action, Call):
                destroys = tuple(value for value in step.destroys if value not in self._saved)
                self._call(action, replace(step, destroys=destroys))
            elif isinstance(action, HandOver) and action.gradients:
                self._hand_over(action, step)
            else:
                self._free(step)
        source.line("yield")

    def _name(self, value: int, is_backward: bool = False) -> str:
        if is_backward and value in self._lowered.around.held:
            return f"held[{value}]"
        if value not in self._live:
            return f"given[{value}]"
        return local(value) + ".fetch()" * (value in self._saved)

    def _call(self, call: Call, step: Step, is_recorded: bool = False) -> None:
        source, is_backward = self.source, step.operator.is_backward
        if call.origin != self._origin:
            self._origin = call.origin
            source.comment(f"{call.origin.module} {call.origin.line}".strip())
        kernel = None
        first: tuple[Any, ...] = ()
        if is_recorded and call.kind.startswith(("fused.", "triton.")) and call.writes:
            kernel, first = "run.record", (call.kind, call.target)
        elif call.draw is not None and not is_backward:
            if call.draw in self._drawn or self._lowered.part is Part.RESUMED:
                kernel = f"run.draws[{call.draw}]"
            else:
                device = self._trace.values[call.writes[0]].device
                kernel, first = "run.draws.first", (call.draw, call.target, device)
                self._drawn.add(call.draw)
        name = partial(self._name, is_backward=is_backward)
        source.call(replace(call, args=(*first, *call.args)), name, step.destroys, kernel)
        self._live.update(call.writes)
        self._saved.difference_update(call.writes)
        self._free(step)

    def _move(self, step: Step) -> None:
        source, offload = self.source, self._lowered.around.offload
        for move in step.moves:
            near, far = local(move.value), f"far{move.value}"
            if move.stage is Stage.OFFLOAD:
                assert offload is not None
                place = source.use(offload.place(self._lowered.device), "the place")
                source.line(f"{far} = {source.use(Trip, 'start offload')}({place}, {near})")
            elif move.stage is Stage.RELOAD:
                source.line(f"{near} = {far}.reload()")
                self._live.add(move.value)
            else:
                source.line(f"{far}.wait()")
            if move.frees_far:
                source.line(f"del {far}")
            if move.frees_near:
                source.free([move.value])
                self._live.discard(move.value)

    def _free(self, step: Step) -> None:
        self.source.free(step.frees)
        self._live.difference_update(step.frees)
        self._saved.difference_update(step.frees)

    def _return(self, step: Step) -> None:
        source, trace = self.source, self._trace
        source.comment("The return")
        for value, last in trace.write_backs:
            # `data`, as batch norm's changes do not count as versions. The caller counts the rest.
            source.line(f"run.inputs[{value}].data.copy_({self._name(last)})")
        bases = {}
        for value in dict.fromkeys(ref.value for ref in trace.outputs):
            base = f"run.inputs[{value}]" if value < trace.inputs else self._name(value)
            # The caller may change an output, so one that a repeat still reads is a copy.
            is_copied = value in step.operator.destroys and value not in step.destroys
            bases[value] = f"{source.use(execution.copy_storage)}({base})" if is_copied else base
        source.line(f"run.returned = {{{', '.join(f'{v}: {b}' for v, b in bases.items())}}}")
        self._free(step)

    def _hand_over(self, action: HandOver, step: Step) -> None:
        source, refs = self.source, [ref for g in action.gradients for ref in g.refs]
        windows = (source.window(self._name(ref.value, is_backward=True), ref) for ref in refs)
        source.line(f"run.tensors = [{', '.join(windows)}]")
        # Autograd takes a gradient as `.grad` itself unless someone else has a reference.
        takers = Counter(v for g in action.gradients for v in {ref.value for ref in g.refs})
        owners = (gradient.input for gradient in action.gradients for _ in gradient.refs)
        shared = [
            f"run.tensors[{at}]"
            for at, (ref, owner) in enumerate(zip(refs, owners, strict=True))
            if (ref.value not in step.frees or takers[ref.value] > 1)
            and owner not in self._lowered.around.waiting
        ]
        if shared:
            source.line(f"run.unstealable = [{', '.join(shared)}]")
        self._free(step)
        source.line("yield")
