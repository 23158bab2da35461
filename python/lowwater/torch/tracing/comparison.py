"""Foresees whether the default route might run a step in less memory than its trace needs.

On the same calls a trace has every freedom that the recorder has. But a library that sees tracing
may build a mask of tokens by tokens, which eager does without.
"""

from collections.abc import Callable
from dataclasses import replace

from lowwater.torch.planning.lowered import Lowered
from lowwater.torch.rewriting import convolutions
from lowwater.torch.trace import Ref, Trace, Value

# A smaller mask is not worth a call on the recorder.
_NEGLIGIBLE_BYTES = 64 << 10


class CostlierError(Exception):
    """The trace may need more than the default route would, or than it did."""


def is_in_doubt(unfused: Trace, ours: Lowered, need: Callable[[Lowered], int]) -> bool:
    """Whether `ours` needs more than eager's calls do, if their masks take no room."""
    if not (masks := _masks(unfused)):
        return False
    values = (
        Value(Ref(index, value.layout.dtype, (0,), (1,)), value.device) if index in masks else value
        for index, value in enumerate(unfused.values)
    )
    lean = replace(convolutions.parted(unfused), values=tuple(values))
    return need(ours) > need(Lowered(lean, ours.part, ours.around, None))


def _masks(trace: Trace) -> set[int]:
    """The large values that come from positions and ids alone, and from no weight or draw."""
    informed = {v for v in range(trace.inputs) if trace.values[v].layout.dtype.is_floating_point}
    for call in trace.forward:
        if call.is_seen or not informed.isdisjoint(call.reads):
            informed.update(call.writes, (old for old, _ in call.updates))
    made = {value for call in trace.forward for value in call.writes}
    return {value for value in made - informed if trace.values[value].bytes >= _NEGLIGIBLE_BYTES}
