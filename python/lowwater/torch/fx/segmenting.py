"""Groups the nodes of a torch.fx graph into segments, for fx's own fuser."""

import gc
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.fx.effects import (
    CALLS,
    Hazard,
    anchor,
    example,
    hazards,
    reordered_by_fuser,
    unpacks,
)

Predicate = Callable[[Node], bool]

# After this many tries, every hazard gets a fence, and not only those seen to need one.
_CAREFUL_ROUNDS = 8


class KindCost(NamedTuple):
    """What one unsupported kind of node costs."""

    kind: str
    nodes: int
    splits: int
    """How many fewer segments there would be if it were supported."""
    splits_alone: int
    """The splits that it would cause if all else were supported."""


class Segments(list[list[Node]]):
    """The segments in an order in which they can run, each in the graph's order."""

    cut_bytes: int
    """Each tensor's bytes, once for each other segment, or the host, that reads it."""
    reasons: dict[Node, str]
    """Why each call that is in no segment stayed on the host."""
    unsupported: list[KindCost]
    """The costliest first."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Lowering makes no cycles, and each full collection would walk every node of the graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def segment(
    graph_module: GraphModule,
    supported: Predicate,
    *,
    min_size: int = 1,
    max_segments: int | None = None,
    barred_from_entry: Predicate | None = None,
    barred_from_exit: Predicate | None = None,
) -> Segments:
    """Group the calls that `supported` accepts into segments with no cycle among them.

    The aim is the most calls covered, then the fewest segments, then the fewest bytes between
    them. The graph is not changed. `fuse_by_partitions(graph_module, [dict.fromkeys(nodes) for
    nodes in segments])` then keeps the order of in-place writes and of random draws.

    A `getitem` that unpacks a call's results goes wherever that call goes. A call that is barred
    from an entry reads no result from outside its segment, and one barred from an exit gives none.
    """
    if not isinstance(graph_module, GraphModule):
        raise TypeError(
            f"segment takes a torch.fx.GraphModule, not {type(graph_module).__name__}: "
            "use torch.export.export(...).module() or torch.fx.symbolic_trace(...)"
        )
    for name, count in ("min_size", min_size), ("max_segments", max_segments or 0):
        if not isinstance(count, int) or not 0 <= count < 2**32:
            raise ValueError(f"{name} must be a whole number from 0 to 2**32 - 1, not {count!r}")

    nodes = list(graph_module.graph.nodes)
    lowered = _Lowered(nodes, hazards(graph_module))
    support = [
        (
            bool(supported(call)),
            bool(barred_from_entry and barred_from_entry(call)),
            bool(barred_from_exit and barred_from_exit(call)),
        )
        for call in lowered.calls
    ]
    rounds = 0
    while True:
        found = _core.segment(_core.Graph(lowered.graph), support, min_size, max_segments)
        groups = [lowered.nodes_of(ops) for ops in found["segments"]]
        segments = Segments(filter(anchor, groups))
        broken = reordered_by_fuser(nodes, segments, lowered.hazards)
        if not broken:
            break
        rounds += 1
        lowered.fence(broken if rounds < _CAREFUL_ROUNDS else lowered.hazards)
    segments.cut_bytes = found["cut_bytes"]
    segments.reasons = {n: why for op, why in found["left_out"] for n in lowered.nodes_of([op])}
    for members in (members for members in groups if not anchor(members)):
        segments.reasons |= dict.fromkeys(members, "this torch's fuser needs a result")
    segments.unsupported = [KindCost(*cost) for cost in found["unsupported"]]
    return segments


class _Lowered:
    """The graph file for `nodes`. An operator is a call with the nodes that unpack its results."""

    def __init__(self, nodes: list[Node], hazards: list[Hazard]) -> None:
        self.hazards = hazards
        self.calls: list[Node] = []
        self._unpackers: dict[int, list[Node]] = {}
        self._positions = {node: position for position, node in enumerate(nodes)}
        self._op_of: dict[Node, int] = {}
        self._fences: list[int] = []
        self._ops: list[dict[str, Any]] = []
        tensors, outputs = [], []
        for node in nodes:
            if node.op == "output":
                outputs = [source.name for source in node.all_input_nodes]
                continue
            tensors.append(
                {
                    "name": node.name,
                    "bytes": _bytes(example(node)),
                    "resident": node.op == "get_attr",
                }
            )
            if node.op in CALLS:
                self._add(node)
        for earlier, later in hazards:
            self._ops[self._op_of[later]].setdefault("after", []).append(earlier.name)
        self.graph = {"tensors": tensors, "ops": self._ops, "outputs": outputs}

    def nodes_of(self, ops: list[int]) -> list[Node]:
        nodes = [self.calls[op] for op in ops]
        nodes += [node for op in ops for node in self._unpackers.get(op, ())]
        return sorted(nodes, key=self._positions.__getitem__)

    def fence(self, hazards: list[Hazard]) -> None:
        """Put each hazard's two calls in different phases. No segment spans two, so the fuser
        moves nothing from one to another."""
        count = len(self._fences)
        for last, first in sorted((self._op_of[b], self._op_of[a]) for a, b in hazards):
            if (phase := bisect_right(self._fences, first)) == bisect_right(self._fences, last):
                self._fences.insert(phase, last)
        if len(self._fences) == count:
            earlier, later = hazards[0]
            raise RuntimeError(
                f"fx's fuser would run {later.name} before {earlier.name}, "
                "and one writes in place what the other uses: functionalize the graph first"
            )
        for index, op in enumerate(self._ops):
            op["phase"] = bisect_right(self._fences, index)

    def _add(self, node: Node) -> None:
        sources = node.all_input_nodes
        if unpacks(node) and sources[0] in self._op_of:
            op = self._op_of[node] = self._op_of[sources[0]]
            self._unpackers.setdefault(op, []).append(node)
            self._ops[op]["writes"].append(node.name)
            return
        self._op_of[node] = len(self._ops)
        self.calls.append(node)
        reads = [source.name for source in sources]
        self._ops.append(
            {"name": node.name, "kind": _kind(node), "reads": reads, "writes": [node.name]}
        )


def _kind(node: Node) -> str:
    if node.op == "call_module" and (root := node.graph.owning_module) is not None:
        return type(root.get_submodule(str(node.target))).__name__
    if isinstance(node.target, compat.OpOverload):
        return _operator_name(node.target)
    return str(getattr(node.target, "__name__", node.target))


_operator_name = cache(str)


def _bytes(value: Any) -> int:
    """A result of unknown size counts as one byte, so that the cut counts tensors."""
    if isinstance(getattr(value, "dtype", None), torch.dtype):
        return int(math.prod(map(compat.example_size, value.shape)) * value.dtype.itemsize)
    return sum(map(_bytes, value)) if isinstance(value, tuple | list) else 1
