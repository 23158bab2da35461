"""Foresees a backward's memory by running autograd's own nodes, and throwing their results away.

No hook fires and no `.grad` is written. A saved value that has been dropped reads as zeros, so
nothing is recomputed. A node that would run the user's code only gives zeros of the right size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.compat import Node
from lowwater.torch.recording import backward_graph, overwriting, ties

Gradients = Sequence[Tensor | None]
Seed = tuple[Node, int, Tensor | None]
"""An input of a node, and its gradient if that is known."""


class Rehearsal:
    def __init__(
        self,
        recorder: _core.Recorder,
        first_node: int,
        around_node: Callable[[Node, Callable[[], Gradients]], Gradients],
    ) -> None:
        self._recorder, self._first_node, self._around_node = recorder, first_node, around_node
        self._inputs: dict[Node, dict[int, Tensor]] = {}
        self.tied: set[Node] = set()
        self._is_shared = False
        """Some of the graph was saved by hooks that are not ours, as under a checkpoint."""

    def run(self, seeds: Sequence[Seed]) -> None:
        waits = backward_graph.edges_into((node for node, _, _ in seeds), self._first_node)
        inside = {node for node in waits if backward_graph.is_inside(node, self._first_node)}
        self.tied = {node for node, edges in waits.items() if ties.is_tie(node, edges)}
        saved = {node: self._saved(node) for node in inside}
        self._is_shared = None in saved.values()
        for node, index, gradient in seeds:
            self._deliver(
                node, index, self._filled(node, index, 1) if gradient is None else gradient
            )

        # The engine runs the newest of the nodes that are ready.
        ready: list[tuple[int, int, Node]] = []
        turns = count()

        def arrive(node: Node) -> None:
            if node in inside:
                heappush(ready, (-compat.sequence_number(node), next(turns), node))
            elif backward_graph.is_accumulator(node):
                self._inputs.pop(node, None)

        for node in [node for node, edges in waits.items() if not edges]:
            arrive(node)
        while ready:
            node = heappop(ready)[2]
            self._evaluate(node, saved[node])
            for target, _ in node.next_functions:
                if target is not None:
                    waits[target] -= 1
                    if not waits[target]:
                        arrive(target)
        self._inputs = {}

    def _saved(self, node: Node) -> list[Any] | None:
        """What we packed for `node`. There is no such list if anyone else packed something."""
        try:
            packed = [one for one in compat.saved_tensors(node) if one is not None]
        except RuntimeError:  # An earlier backward has freed it.
            return None
        ours = [one for one in packed if getattr(one, "recorder", None) is self._recorder]
        return (
            ours if len(ours) + sum(isinstance(p, Tensor) for p in packed) == len(packed) else None
        )

    def _evaluate(self, node: Node, saved: list[Any] | None) -> None:
        outputs = list(self._outputs(node, saved))
        for position, (target, index) in enumerate(node.next_functions[: len(outputs)]):
            gradient, outputs[position] = outputs[position], None
            if target is not None and gradient is not None:
                self._deliver(target, index, gradient)

    def _outputs(self, node: Node, saved: list[Any] | None) -> Gradients:
        given = self._inputs.pop(node, {})
        if not given:
            return ()
        # This one hides another node inside it, and so what that saved.
        may_hide = self._is_shared and node.name().endswith("CopySlices")
        if saved is not None and backward_graph.is_built_in(node) and not may_hide:
            inputs = [given.get(index) for index in range(len(compat.gradient_layouts(node)))]
            try:
                return self._around_node(node, partial(_call, node, inputs))
            except (RuntimeError, IndexError) as error:
                # Otherwise it wants real data, or the real backward will fail too.
                if self._recorder.was_refused or isinstance(error, torch.OutOfMemoryError):
                    raise
        held = [one.fetch() for one in saved or ()]
        taken = max(gradient.numel() for gradient in given.values())

        def output(target: Node, index: int) -> Tensor:
            shape, dtype, _ = compat.gradient_layouts(target)[index]
            # A fused loss writes its gradient over what it saved, and must not be refused for more.
            alike = (t for t in held if (t.shape, t.dtype) == (shape, dtype) and t.numel() > taken)
            found = next(alike, None)
            return self._filled(target, index, 0) if found is None else found

        return [None if target is None else output(target, i) for target, i in node.next_functions]

    @staticmethod
    def _filled(node: Node, index: int, fill: int) -> Tensor:
        shape, dtype, device = compat.gradient_layouts(node)[index]
        return torch.full(shape, fill, dtype=dtype, device=device)

    def _deliver(self, node: Node, index: int, gradient: Tensor) -> None:
        inputs = self._inputs.setdefault(node, {})
        if index not in inputs:
            inputs[index] = ties.without_base(gradient) if node in self.tied else gradient
        elif inputs[index] is not gradient and self._is_sole_owner(inputs[index]):
            inputs[index].add_(gradient)
        else:
            inputs[index] = inputs[index] + gradient

    def _is_sole_owner(self, tensor: Tensor) -> bool:
        """Whether the engine would add to it in place."""
        if (
            type(tensor) is not Tensor
            or tensor.layout != torch.strided
            or compat.base_of(tensor) is not tensor
        ):
            return False
        holders = sum(held is tensor for some in self._inputs.values() for held in some.values())
        return holders == 1 and compat.tensors_on(tensor.untyped_storage()) == 1


def _call(node: Node, inputs: Gradients) -> Gradients:
    outputs = overwriting.rehearse(node, inputs)
    # The engine undoes broadcasting and casts before any hook sees a gradient.
    for position, (target, index) in enumerate(node.next_functions[: len(outputs)]):
        if target is not None and outputs[position] is not None:
            shape, dtype, _ = compat.gradient_layouts(target)[index]
            if outputs[position].shape != shape:
                outputs[position] = outputs[position].sum_to_size(shape)
            outputs[position] = outputs[position].to(dtype)
    return outputs
