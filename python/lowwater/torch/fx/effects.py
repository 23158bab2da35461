"""The order that a torch.fx graph relies on but does not state, and whether fusing keeps it."""

import heapq
import inspect
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.passes import tools_common
from torch.fx.passes.utils import fuser_utils

from lowwater.torch import compat
from lowwater.torch.compat import OpOverload, aten
from lowwater.torch.kernels.operators import named_arguments

CALLS = ("call_function", "call_method", "call_module")

Hazard = tuple[Node, Node]
"""Two calls that must keep their order, since one changes what the other uses."""

# State that is no node's result: generators and modules' buffers, and modes such as autocast.
_HIDDEN, _MODES = "hidden", "modes"
_AUGMENTED = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_WRITING_OPERATORS = {"setitem", "delitem", *(f"i{name}" for name in _AUGMENTED.split())}


def example(node: Node) -> Any:
    """The node's result as export, Dynamo or `ShapeProp` recorded it, or None."""
    meta = node.meta
    return meta.get("val", meta.get("example_value", meta.get("tensor_meta")))


def unpacks(node: Node) -> bool:
    """Whether it only takes one of several results."""
    if node.target is not operator.getitem or len(sources := node.all_input_nodes) != 1:
        return False
    value = example(sources[0])
    # `ShapeProp` records a single tensor as a named tuple.
    return isinstance(value, tuple | list) and not hasattr(value, "dtype")


def hazards(module: GraphModule) -> list[Hazard]:
    """Enough pairs, the earlier call first, to imply every such order."""
    calls = [node for node in module.graph.nodes if node.op in CALLS]
    changes = {node: changed for node in calls if (changed := _changed_by(module, node))}
    if not changes:
        return []
    storages = _Storages(module.graph.nodes)
    found: list[Hazard] = []
    writer: dict[Hashable, Node] = {}
    readers: dict[Hashable, list[Node]] = defaultdict(list)
    for node in calls:
        if unpacks(node):
            continue
        written = dict.fromkeys(map(storages.find, changes.get(node, ())))
        for storage in dict.fromkeys([*map(storages.find, node.all_input_nodes), _MODES, *written]):
            if storage in writer:
                found.append((writer[storage], node))
            if storage in written:
                found += [(reader, node) for reader in readers.pop(storage, ())]
                writer[storage] = node
            else:
                readers[storage].append(node)
    return found


_ANCHORS_AT_RESULTS = len(inspect.signature(fuser_utils.insert_subgm).parameters) < 5


def anchor(members: list[Node]) -> Node | None:
    """Its last node. The fuser of torch 2.11 takes its last result, and fails if there is none."""
    if not _ANCHORS_AT_RESULTS:
        return members[-1]
    inside = set(members)
    return next((node for node in reversed(members) if not inside.issuperset(node.users)), None)


def reordered_by_fuser(
    nodes: list[Node], segments: list[list[Node]], hazards: list[Hazard]
) -> list[Hazard]:
    """The hazards whose order fx's fuser would reverse.

    It sees only data edges. It puts a segment's call at its `anchor`, with a `getitem` for each
    result, and then always runs the first node that is ready.
    """
    if not hazards or not segments:
        return []
    if not hasattr(tools_common, "stable_topological_sort"):
        raise RuntimeError(
            f"this torch's fuser may reorder {hazards[0][0].name} and {hazards[0][1].name}, and "
            "one changes what the other uses: functionalize the graph first, or use a newer torch"
        )
    position = {node: index for index, node in enumerate(nodes)}
    call = {node: (index, 0) for node, index in position.items()}
    result = dict(call)
    edges, turn = set(), dict(position)
    for members in segments:
        if _ANCHORS_AT_RESULTS:  # That fuser also sorts a segment's nodes afresh.
            turn |= {node: at for at, node in enumerate(fuser_utils.topo_sort(members))}
        place = position[anchor(members) or members[-1]]
        for rank, node in enumerate(members, 1):
            call[node], result[node] = (place, 0), (place, rank)
            edges.add((call[node], result[node]))
    for node in nodes:
        edges.update((result[node], call[user]) for user in node.users if call[user] != call[node])
    step = _first_ready_order(set(call.values()), edges)
    return [(a, b) for a, b in hazards if (step[call[a]], turn[a]) > (step[call[b]], turn[b])]


_Place = tuple[int, int]


def _first_ready_order(calls: set[_Place], edges: set[tuple[_Place, _Place]]) -> dict[_Place, int]:
    followers, waiting = defaultdict(list), defaultdict[_Place, int](int)
    for before, after in edges:
        followers[before].append(after)
        waiting[after] += 1
    ready = sorted(calls - waiting.keys())
    step: dict[_Place, int] = {}
    while ready:
        place = heapq.heappop(ready)
        step[place] = len(step)
        for after in followers[place]:
            waiting[after] -= 1
            if not waiting[after]:
                heapq.heappush(ready, after)
    return step


def _nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.map_arg(arguments, found.append)
    return found


def _changed_by(root: GraphModule, node: Node) -> Sequence[Hashable]:
    """The nodes whose results a call changes, and the other state that it does."""
    if isinstance(node.target, OpOverload):
        return _changed_by_operator(node.target, node)
    if node.op == "call_module":
        return _changed_by_module(root.get_submodule(str(node.target)), node)
    bodies = (
        operator.attrgetter(str(n.target))(root) for n in node.all_input_nodes if n.op == "get_attr"
    )
    if any(isinstance(body, GraphModule) and _has_effects(body) for body in bodies):
        return [*node.all_input_nodes, _HIDDEN]
    return _changed_by_function(node)


def _has_effects(module: GraphModule) -> bool:
    return any(_changed_by(module, node) for node in module.graph.nodes if node.op in CALLS)


@cache
def _effects_of(op: OpOverload) -> tuple[list[str], bool]:
    """The arguments that it may write, and whether it may draw or otherwise act unseen."""
    arguments = compat.schema(op).arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    # Norms update their statistics without saying so in their schemas.
    if "backward" not in op.name() and "no_training" not in op.name():
        written += [a.name for a in arguments if a.name in ("running_mean", "running_var")]
    is_check = "assert" in op.name() or "constrain_range" in op.name()
    acts_unseen = not (compat.schema(op).returns or written or is_check)
    communicates = "c10d" in op.namespace
    return written, acts_unseen or communicates or torch.Tag.nondeterministic_seeded in op.tags


def _changed_by_operator(op: OpOverload, node: Node) -> Sequence[Hashable]:
    written, is_stateful = _effects_of(op)
    if not written and not is_stateful:
        return ()
    named = named_arguments(op, node.args, node.kwargs)
    is_idle = any(named.get(flag) is False for flag in ("train", "training", "use_input_stats"))
    if is_idle:
        written = [name for name in written if not name.startswith("running_")]
    draws = is_stateful and not is_idle and named.get("dropout_p") != 0
    return [*_nodes_in([named[name] for name in written]), *[_HIDDEN] * draws]


def _changed_by_module(module: nn.Module, node: Node) -> Sequence[Hashable]:
    if isinstance(module, GraphModule):
        return [*node.all_input_nodes, _HIDDEN] if _has_effects(module) else ()
    if not type(module).__module__.startswith("torch.nn."):
        return [*node.all_input_nodes, _HIDDEN]
    written = node.all_input_nodes if getattr(module, "inplace", False) else []
    may_draw = any(word in type(module).__name__ for word in ("Dropout", "RReLU"))
    has_state = may_draw or hasattr(module, "dropout") or any(True for _ in module.buffers())
    return [*written, *[_HIDDEN] * (module.training and has_state)]


def _changed_by_function(node: Node) -> Sequence[Hashable]:
    """A Python function or method has no schema, so this goes by torch's naming."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_operator = name.startswith("__") or node.target is getattr(operator, name, None)
    writes_first = name.strip("_") in _WRITING_OPERATORS if is_operator else name.endswith("_")
    changed: list[Hashable] = [*_nodes_in(node.kwargs.get("out"))]
    if writes_first or node.kwargs.get("inplace") or _is_given_inplace(node):
        changed += _nodes_in(node.args[:1]) or node.all_input_nodes
    if node.kwargs.get("training") is not False and not is_operator:
        if name in ("batch_norm", "instance_norm"):
            changed += node.all_input_nodes[1:]
        if _is_random(name):
            changed.append(_HIDDEN)
    if not changed and "assert" not in name and "check" not in name and node.is_impure():
        changed.append(_MODES)
    return changed


def _is_given_inplace(node: Node) -> bool:
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return bool(dict(zip(names, node.args, strict=False)).get("inplace"))


@cache
def _is_random(name: str) -> bool:
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, o) for o in getattr(packet, "overloads", list)()]
    return "dropout" in name or any(torch.Tag.nondeterministic_seeded in o.tags for o in overloads)


@cache
def _aliased_arguments(op: OpOverload) -> list[str]:
    arguments = compat.schema(op).arguments
    # These may return their input, and their schemas do not say so.
    is_silent = any(word in op.name() for word in ("dropout", "unsafe", "type_as"))
    return [
        a.name for index, a in enumerate(arguments) if a.alias_info or (is_silent and not index)
    ]


class _Storages:
    """Sets of results that may share memory. One with no example may share any input's."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        for node in nodes:
            leaves = compat.tree_leaves(example(node))
            tensors = [t for t in leaves if isinstance(t, torch.Tensor)]
            shared: list[Hashable] = [
                compat.storage_id(t) for t in tensors if t.layout == torch.strided
            ]
            if node.op == "get_attr":
                shared.append(("attribute", node.target))
            elif isinstance(node.target, OpOverload) and shared:
                # The examples of a reloaded graph, or of one traced on real tensors, share nothing.
                if aliased := _aliased_arguments(node.target):
                    named = named_arguments(node.target, node.args, node.kwargs)
                    shared += _nodes_in([named[name] for name in aliased])
            elif node.op in CALLS and (not shared or node.target is operator.getitem):
                shared += node.all_input_nodes
            for other in shared:
                self._parent[self.find(node)] = self.find(other)

    def find(self, key: Hashable) -> Hashable:
        parent = self._parent
        while (above := parent.get(key, key)) != key:
            parent[key] = parent.get(above, above)
            key = parent[key]
        return key
