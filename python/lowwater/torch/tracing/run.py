"""One forward and its backward, running a program's steps on real tensors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from lowwater.torch import compat
from lowwater.torch.kernels import execution
from lowwater.torch.planning.lowered import Mark
from lowwater.torch.running.draws import Draws
from lowwater.torch.running.heap import heap
from lowwater.torch.trace import CPU, Call, Gradient, Ref, Trace
from lowwater.torch.tracing.program import Program, Step


@contextmanager
def _as_traced() -> Iterator[None]:
    """Autocast and torch-function modes have had their say in the trace."""
    with compat.without_autocast(), compat.without_torch_function():
        yield


class Run:
    """Holds the live values. Inputs, snapshots and generator states stay until `release`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = [tensor.detach() for tensor in inputs]
        self._sources = dict(enumerate(self._inputs))
        self._held: dict[int, Tensor] = {}
        self._versions: dict[int, int] = {}
        self._live: dict[int, Tensor] = {}
        self._draws = Draws()
        self._trace: Trace
        self._most_bytes: float = 0
        self._pending: Iterator[Step] = iter(())
        self._waiting: frozenset[int] = frozenset()
        self._unstealable: list[Tensor] = []

    def forward(self, program: Program) -> list[Tensor]:
        """Run to the return, and give a tensor for each of the trace's outputs."""
        trace = self._follow(program)
        with _as_traced():
            self._sources |= {v: execution.copy_storage(self._inputs[v]) for v in trace.snapshots}
            for step in program.forward[:-1]:
                self._execute(step)
            return self._return(program.forward[-1], program.lowered.around.held)

    def note_versions(self) -> None:
        """From here on, a change to an input or a held output is the user's."""
        watched = self.inputs() | self._held
        self._versions = {value: compat.version(tensor) for value, tensor in watched.items()}

    def changed(self, program: Program) -> tuple[int, Tensor] | None:
        """A value that was changed in place since the forward, though the backward needs it."""
        needed = program.lowered.trace.saved | (program.late_reads - self._trace.snapshots)
        for value, tensor in (self.inputs() | self._held).items():
            if value in needed and compat.version(tensor) != self._versions[value]:
                return value, tensor
        return None

    def inputs(self) -> dict[int, Tensor]:
        return dict(enumerate(self._inputs))

    def start_backward(self, program: Program, tangents: Sequence[Tensor]) -> None:
        trace = self._follow(program)
        self._pending, self._waiting = iter(program.backward), program.lowered.around.waiting
        for value, tangent in zip(trace.tangents, tangents, strict=True):
            if value in program.tangents_read:
                self._live[value] = execution.as_traced(tangent, trace.values[value].layout)

    def advance(self) -> list[Tensor]:
        """Run to the next hand-over, and give its gradient."""
        self.let_go()
        with _as_traced():
            for step in self._pending:
                gradient = step.operator.action
                if isinstance(gradient, Gradient):
                    return self._hand_over(gradient, step)
                self._execute(step)
        raise AssertionError("the program has no hand-over left")

    def finish(self) -> None:
        """Run what follows the last hand-over, which can only be effects."""
        with _as_traced():
            for step in self._pending:
                self._execute(step)

    def let_go(self) -> None:
        """Autograd is done with the last gradient."""
        self._unstealable = []

    def drop_saved(self) -> None:
        self._live.clear()
        self._pending = iter(())

    def release(self) -> None:
        self.drop_saved()
        self._inputs, self._sources, self._held, self._draws = [], {}, {}, Draws()

    def _follow(self, program: Program) -> Trace:
        self._trace = program.lowered.trace
        self._sources |= self._trace.constants
        self._most_bytes = program.most_bytes if program.lowered.device == CPU else math.inf
        return self._trace

    def _find(self, value: int) -> Tensor:
        return self._live[value] if value in self._live else self._sources[value]

    def _find_late(self, value: int) -> Tensor:
        return self._held[value] if value in self._held else self._find(value)

    def _execute(self, step: Step) -> None:
        call = step.operator.action
        if call is not Mark.END:
            assert isinstance(call, Call)
            if call.draw is None or step.operator.is_backward:
                self._live |= self._call(call, step)
            else:
                device = self._trace.values[call.writes[0]].device
                self._live |= self._draws.run(call, device, partial(self._call, step=step))
        for value in step.frees:
            del self._live[value]
        heap.note(step.allocates, step.leaves, self._most_bytes)

    def _call(self, call: Call, step: Step) -> dict[int, Tensor]:
        lookup = self._find_late if step.operator.is_backward else self._find
        try:
            return execution.execute(call, self._trace.values, lookup, step.destroys)
        except Exception as error:
            error.add_note(f"while running {call.kind} for {call.origin.line}")
            raise

    def _window(self, base: Tensor, ref: Ref) -> Tensor:
        return execution.window(base, ref, self._trace.values)

    def _return(self, step: Step, held: frozenset[int]) -> list[Tensor]:
        trace = self._trace
        for value, last in trace.write_backs:
            # `data`, as batch norm's changes do not count as versions. The caller counts the rest.
            self._inputs[value].data.copy_(self._live[last])
        bases = self.inputs() | trace.constants
        for value in step.operator.destroys:
            base = self._live[value]
            bases[value] = base if value in step.destroys else execution.copy_storage(base)
        self._held = {value: bases[value].detach() for value in held}
        for value in step.frees:
            del self._live[value]

        # Autograd refuses to change a view from a custom function in place. That is right for an
        # output that shares its storage, whose twin's gradient would miss the change.
        values = [ref.value for ref in trace.outputs]
        outputs = []
        for ref in trace.outputs:
            output = self._window(bases[ref.value], ref).detach()
            is_shared = trace.is_source(ref.value) or values.count(ref.value) > 1
            outputs.append(output.view_as(output) if is_shared else output)
        return outputs

    def _hand_over(self, gradient: Gradient, step: Step) -> list[Tensor]:
        tensors = [self._window(self._find_late(ref.value), ref) for ref in gradient.refs]
        # Autograd takes a gradient as `.grad` itself unless someone else has a reference.
        is_shared = any(ref.value not in step.frees for ref in gradient.refs)
        if is_shared and gradient.input not in self._waiting:
            self._unstealable = tensors
        for value in step.frees:
            del self._live[value]
        return tensors
