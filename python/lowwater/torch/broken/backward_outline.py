"""Predicts what autograd will hold around each graph of a broken step, before the backward runs.

Autograd runs nodes from the newest to the oldest. Walking its graph in that order shows which
gradients wait at each point, and which results of each graph get one.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lowwater.errors import CaptureError
from lowwater.torch import devices, private
from lowwater.torch.broken import wrappers
from lowwater.torch.capture import origins
from lowwater.torch.capture.template import Used
from lowwater.torch.lowering import probe
from lowwater.torch.private import Node
from lowwater.torch.running import kernels, staged
from lowwater.torch.running.invocation import Invocation
from lowwater.torch.trace import leaves

Edge = tuple[Node, int]

# A Python function's backward may have effects, so it is not rehearsed. It is allowed this many
# copies of its gradients, those that it takes and those that it returns.
_UNREHEARSED_COPIES = 2
_ATEN_NODE = re.compile(r"[A-Za-z0-9]+Backward\d+|torch::autograd::Copy(Slices|Backwards)")


@dataclass(frozen=True)
class Turn:
    """One graph's turn in the backward."""

    used: Used = frozenset()
    waiting: frozenset[int] = frozenset()
    """The arguments whose gradient stays in autograd after its hand-over."""
    beside: int = 0
    """Bytes of the other gradients that wait meanwhile."""


@dataclass
class Outline:
    turns: list[Turn]
    gaps: list[int]
    """The most that autograd holds after graph `i` of the backward, and before graph `i - 1`."""
    trained: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class _Block:
    """A gradient's storage, which several edges may share."""

    bytes: int


@dataclass(frozen=True)
class _Rehearsal:
    peak: int
    outputs: tuple[tuple[int, int, Any] | None, ...]
    """For each: which storage (below 0, an input's), its bytes, and the shape and type."""


def likely_roots(result: Any, scalars: Iterable[Tensor]) -> list[Tensor]:
    """What the backward will probably start from, given what the step returned and left alive."""
    returned = private.tree_leaves(result)
    # Pytrees do not open a dataclass, or any other object of the user's.
    returned += private.tree_leaves(
        [vars(r) for r in returned if hasattr(r, "__dict__") and not isinstance(r, Tensor | Module)]
    )
    tensors = [r for r in returned if isinstance(r, Tensor) and r.grad_fn is not None]
    losses = [tensor for tensor in tensors if tensor.dim() == 0]
    others = (scalar for scalar in scalars if scalar.grad_fn is not None)
    return list({id(root): root for root in (*(losses or tensors), *others)}.values())


def outline(
    roots: Iterable[Tensor],
    invocations: Sequence[Invocation],
    known: Mapping[int, Used],
    first_node: int,
    device: torch.device,
) -> Outline:
    """Follow a backward from `roots`, through the nodes numbered from `first_node` on.

    `known` has, for some graphs, which results an earlier step's backward really used.
    """
    walk = _Walk(invocations, known, first_node, device)
    walk.run([(root.grad_fn, root.output_nr) for root in roots if root.grad_fn is not None])
    return walk.outline


class _Walk:
    def __init__(
        self,
        invocations: Sequence[Invocation],
        known: Mapping[int, Used],
        first_node: int,
        device: torch.device,
    ) -> None:
        self.outline = Outline([Turn()] * len(invocations), [0] * (len(invocations) + 1))
        self._indices = {invocation: index for index, invocation in enumerate(invocations)}
        self._known = {invocations[index].node(): used for index, used in known.items()}
        self._first_node, self._device = first_node, device
        self._gap = len(invocations)
        self._gradients: dict[Edge, _Block] = {}
        self._senders: Counter[Node] = Counter()

    def run(self, roots: list[Edge]) -> None:
        roots += [(node, slot) for node, used in self._known.items() if node for slot in used]
        for index, edge in enumerate(roots):
            self._gradients[edge] = self._block(edge)
            if not private.gradient_layouts(edge[0])[edge[1]][0]:
                # Whoever calls `backward` keeps a scalar's gradient until it returns.
                self._gradients[None, index] = self._gradients[edge]
        self._note(0)
        for node in sorted(self._reach(roots), key=private.sequence_number, reverse=True):
            slots = range(len(private.gradient_layouts(node)))
            taken = {
                s: self._gradients.pop((node, s)) for s in slots if (node, s) in self._gradients
            }
            if staged.started_by(node) in self._indices:
                self._run_graph(node, self._known.get(node, frozenset(taken)))
            else:
                self._run_eager(node, taken)

    def _edges(self, node: Node) -> dict[int, Edge]:
        if staged.started_by(node) in self._indices:
            return staged.edges(node)
        return {i: edge for i, edge in enumerate(node.next_functions) if edge[0] is not None}

    def _reach(self, roots: list[Edge]) -> set[Node]:
        """The step's own nodes. Leaves, and nodes from before the step, only receive."""
        reached: set[Node] = set()
        pending = [node for node, _ in roots]
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                self.outline.trained.append(node.variable)
            elif node not in reached and private.sequence_number(node) >= self._first_node:
                reached.add(node)
                targets = [target for target, _ in self._edges(node).values()]
                self._senders.update(targets)
                pending += targets
        return reached

    def _block(self, edge: Edge) -> _Block:
        shape, dtype, device = private.gradient_layouts(edge[0])[edge[1]]
        size = prod(shape) * dtype.itemsize if device == self._device else 0
        return _Block(devices.allocated_bytes(size, self._device))

    def _waiting_bytes(self, also: Iterable[_Block] = ()) -> int:
        return sum(block.bytes for block in {*self._gradients.values(), *also})

    def _note(self, extra: int, also: Iterable[_Block] = ()) -> None:
        gaps = self.outline.gaps
        gaps[self._gap] = max(gaps[self._gap], self._waiting_bytes(also) + extra)

    def _send(self, edge: Edge, block: _Block | None) -> bool:
        """Deliver a gradient, and say whether it has to wait."""
        if block is not None:
            self._gradients[edge] = self._block(edge) if edge in self._gradients else block
        self._senders[edge[0]] -= 1
        if hasattr(edge[0], "variable") and not self._senders[edge[0]]:
            self._gradients.pop(edge, None)
        return edge in self._gradients

    def _run_graph(self, node: Node, used: Used) -> None:
        invocation = staged.started_by(node)
        index = self._gap = self._indices[invocation]
        trace = invocation.shape.trace(used)
        storages = {g.input: {ref.value for ref in g.refs} for g in trace.gradients}
        edges = self._edges(node)
        sums = [self._block(edges[p]).bytes for p in storages if edges[p] in self._gradients]
        beside = self._waiting_bytes() + max(sums, default=0)
        waiting = set()
        for position, edge in edges.items():
            size = sum(trace.values[value].bytes for value in storages.get(position, ()))
            block = (
                _Block(devices.allocated_bytes(size, self._device))
                if position in storages
                else None
            )
            if self._send(edge, block) and block is not None:
                waiting.add(position)
        self.outline.turns[index] = Turn(used, frozenset(waiting), beside)
        self._note(0)

    def _run_eager(self, node: Node, taken: dict[int, _Block]) -> None:
        if taken and node.name() == "CheckpointFunctionBackward":
            raise CaptureError(
                f"{origins.running_line()}: the step has a reentrant checkpoint around a graph"
                " break, whose backward cannot be foreseen. Remove it: fit recomputes by itself."
            )
        edges = self._edges(node)
        made: dict[int, _Block] = {}
        rehearsal = _rehearse(node, frozenset(taken), self._device) if taken else None
        if rehearsal is not None:
            blocks = {-1 - slot: block for slot, block in taken.items()}
            self._note(rehearsal.peak, taken.values())
            for index, edge in edges.items():
                if (output := rehearsal.outputs[index]) is not None:
                    storage, size, layout = output
                    block = blocks.setdefault(storage, _Block(size))
                    # Autograd itself undoes broadcasting and casts.
                    fits = layout == private.gradient_layouts(edge[0])[edge[1]][:2]
                    made[index] = block if fits else self._block(edge)
            taken = blocks
        elif taken:
            made = {index: self._block(edge) for index, edge in edges.items()}
            moved = sum(block.bytes for block in (*taken.values(), *made.values()))
            self._note(_UNREHEARSED_COPIES * moved, taken.values())
        sums = [
            self._block(edges[i]).bytes
            for i in made
            if edges[i] in self._gradients or [*edges.values()].count(edges[i]) > 1
        ]
        self._note(sum(sums), [*taken.values(), *made.values()])
        for index, edge in edges.items():
            self._send(edge, made.get(index))


def _can_rehearse(node: Node) -> bool:
    """Only ATen's own nodes: any other may communicate, which planning must never do."""
    if not callable(node) or not _ATEN_NODE.fullmatch(node.name()):
        return False
    return not wrappers.is_distributed() or all(
        saved is None or (type(saved) in (Tensor, Parameter) and kernels.is_allocated(saved))
        for saved in private.saved_tensors(node)
    )


def _rehearse(node: Node, slots: frozenset[int], device: torch.device) -> _Rehearsal | None:
    """Run a built-in node on zeros. That frees nothing that it saved, and calls no hook."""
    if not _can_rehearse(node):
        return None
    layouts = private.gradient_layouts(node)
    targets = tuple(n and private.gradient_layouts(n)[slot] for n, slot in node.next_functions)

    def run() -> _Rehearsal | None:
        zeros = [
            torch.zeros(shape, dtype=dtype, device=where) if slot in slots else None
            for slot, (shape, dtype, where) in enumerate(layouts)
        ]
        results: list[Any] = []
        try:
            peak = probe.peak_of(lambda: results.append(node(*zeros)), device)
        except (RuntimeError, TypeError):  # It mixes its gradient with a tensor subclass.
            return None
        ids = {private.storage_id(z): -1 - slot for slot, z in enumerate(zeros) if z is not None}
        outputs: list[tuple[int, int, Any] | None] = []
        for result in leaves(results):
            if result is None:
                outputs.append(None)
            elif result.layout != torch.strided:
                outputs.append((len(outputs), 0, (tuple(result.shape), result.dtype)))
            else:
                storage = ids.setdefault(private.storage_id(result), len(outputs))
                size = devices.allocated_bytes(result.untyped_storage().nbytes(), device)
                outputs.append((storage, size, (tuple(result.shape), result.dtype)))
        return _Rehearsal(peak, tuple(outputs))

    key = (devices.kernel_settings(), device, node.name(), slots, tuple(layouts), targets)
    return probe.remembered(key, lambda: probe.aside(run))
