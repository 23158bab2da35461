"""Finds the user's module behind a running call."""

import sys
from collections.abc import Sequence
from types import FrameType

from torch import nn

from lowwater.torch import compat


class ModuleNames:
    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._unnamed = list(models)
        self._names: dict[int, str] = {}

    def running(self) -> str:
        """The path of the innermost module on the stack, within a model or else the outermost."""
        modules = []
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is compat.MODULE_CALL:
                modules.append(frame.f_locals["self"])
                if not self._unnamed and id(modules[0]) in self._names:
                    break
            frame = frame.f_back
        if not modules:
            return ""
        if id(modules[0]) not in self._names:
            for model in (*self._unnamed, modules[-1]):
                self._names = {id(m): name for name, m in model.named_modules()} | self._names
            self._unnamed = []
        return self._names.setdefault(id(modules[0]), type(modules[0]).__name__)
