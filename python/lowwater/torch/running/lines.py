"""Finds the user's line behind a running call."""

import os
import sys
import traceback
from pathlib import Path

import torch

OURS = f"{Path(__file__).parents[1]}{os.sep}"
LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", OURS, "<")


def running_line() -> str:
    """The innermost line on the stack that is neither torch's nor ours."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}"
    return ""
