"""Lowwater's back end for Dynamo. It knows no budget, so every fitted step can share its traces."""

import threading
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from lowwater.torch import compat
from lowwater.torch.compat import dynamo
from lowwater.torch.kernels import devices
from lowwater.torch.tracing.capture.recorder import UntraceableError
from lowwater.torch.tracing.capture.template import REMEMBERED_SIZES, Template, sizes_among

ENTRY_NAME = "fitted_step"
"""How the name of the function that calls a step begins."""


class Step(Protocol):
    """One call of a fitted step, which runs the graphs that Dynamo finds in it."""

    def run_region(self, region: "Region", args: Sequence[Any]) -> Sequence[Any]: ...


class _Running(threading.local):
    step: Step | None = None


_running = _Running()


@contextmanager
def running(step: Step, arguments: Any) -> Iterator[None]:
    # Token ids and their masks often change length, and Dynamo would then trace all over again.
    tensors = (leaf for leaf in compat.tree_leaves(arguments) if isinstance(leaf, Tensor))
    tokens = [
        t for t in tensors if t.dim() == 2 and t.dtype in (torch.int64, torch.int32, torch.bool)
    ]
    _running.step = step
    try:
        with ExitStack() as hints:
            for tensor in tokens:
                hints.enter_context(dynamo.last_size_varies(tensor))
            yield
    finally:
        _running.step = None


class Region:
    """One graph from Dynamo, and the templates traced from it."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self.graph = graph
        is_entry = dynamo.compiling_code().co_name.startswith(ENTRY_NAME)
        self.is_whole_step = is_entry and not dynamo.ends_at_a_break(graph)
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._examples = [node.meta.get("example_value") for node in placeholders]
        self._floats = {i for i, node in enumerate(placeholders) if dynamo.is_wrapped_float(node)}
        self._templates: dict[Hashable, deque[Template]] = {}
        self._faults: dict[Hashable, str] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        assert _running.step is not None
        return _running.step.run_region(self, args)

    def unwrapped(self, args: Sequence[Any]) -> Sequence[Any]:
        """`args`, with each Python float a float again."""
        return [arg.item() if i in self._floats else arg for i, arg in enumerate(args)]

    def template(self, args: Sequence[Any]) -> Template:
        """A template that is right for `args`. Raises `UntraceableError` if there can be none."""
        with dynamo.compile_lock:
            return self._template(args)

    def _template(self, args: Sequence[Any]) -> Template:
        # Dynamo's guards leave these out, since its own graph does not depend on them.
        leaves = tuple(arg.is_leaf for arg in args if isinstance(arg, Tensor))
        key = (leaves, torch.is_grad_enabled(), devices.tracing_settings())
        sizes = sizes_among(args)
        templates = self._templates.setdefault(key, deque(maxlen=REMEMBERED_SIZES))
        for template in templates:
            if template.admits(sizes):
                return template
        if key in self._faults:
            raise UntraceableError(self._faults[key])
        # Concrete sizes trace faster, and many graphs only ever see one.
        if sizes and templates and (key, "symbolic") not in self._faults:
            try:
                templates.append(_traced(self.graph, args, self._examples))
                return templates[-1]
            except UntraceableError as error:  # Some of ATen takes only concrete sizes.
                self._faults[key, "symbolic"] = str(error)
        try:
            templates.append(_traced(self.graph, args, None))
        except UntraceableError as error:
            self._faults[key] = str(error)
            raise
        return templates[-1]


def _traced(graph: fx.GraphModule, args: Sequence[Any], examples: Sequence[Any] | None) -> Template:
    template = Template(graph, args, examples)
    template.backward(template.likely_used)  # So that a fault shows before the forward runs.
    return template


def backend(graph: fx.GraphModule, _examples: Sequence[Any]) -> Region:
    return Region(graph)
