"""Replacements for names inside torch, which stay only while some thread needs them."""

import threading
from collections.abc import Callable
from functools import cache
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


@cache
def mend_matrix_rank() -> torch.library.Library:
    """Under any dispatch mode, torch's own leaves its `out` as it was. The mend lasts."""
    library, packet = torch.library.Library("aten", "IMPL"), torch.ops.aten.linalg_matrix_rank

    def rank_into(*args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        found = packet(*args, **kwargs)
        return out.resize_(found.shape).copy_(found)

    for name in (name for name in packet.overloads() if "out" in name):
        library.impl(getattr(packet, name), rank_into, "PythonTLSSnapshot")
    return library


class Patches:
    """They are global, so they stay from the first user's entry to the last one's exit."""

    def __init__(self, *patches: Patch) -> None:
        self._patches, self._lock = patches, threading.RLock()
        self._users: set[object] = set()
        self._originals: list[tuple[Any, str, Any]] = []

    def enter(self, user: object) -> None:
        with self._lock:
            self._users.add(user)
            for owner, name, replace in self._patches[len(self._originals) :]:
                self._originals.append((owner, name, getattr(owner, name)))
                setattr(owner, name, replace(getattr(owner, name)))

    def leave(self, user: object) -> None:
        """It may be called again, or after an `enter` that was interrupted."""
        with self._lock:
            self._users.discard(user)
            while self._originals and not self._users:
                setattr(*self._originals[-1])
                self._originals.pop()
