"""Lets autograd add up a tied weight's gradients in place, which spares a third copy of them.

It does so only if the first to arrive is alone on its storage, and a view's base counts too.
"""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from lowwater import _core
from lowwater.torch.compat import Node
from lowwater.torch.recording import backward_graph

_LEAST_BYTES = 1 << 20


def is_tie(node: Node, edges: int) -> bool:
    """Whether `node` takes the gradients of a large weight from several places."""
    is_shared = edges > 1 and backward_graph.is_accumulator(node)
    return is_shared and node.variable.numel() * node.variable.itemsize >= _LEAST_BYTES


def hook(roots: Iterable[Node], first_node: int) -> None:
    edges = backward_graph.edges_into(roots, first_node)
    tied = {node for node, count in edges.items() if is_tie(node, count)}
    for node in edges:
        leads_there = [target in tied for target, _ in node.next_functions]
        if any(leads_there) and backward_graph.is_inside(node, first_node):
            node.register_hook(partial(_core.untraced, _without_bases, leads_there))


def _without_bases(
    leads_there: list[bool], outputs: tuple[Tensor | None, ...], _inputs: object
) -> tuple[Tensor | None, ...]:
    return tuple(
        without_base(gradient) if is_tied and gradient is not None else gradient
        for is_tied, gradient in zip(leads_there, outputs, strict=True)
    )


def without_base(gradient: Tensor) -> Tensor:
    return gradient if gradient.requires_grad else gradient.detach()
