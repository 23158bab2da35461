"""Finds the user's module and line behind a node."""

import re

import torch

from lowwater.torch.running.lines import LIBRARIES, OURS, running_line
from lowwater.torch.trace import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# Dynamo spells `layer1.0` as `L['model']._modules['layer1']._modules['0']`, among other ways.
_ROOT = re.compile(r"^(L\['args'\]\[\d+\]|L\['kwargs'\]\['\w+'\]|[LG]\['\w+'\])(\.__self__)?")
_NAME = re.compile(r"\w+")


def of_node(node: torch.fx.Node) -> Origin | None:
    frames = _FRAME.findall(node.stack_trace or "")
    if not frames:
        return None
    theirs = [frame for frame in frames if not frame[0].startswith(LIBRARIES)]
    theirs = theirs or [frame for frame in frames if not frame[0].startswith(OURS)]
    module = ""
    for path, _ in list(node.meta.get("nn_module_stack", {}).values())[-1:]:
        names = _NAME.findall(_ROOT.sub("", path))
        module = ".".join(name for name in names if name != "_modules")
    return Origin(module, ":".join(theirs[-1]) if theirs else running_line())
