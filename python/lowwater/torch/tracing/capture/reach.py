"""Which inputs each result of a traced forward depends on, by its autograd graph."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowwater.torch import compat
from lowwater.torch.compat import Node


class Interior(torch.autograd.Function):
    """The same tensor, but no longer a leaf, so it may be changed in place."""

    @staticmethod
    def forward(_ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(_ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class Reach:
    """`leaves` has the fake tensor behind each argument that requires a gradient."""

    def __init__(self, results: Sequence[Tensor], leaves: dict[int, Tensor]) -> None:
        self._results = results
        self._positions = {id(leaf): position for position, leaf in leaves.items()}
        self._walks: dict[frozenset[int], tuple[set[Node], dict[int, int]]] = {}

    def receivers(self) -> list[int]:
        """The arguments that can get a gradient, in order of first use.

        Autograd works back through the forward, so that is where each gradient becomes whole.
        """
        first_use = self._walk(range(len(self._results)))[1]
        return sorted(first_use, key=lambda position: (first_use[position], position))

    def likely_used(self) -> frozenset[int]:
        """The scalars, which are probably losses, and any result with weights that they miss."""
        differentiable = [i for i, result in enumerate(self._results) if result.requires_grad]
        scalars = [i for i in differentiable if self._results[i].dim() == 0]
        trained = self._walk(scalars)[1].keys()
        if scalars and trained == set(self.receivers()):
            return frozenset(scalars)
        return frozenset(
            i
            for i in differentiable
            if not scalars or i in scalars or self._walk([i])[1].keys() - trained
        )

    def are_independent(self, some: Iterable[int], others: Iterable[int]) -> bool:
        """Whether eager could run a backward from `some` results, and then one from `others`."""
        return self._walk(some)[0].isdisjoint(self._walk(others)[0])

    def _walk(self, results: Iterable[int]) -> tuple[set[Node], dict[int, int]]:
        """The nodes behind `results`, and the number of the first that uses each argument."""
        key = frozenset(results)
        if key not in self._walks:
            first_use: dict[int, int] = {}
            pending = [node for index in key if (node := self._results[index].grad_fn)]
            seen = set(pending)
            while pending:
                node = pending.pop()
                for earlier in filter(None, (edge[0] for edge in node.next_functions)):
                    if (position := self._argument(earlier)) is not None:
                        number = compat.sequence_number(node)
                        first_use[position] = min(number, first_use.get(position, number))
                    elif earlier not in seen:
                        seen.add(earlier)
                        pending.append(earlier)
            self._walks[key] = seen, first_use
        return self._walks[key]

    def _argument(self, node: Node) -> int | None:
        if node.name() == f"{Interior.__name__}Backward":
            node = node.next_functions[0][0]
        return self._positions.get(id(getattr(node, "variable", None)))
