"""Lowers a trace to the planner's graph: operators, tensors in bytes, and constraints."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import groupby
from typing import Any

import torch

from lowwater import _core
from lowwater.torch.kernels import costs, devices, execution
from lowwater.torch.planning.budget import CALLERS_SCALARS
from lowwater.torch.running import probe
from lowwater.torch.running.places import Offload
from lowwater.torch.trace import Call, Gradient, Origin, Trace, prune

Record = dict[str, Any]
"""An operator or a tensor, as a graph file has it."""


_SCALARS_AT_ONCE = 8


class Part(Enum):
    """How much of a trace is planned."""

    WHOLE = auto()
    RESUMED = auto()
    """The backward with nothing saved, and as much of the forward as it needs."""


class Mark(Enum):
    RETURN = "the forward's return"
    END = "the backward's end"


Buckets = tuple[tuple[int, ...], ...]
"""Runs of arguments whose gradients leave together, in the order that they do."""


@dataclass(frozen=True)
class HandOver:
    gradients: tuple[Gradient, ...]
    """There are none if this gradient waits for the last of its bucket."""


@dataclass(frozen=True)
class Operator:
    """What the planner schedules. `reads` and `writes` list only values that it counts."""

    action: Call | HandOver | Mark
    is_backward: bool
    reads: tuple[int, ...]
    writes: tuple[int, ...] = ()
    destroys: tuple[int, ...] = ()
    """The inputs that it may write over, if nothing reads them later."""

    @property
    def origin(self) -> Origin:
        return self.action.origin if isinstance(self.action, Call) else Origin()


@dataclass(frozen=True)
class Surroundings:
    """What the caller and autograd do with a graph's tensors."""

    is_whole_step: bool
    held: frozenset[int] = frozenset()
    """Outputs that the backward reads from the caller's copy."""
    waiting: frozenset[int] = frozenset()
    """Arguments whose gradient waits in autograd until this backward is over."""
    buckets: Buckets = ()
    """With none, each gradient leaves by itself."""
    offload: Offload | None = None


def carried_bytes(trace: Trace, device: torch.device) -> int:
    """What a run keeps from its start to its end: snapshots, and room to set a generator."""
    snapshots = (trace.values[value] for value in trace.snapshots)
    copies = sum(devices.allocated_bytes(v.bytes, device) for v in snapshots if v.device == device)
    return copies + devices.generator_state_bytes(device) * bool(trace.draws)


def largest_call(trace: Trace) -> int:
    """No less than the floor without workspaces, and much quicker to find."""
    sizes = [0 if trace.is_source(i) else value.bytes for i, value in enumerate(trace.values)]
    calls = (*trace.forward, *trace.backward)
    return max((sum(sizes[v] for v in (*c.reads, *c.writes)) for c in calls), default=0)


class Lowered:
    """A graph whose operators line up with `operators`.

    Workspaces are measured only if `inputs` gives the real tensors.
    """

    def __init__(
        self,
        trace: Trace,
        part: Part,
        around: Surroundings,
        inputs: Mapping[int, torch.Tensor] | None,
    ) -> None:
        self.trace, self.part, self.around = trace, part, around
        self.device = trace.device
        self._is_measured = inputs is not None
        self.operators: list[Operator] = []
        self.ops: list[Record] = []
        self.tensors: dict[str, Record] = {}
        self.bytes: dict[int, int] = {}
        self.returned: list[str] = []

        forward, backward = self._calls()
        gradients = trace.gradients
        self._weights = {value for gradient in gradients for value in gradient.parameter}
        self._handed = trace.handed
        self._last_in_order: str | None = None
        self._last_draw: str | None = None
        self._estimates = self._estimate(forward + backward, inputs)

        for value in sorted(self._weights):
            self.tensors[f"v{value}"] = {"name": f"v{value}", "bytes": 0, "resident": True}
        self.tangents = [self._declare(v) for v in trace.tangents]
        for call in forward:
            self._add_call(call, is_backward=False)
        if part is not Part.RESUMED:
            self._add_return()
        self._add_backward(backward)

    def measured(self, inputs: Mapping[int, torch.Tensor]) -> "Lowered":
        return self if self._is_measured else Lowered(self.trace, self.part, self.around, inputs)

    @cached_property
    def graph(self) -> _core.Graph:
        """The graph, to be planned by itself."""
        offload = self.around.offload
        return self.graph_with(
            offload.far(self.device, sum(self.bytes.values())) if offload else None
        )

    def graph_with(self, far: Record | None) -> _core.Graph:
        tensors, ops, outputs = [*self.tensors.values()], self.ops, []
        if self.part is Part.WHOLE:
            ops = [
                op | {"writes": op["writes"] + self.tangents} if op["name"] == "return" else op
                for op in ops
            ]
        if self.around.is_whole_step:
            outside = carried_bytes(self.trace, self.device) + self._returned_before()
            scalars = max(
                CALLERS_SCALARS, _SCALARS_AT_ONCE * devices.allocated_bytes(4, self.device)
            )
            tensors.append({"name": "carried", "bytes": outside + scalars})
            outputs = ["carried", *self.returned]
        if far is not None:
            movable = set(_names(self._own_values()))
            tensors = [t | {"stays_near": t["name"] not in movable} for t in tensors]
        return _core.Graph({"tensors": tensors, "ops": ops, "outputs": outputs, "far": far})

    def _own_values(self) -> set[int]:
        """Those that neither the caller, autograd nor a collective ever has."""
        trace = self.trace
        effects = (call for call in (*trace.forward, *trace.backward) if call.is_effect)
        shared = {*trace.tangents, *self._handed, *(ref.value for ref in trace.outputs)}
        return self.bytes.keys() - shared - {v for c in effects for v in (*c.reads, *c.writes)}

    def value_at(self, tensor: int) -> int:
        """The value that a tensor of the graph stands for."""
        return int(self._tensor_names[tensor].removeprefix("v"))

    @cached_property
    def _tensor_names(self) -> list[str]:
        return list(self.tensors)

    @cached_property
    def structure(self) -> tuple[Any, ...]:
        """Equal for two graphs that differ only in sizes, so a schedule of one suits the other."""
        return tuple((op["kind"], *op["reads"], None, *op["writes"]) for op in self.ops)

    @cached_property
    def cost(self) -> int:
        return sum(op["cost"] for op in self.ops)

    @cached_property
    def flops(self) -> int:
        return sum(op.get("flops", 0) for op in self.ops)

    @cached_property
    def floor(self) -> int:
        def footprint(op: Record) -> int:
            fresh = [name for name in op["writes"] if not self.tensors[name].get("reuses")]
            held = sum(self.tensors[name]["bytes"] for name in (*op["reads"], *fresh))
            return int(held + op.get("workspace", 0))

        return max(map(footprint, self.ops))

    def is_no_larger_than(self, other: "Lowered") -> bool:
        """Whether every schedule holds no more here than it does in `other`."""
        if self.structure != other.structure:
            return False
        tensors = zip(self.tensors.values(), other.tensors.values(), strict=True)
        ops = zip(self.ops, other.ops, strict=True)
        return all(
            ours["bytes"] <= theirs["bytes"] and ours.get("reuses") == theirs.get("reuses")
            for ours, theirs in tensors
        ) and all(ours.get("workspace", 0) <= theirs.get("workspace", 0) for ours, theirs in ops)

    def describe(self, index: int) -> str:
        """An operator, and where in the user's model it comes from."""
        origin = self.operators[index].origin
        module = f" in {origin.module}" if origin.module else ""
        line = f" ({origin.line})" if origin.line else ""
        return f"{self.ops[index]['kind']}{module}{line}"

    def _calls(self) -> tuple[tuple[Call, ...], tuple[Call, ...]]:
        trace = self.trace
        if self.part is Part.RESUMED:
            needed = {*trace.saved, *trace.handed} - self.around.held
            return prune(trace.forward, needed, keep_effects=False), trace.backward
        return trace.forward, trace.backward

    def _estimate(
        self, calls: tuple[Call, ...], inputs: Mapping[int, torch.Tensor] | None
    ) -> dict[int, tuple[probe.Usage, int, int]]:
        """The memory, FLOPs and cost of each model call, by its `id`."""
        values = self.trace.values
        models = {id(model): model for model in (self.trace.models[id(call)] for call in calls)}
        if inputs is None:
            usages = [
                probe.Usage(0, tuple(values[v].bytes for v in m.writes)) for m in models.values()
            ]
        else:
            usages = probe.usages(list(models.values()), values, inputs, self.device)
        estimates = {}
        for (key, model), usage in zip(models.items(), usages, strict=True):
            flops = costs.flops(model, values)
            estimates[key] = usage, flops, costs.cost(model, flops, values, self.device)
        return estimates

    def _returned_before(self) -> int:
        """The bytes of the outputs, if the caller has them before this part starts."""
        if self.part is not Part.RESUMED:
            return 0
        values = {ref.value for ref in self.trace.outputs if not self.trace.is_source(ref.value)}
        return sum(self._charge(value, self.trace.values[value].bytes) for value in values)

    def _charge(self, value: int, size: int) -> int:
        is_counted = self.trace.values[value].device == self.device
        return devices.allocated_bytes(size, self.device) if is_counted else 0

    def _declare(self, value: int, size: int | None = None, reuses: Iterable[int] = ()) -> str:
        name = f"v{value}"
        self.bytes[value] = (
            self._charge(value, self.trace.values[value].bytes) if size is None else size
        )
        self.tensors[name] = {"name": name, "bytes": self.bytes[value], "reuses": _names(reuses)}
        return name

    def _counted(self, values: Iterable[int], is_backward: bool) -> tuple[int, ...]:
        held = self.around.held if is_backward else ()
        return tuple(v for v in dict.fromkeys(values) if v in self.bytes and v not in held)

    def _add(self, operator: Operator, op: Record) -> None:
        self.operators.append(operator)
        is_late = operator.is_backward and self.part is Part.WHOLE
        plain = {"reads": _names(operator.reads), "writes": _names(operator.writes), "cost": 0}
        self.ops.append(plain | {"phase": int(is_late)} | op)

    def _in_order(self, name: str) -> list[str]:
        """Hand-overs and effects keep their traced order, whatever the budget or the shapes."""
        previous, self._last_in_order = self._last_in_order, name
        return [previous] if previous else []

    def _add_call(self, call: Call, is_backward: bool) -> None:
        usage, flops, cost = self._estimates[id(self.trace.models[id(call)])]
        values = self.trace.values
        reads = self._counted(call.reads, is_backward)
        ours = [v for v in reads if v not in self._handed and v not in self.trace.tangents]
        sizes = {
            v: self._charge(v, size) for v, size in zip(call.writes, usage.written, strict=True)
        }
        reuses: dict[int, list[int]] = {}
        for old, new in call.updates:
            if old in ours:
                reuses[new] = [old]
                sizes[new] = min(sizes[new], self.bytes[old]) if call.is_effect else self.bytes[old]
        for value in execution.reusable(call, values):
            if value in ours and self.bytes[value] == sizes[call.writes[0]]:
                reuses.setdefault(call.writes[0], []).append(value)
        for value in call.writes:
            self._declare(value, sizes[value], reuses.get(value, ()))

        name = f"{call.kind.removeprefix('aten.').partition('.')[0]}_{len(self.ops)}"
        after = self._in_order(name) if call.is_effect else []
        if call.draw is not None and (is_backward or self.part is not Part.RESUMED):
            after += [self._last_draw] if self._last_draw else []
            self._last_draw = name
        destroys = tuple(value for offered in reuses.values() for value in offered)
        self._add(
            Operator(call, is_backward, reads, call.writes, destroys),
            {
                "name": name,
                "kind": call.kind,
                "module": call.origin.module,
                "reads": _names([*reads, *(v for v in call.reads if v in self._weights)]),
                "cost": cost,
                "flops": flops,
                "workspace": usage.workspace,
                "repeatable": not (is_backward or call.is_effect),
                "after": after,
            },
        )

    def _unread(self) -> list[str]:
        """The operators so far that no other waits for by data."""
        read = {name for op in self.ops for name in op["reads"]}
        return [op["name"] for op in self.ops if read.isdisjoint(op["writes"])]

    def _add_return(self) -> None:
        # The caller may change an output, so one that a repeat still reads is returned as a copy.
        outputs = self._counted((ref.value for ref in self.trace.outputs), False)
        for value in outputs:
            name = f"returned{value}"
            self.tensors[name] = {"name": name, "bytes": self.bytes[value], "reuses": [f"v{value}"]}
            self.returned.append(name)
        operator = Operator(
            Mark.RETURN, False, self._counted(self.trace.returned, False), (), outputs
        )
        op = {"name": "return", "kind": Mark.RETURN.value, "writes": self.returned}
        self._add(operator, op | {"after": self._unread()})

    def _add_backward(self, calls: tuple[Call, ...]) -> None:
        added, gradients = 0, self.trace.gradients
        firsts = {position: bucket[0] for bucket in self.around.buckets for position in bucket}
        buckets = [
            tuple(run) for _, run in groupby(gradients, lambda g: firsts.get(g.input, g.input))
        ]
        leaving = {bucket[-1].input: bucket for bucket in buckets}
        for gradient, ready in zip(gradients, self.trace.hand_overs, strict=True):
            for call in calls[added:ready]:
                self._add_call(call, is_backward=True)
            added = ready
            self._add_hand_over(gradient, leaving.get(gradient.input, ()))
        for call in calls[added:]:
            self._add_call(call, is_backward=True)

        waiting = (g for g in self.trace.gradients if g.input in self.around.waiting)
        # Whoever calls `backward` keeps a scalar's gradient until it returns.
        scalars = (v for v in self.trace.tangents if self.trace.values[v].layout.numel == 1)
        kept = self._counted([*(ref.value for g in waiting for ref in g.refs), *scalars], True)
        op = {"name": "end", "kind": Mark.END.value, "after": self._unread()}
        self._add(Operator(Mark.END, True, kept), op)

    def _add_hand_over(self, gradient: Gradient, leaving: tuple[Gradient, ...]) -> None:
        name = f"hand_over_{gradient.input}"
        stepped = [f"stepped{value}" for value in gradient.parameter]
        for value, version in zip(gradient.parameter, stepped, strict=True):
            self.tensors[version] = {"name": version, "bytes": 0, "overwrites": f"v{value}"}
        reads = self._counted((ref.value for g in (*leaving, gradient) for ref in g.refs), True)
        op = {"name": name, "kind": "a gradient's hand-over", "writes": stepped}
        self._add(Operator(HandOver(leaving), True, reads), op | {"after": self._in_order(name)})


def _names(values: Iterable[int]) -> list[str]:
    return [f"v{value}" for value in values]
