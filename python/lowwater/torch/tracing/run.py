"""One forward and its backward, which drive a program's generated code."""

import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.kernels import execution
from lowwater.torch.planning.lowered import Part
from lowwater.torch.running import source
from lowwater.torch.running.draws import Draws
from lowwater.torch.tracing.program import Program


class Run:
    """Inputs, snapshots and generator states stay until `release`. The code reads its fields."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = {value: tensor.detach() for value, tensor in enumerate(inputs)}
        self.sources = dict(self.inputs)
        """What the calls read of the inputs and constants."""
        self.held: dict[int, Tensor] = {}
        self.draws = Draws()
        self.returned: dict[int, Tensor] = {}
        self.tensors: list[Tensor] = []
        """Tangents on their way in, or gradients on their way out."""
        self.unstealable: list[Tensor] = []
        self._versions: dict[int, int] = {}
        self._code: Iterator[None] = iter(())

    def forward(self, program: Program) -> list[Tensor]:
        """Run to the return, and give a tensor for each of the trace's outputs."""
        trace = program.lowered.trace
        self._start(program)
        with compat.without_torch_function():
            self.sources |= {v: execution.copy_storage(self.inputs[v]) for v in trace.snapshots}
        self._resume()
        bases, self.returned = self.returned, {}
        self.held = {value: bases[value].detach() for value in program.lowered.around.held}

        # Autograd refuses to change a view from a custom function in place. That is right for an
        # output that shares its storage, whose twin's gradient would miss the change.
        values = [ref.value for ref in trace.outputs]
        outputs = []
        with compat.without_torch_function():
            for ref in trace.outputs:
                output = execution.window(bases[ref.value], ref, trace.values[ref.value].layout)
                is_shared = trace.is_source(ref.value) or values.count(ref.value) > 1
                outputs.append(output.detach().view_as(output) if is_shared else output.detach())
        return outputs

    def note_versions(self) -> None:
        """From here on, a change to an input or a held output is the user's."""
        self._versions = compat.versions(self.inputs | self.held)

    def changed(self, program: Program) -> tuple[int, Tensor] | None:
        """A value that was changed in place since the forward, though the backward needs it."""
        watched = self.inputs | self.held
        changes = compat.versions(watched).items() - self._versions.items()
        value = min((value for value, _ in changes if value in program.watched), default=None)
        return None if value is None else (value, watched[value])

    def start_backward(self, program: Program, tangents: Sequence[Tensor]) -> None:
        if program.lowered.part is Part.RESUMED:
            self._start(program)
        self.tensors = list(tangents)

    def advance(self) -> list[Tensor]:
        """Run to the next hand-over, and give its gradients."""
        self.let_go()
        self._resume()
        gradients, self.tensors = self.tensors, []
        return gradients

    def finish(self) -> None:
        """Run what follows the last hand-over, which can only be effects."""
        self._resume()

    def let_go(self) -> None:
        """Autograd is done with the last gradients."""
        self.unstealable = []

    def drop_saved(self) -> None:
        self._code, self.tensors = iter(()), []

    def release(self) -> None:
        self.drop_saved()
        self.inputs, self.sources, self.held, self.draws = {}, {}, {}, Draws()

    def _start(self, program: Program) -> None:
        self.sources |= program.lowered.trace.constants
        self._code = program.start(weakref.proxy(self))

    def _resume(self) -> None:
        # Autocast and torch-function modes have had their say in the trace.
        with compat.without_autocast(), compat.without_torch_function():
            try:
                _core.pooled(next, self._code)
            except Exception as error:
                source.explain(error)
                raise
