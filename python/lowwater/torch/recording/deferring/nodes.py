"""Watches the nodes of a backward that runs in slices, so that only they see its stand-ins."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.compat import Node
from lowwater.torch.recording import backward_graph
from lowwater.torch.recording.deferring.slicer import Slicer
from lowwater.torch.recording.deferring.stand_in import StandIn
from lowwater.torch.recording.rehearsal import Gradients
from lowwater.torch.running.far_tensor import FarTensor


def hook(slicer: Slicer, roots: Iterable[Node], first_node: int) -> None:
    for node in backward_graph.edges_into(roots, first_node):
        if backward_graph.is_accumulator(node):
            if compat.has_accumulation_hooks(node.variable) and _is_near(node.variable):
                storage = compat.storage_id(node.variable)
                node.register_prehook(lambda _, its=storage: slicer.before_change(its))
        elif _is_watched(node, first_node):
            node.register_prehook(partial(_core.untraced, _before, slicer))
            node.register_hook(
                partial(_core.untraced, _after, slicer, _followers(node, first_node))
            )


def run_as_hooked(
    slicer: Slicer, first_node: int, node: Node, run: Callable[[], Gradients]
) -> Gradients:
    """For a rehearsal, which has no engine to call the hooks."""
    if not slicer.watches_backward:
        return run()
    slicer.is_in_node = True
    try:
        with slicer.evaluator.under_the_mode():
            outputs = run()
    finally:
        slicer.is_in_node = False
    return _after(slicer, _followers(node, first_node), outputs, ())


def _is_near(weight: Tensor) -> bool:
    return not isinstance(weight, FarTensor)


def _is_watched(node: Node, first_node: int) -> bool:
    return backward_graph.is_inside(node, first_node) and backward_graph.is_built_in(node)


def _followers(node: Node, first_node: int) -> list[bool]:
    """For each output, whether it goes to a node that reads it only through operators."""
    return [to is not None and _is_watched(to, first_node) for to, _ in node.next_functions]


def _before(slicer: Slicer, _gradients: Gradients) -> None:
    if (recorder := slicer.owner()) is not None and not torch.is_grad_enabled():
        recorder.begin_backward()
        # The engine restores the thread's modes after each node.
        if compat.innermost_mode() is not recorder:
            compat.push_mode(recorder)
        slicer.is_in_node = True


def _after(slicer: Slicer, followers: list[bool], outputs: Gradients, _: Gradients) -> Gradients:
    """Whatever cannot go on as a stand-in is made now, all in one pass."""
    slicer.is_in_node = False

    def goes_on(position: int, gradient: StandIn) -> bool:
        cell = gradient.cell
        return followers[position] and slicer.is_lazy(cell) and not cell.part.is_end

    due = {p: g for p, g in enumerate(outputs) if isinstance(g, StandIn) and not goes_on(p, g)}
    lazy = list({g.cell.part: None for g in due.values() if slicer.is_lazy(g.cell)})
    made = dict(zip(lazy, slicer.evaluator.evaluate(lazy), strict=True)) if lazy else {}

    def real(gradient: StandIn) -> Tensor:
        cell = gradient.cell
        if cell.part not in made:
            return gradient.real_tensor()
        return cell.window(made[cell.part], gradient.ref)

    return tuple(real(due[p]) if p in due else gradient for p, gradient in enumerate(outputs))
