"""Saves a tensor subclass, such as DTensor, by the plain tensors inside it."""

from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.kernels import subclasses


class SavedSubclass:
    def __init__(self, recorder: _core.Recorder, tensor: Tensor) -> None:
        self.recorder = recorder
        self._wrapping = subclasses.wrapping_of(tensor)
        # A jagged tensor is known by the very object that holds its offsets.
        self._parts = [
            recorder.save(part) if part.is_floating_point() or part.is_complex() else part
            for part in subclasses.unwrap(tensor)
        ]
        self._version = Version(tensor)

    def fetch(self) -> Tensor:
        self._version.check()
        parts = (p.fetch() if isinstance(p, _core.Saved) else p for p in self._parts)
        return subclasses.wrap(self._wrapping, parts)


class Version:
    """Checks that a subclass instance was not changed in place, and holds none of its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._watcher, self._known = compat.version_watcher(tensor), compat.version(tensor)
        self._what = f"the {tensor.dtype} tensor of shape {list(tensor.shape)}"

    def check(self) -> None:
        if (now := compat.version(self._watcher)) != self._known:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an"
                f" inplace operation: {self._what} is at version {now}; expected version"
                f" {self._known} instead."
            )
