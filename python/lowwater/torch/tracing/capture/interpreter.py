"""Runs a graph from Dynamo under the recorder."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from lowwater.torch import compat
from lowwater.torch.tracing.capture import origins
from lowwater.torch.tracing.capture.recorder import Recorder, UntraceableError


class Interpreter(fx.Interpreter):
    """Runs a graph, telling the recorder where in the user's model each call comes from."""

    def __init__(self, graph: fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.recorder = recorder

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        except Exception:
            self._leave_contexts()
            raise

    def _leave_contexts(self) -> None:
        """Autocast and its kin are entered and left by nodes, so the rest of those must run."""
        nodes = list(self.graph.nodes)
        for node in nodes[nodes.index(self._running) + 1 :]:
            has_tensors = any(
                isinstance(n.meta.get("example_value"), Tensor)
                for n in (node, *node.all_input_nodes)
            )
            if node.op == "call_function" and not has_tensors:
                with suppress(Exception):  # It may depend on the node that failed.
                    self.env[node] = super().run_node(node)

    def run_node(self, n: fx.Node) -> Any:
        recorder, self._running = self.recorder, n
        origin = recorder.origin = origins.of_node(n) or recorder.origin
        first = compat.next_sequence_number()
        result = super().run_node(n)
        for number in range(first, compat.next_sequence_number()):
            recorder.origins.setdefault(number, origin)
        return result

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "item" and not isinstance(args[0], Tensor):
            return args[0]  # A float that `Region` has unwrapped.
        _refuse_offsets(target, args, kwargs)
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if compat.is_inlined_wrapper(target):
            return Interpreter(args[0], self.recorder).run(*args[1:])
        _refuse_offsets(getattr(target, "__name__", ""), args, kwargs)
        result = super().call_function(target, args, kwargs)
        if target is torch.nn.functional.one_hot:  # On fake tensors it checks nothing.
            compat.assert_later((result.sum(-1) == 1).all(), "one_hot: a class is out of range")
        return result


def _refuse_offsets(name: str, args: Any, kwargs: Any) -> None:
    """A traced input begins where its storage does, and the real one may not."""
    has_offset = len(args) > 3 or "storage_offset" in kwargs
    if name == "storage_offset" or (name.startswith("as_strided") and has_offset):
        raise UntraceableError("it depends on where a tensor lies in its storage")
