"""Runs a chain of deferred calls slice by slice, as one kernel."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from cachetools import LRUCache, cached

from lowwater.torch.compat import aten
from lowwater.torch.kernels import costs, execution
from lowwater.torch.recording.deferring.parts import Deferred, Part
from lowwater.torch.recording.descriptions import Description
from lowwater.torch.rewriting import splitting
from lowwater.torch.running.source import Source, local
from lowwater.torch.trace import Call, Ref, Trace, Value, prune

_PROGRAMS_KEPT = 128


class Program:
    """Its description's kernel takes a chain's real operands, and returns its results."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.is_split = trace.is_split
        self._steps: list[tuple[Call, list[int], list[int]]] = []
        self.peak_bytes = live = sum(trace.values[value].bytes for value in set(trace.returned))
        read_later = {*trace.returned, *range(trace.inputs)}
        for call in reversed(trace.forward):
            frees = [value for value in (*call.reads, *call.writes) if value not in read_later]
            offered = [old for old, _ in call.updates] or execution.reusable(call, trace.values)
            self._steps.insert(0, (call, frees, [value for value in offered if value in frees]))
            read_later.update(call.reads)
            live += sum(trace.values[value].bytes for value in frees)
            self.peak_bytes = max(self.peak_bytes, live)
            live -= sum(trace.values[value].bytes for value in call.writes)

    @cached_property
    def description(self) -> Description:
        trace = self._trace
        source = Source(f"chain({', '.join(map(local, range(trace.inputs)))})", trace.values)
        for call, frees, dying in self._steps:
            source.call(call, local, dying)
            source.free(frees)
        source.line(f"return [{', '.join(map(local, trace.returned))}]")
        flops = sum(costs.flops(call, trace.values) for call in trace.forward)
        kinds = dict.fromkeys(c.kind.split(".")[1] for c in trace.forward if "aten." in c.kind)
        name = f"{'slices' if self.is_split else 'a chain'} of {', '.join(kinds)}"
        has_gradients = any(call.target is aten.nll_loss_backward.default for call in trace.forward)
        both_ways = flops, 0 if has_gradients else 2 * flops
        return Description(name, source.compile(), flops=lambda *_: both_ways)


def trace_of(chain: Sequence[Deferred], leaves: Sequence[Part], targets: Sequence[Part]) -> Trace:
    values = {part.id: part.value for part in leaves}
    renamed: dict[int, int] = {}
    for deferred in chain:
        for number, value in deferred.results.items():
            # A result that has become real is read as a leaf, and what the call writes is another.
            renamed[number] = -number - 1 if number in values else number
            values[renamed[number]] = value
    numbers = {number: position for position, number in enumerate(values)}

    def renumbered(call: Call) -> Call:
        def written(number: int) -> int:
            return numbers[renamed[number]]

        reading = call.map(lambda arg: arg.on(numbers[arg.value]) if type(arg) is Ref else arg)
        return replace(
            reading,
            results=tuple(None if v is None else written(v) for v in call.results),
            updates=tuple((numbers[old], written(new)) for old, new in call.updates),
        )

    listed = tuple(Value(v.layout.on(i), v.device) for i, v in enumerate(values.values()))
    outputs = tuple(listed[numbers[part.id]].layout for part in targets)
    calls = tuple(renumbered(deferred.call) for deferred in chain)
    forward = prune(calls, {ref.value for ref in outputs}, keep_effects=False)
    return Trace(listed, len(leaves), {}, frozenset(), forward, outputs, (), 0)


def _key(trace: Trace, slices: int) -> Hashable:
    calls = ((call.signature(trace.values), call.refs, call.writes) for call in trace.forward)
    return slices, trace.values, trace.outputs, *calls


@cached(LRUCache(_PROGRAMS_KEPT), key=_key, lock=threading.Lock())
def program_for(trace: Trace, slices: int) -> Program:
    """Layers and steps repeat, so each is worked out once."""
    return Program(splitting.sliced(trace, slices) if slices > 1 else trace)
