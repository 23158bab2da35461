"""The part of autograd's graph that one step made."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lowwater.torch import compat
from lowwater.torch.compat import Node

_BUILT_IN = re.compile(r"[A-Za-z0-9]+Backward\d+|torch::autograd::Copy(Slices|Backwards)")


def is_built_in(node: Node) -> bool:
    """Whether all that it does is call torch's own kernels."""
    return not isinstance(node, BackwardCFunction) and bool(_BUILT_IN.fullmatch(node.name()))


def is_accumulator(node: Node) -> bool:
    return hasattr(node, "variable") and not isinstance(node, BackwardCFunction)


def is_inside(node: Node, first: int) -> bool:
    return not is_accumulator(node) and compat.sequence_number(node) >= first


def edges_into(roots: Iterable[Node], first: int) -> Counter[Node]:
    """How many edges lead to each node, from `roots` and the nodes numbered from `first` on."""
    counts: Counter[Node] = Counter(dict.fromkeys(roots, 0))
    pending = [node for node in counts if is_inside(node, first)]
    while pending:
        for target, _ in pending.pop().next_functions:
            if target is not None:
                if target not in counts and is_inside(target, first):
                    pending.append(target)
                counts[target] += 1
    return counts


def differentiable_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result] * (result.grad_fn is not None)
    returned = compat.tree_leaves(result)
    # Pytrees do not open a dataclass, or any other object of the user's.
    objects = (r for r in returned if not isinstance(r, Tensor | nn.Module | type))
    returned += compat.tree_leaves([vars(r) for r in objects if hasattr(r, "__dict__")])
    return [r for r in returned if isinstance(r, Tensor) and r.grad_fn is not None]


def likely_roots(returned: list[Tensor], scalars: Iterable[Tensor], first: int) -> list[Tensor]:
    """The scalars that a step leaves, and any output with a history that they do not share."""
    candidates = {id(t): t for t in (*returned, *scalars) if t.grad_fn is not None}.values()
    roots = [tensor for tensor in candidates if tensor.numel() == 1]
    reached = edges_into((root.grad_fn for root in roots), first)
    weights = set(filter(is_accumulator, reached))
    for tensor in candidates:
        if tensor.grad_fn not in reached:
            ours = edges_into([tensor.grad_fn], first)
            if not roots or not weights.issuperset(filter(is_accumulator, ours)):
                roots.append(tensor)
                reached += ours
                weights.update(filter(is_accumulator, ours))
    return roots
