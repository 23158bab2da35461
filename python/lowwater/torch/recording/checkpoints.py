"""Takes over from a user's `checkpoint`, unless only running its Python again can free its memory.

Inside one, each tensor is saved both ways. When it ends we know whether the recorder can repeat
all its calls, and the other way is dropped.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.recording.step import Step


class _Packed:
    def __init__(self, recorder: Step, ours: Any, theirs: Callable[[], Tensor]) -> None:
        self.recorder: Step | None = recorder
        self.ours = ours
        self.theirs: Callable[[], Tensor] | None = theirs

    def fetch(self) -> Tensor:
        if self.ours is None and self.theirs is not None:
            return self.theirs()
        return _core.unpack(self.ours)


class Checkpoint:
    """Stands in for the hooks with which `checkpoint` saves nothing."""

    def __init__(self, step: Step, hooks: Any) -> None:
        self._step, self._hooks = step, hooks
        self._packed: list[_Packed] = []
        self._first_call = 0

    def __enter__(self) -> None:
        self._first_call = self._step.calls
        compat.push_saved_tensor_hooks(self.pack, _core.unpack)

    def pack(self, tensor: Tensor) -> _Packed:
        holder, unpack = self._hooks.pack_hook(tensor), self._hooks.unpack_hook
        self._packed.append(_Packed(self._step, self._step.pack(tensor), lambda: unpack(holder)))
        return self._packed[-1]

    def __exit__(self, *_: object) -> None:
        compat.pop_saved_tensor_hooks()
        step = self._step
        is_ours = step.can_repeat_since(self._first_call)
        for packed in self._packed:
            if is_ours:
                packed.theirs = None
            else:
                packed.ours = packed.recorder = None
        if not is_ours:
            step.never_repeat_since(self._first_call)
        # Autograd keeps `pack`, and so this object, for as long as anything is saved.
        self._packed = []
        del self._hooks, self._step
