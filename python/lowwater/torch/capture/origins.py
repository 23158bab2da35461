"""Finds the user's module and line behind a node or a running call."""

import os
import re
import sys
import traceback
from pathlib import Path

import torch

from lowwater.torch.trace import Origin

_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", _OURS, "<")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# Dynamo spells `layer1.0` as `L['model']._modules['layer1']._modules['0']`, among other ways.
_ROOT = re.compile(r"^(L\['args'\]\[\d+\]|L\['kwargs'\]\['\w+'\]|[LG]\['\w+'\])(\.__self__)?")
_NAME = re.compile(r"\w+")


def of_node(node: torch.fx.Node) -> Origin | None:
    frames = _FRAME.findall(node.stack_trace or "")
    if not frames:
        return None
    theirs = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    theirs = theirs or [frame for frame in frames if not frame[0].startswith(_OURS)]
    module = ""
    for path, _ in list(node.meta.get("nn_module_stack", {}).values())[-1:]:
        names = _NAME.findall(_ROOT.sub("", path))
        module = ".".join(name for name in names if name != "_modules")
    return Origin(module, ":".join(theirs[-1]) if theirs else running_line())


def running_line() -> str:
    """The innermost line on the stack that is neither torch's nor ours."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}"
    return ""
