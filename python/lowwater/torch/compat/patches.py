"""Replacements for names inside torch, which stay only while some thread needs them."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

Patch = tuple[Any, str, Callable[[Any], Any]]
"""An owner, the name of one of its attributes, and what makes the replacement of that."""

BACKWARD = torch.autograd, "_engine_run_backward"
"""What `backward` and `grad` call."""
CHECKPOINT_HOOKS = torch.utils.checkpoint, "_checkpoint_hook"
"""Makes the hooks that a checkpoint which is not reentrant enters."""
FORBIDDING_HOOKS = torch.autograd.graph, "disable_saved_tensors_hooks"


class Patches:
    """They are global, so they stay from the first thread's entry to the last one's exit."""

    def __init__(self, *patches: Patch) -> None:
        self._patches, self._lock, self._users = patches, threading.RLock(), 0
        self._originals: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for owner, name, replace in self._patches if self._users == 1 else ():
                self._originals.append((owner, name, getattr(owner, name)))
                setattr(owner, name, replace(getattr(owner, name)))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._originals and not self._users:
                setattr(*self._originals.pop())
