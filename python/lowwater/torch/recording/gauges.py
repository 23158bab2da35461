"""Reads the allocator of a device, where nothing can stand in front of it as on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowwater.torch import compat
from lowwater.torch.kernels import devices
from lowwater.torch.planning.limit import Limit
from lowwater.torch.running import stream
from lowwater.torch.trace import leaves, map_leaves

# Cached blocks that are a little too large, and whatever comes between two readings.
_MARGIN_SHARE = 32


class Gauge:
    """Gives the bytes that are live for a step, and all that the device has ever allocated."""

    def __init__(self, device: torch.device, limit: Limit) -> None:
        self.device = device
        budget = limit.bytes or limit.granted
        devices.limit_fragments(device, budget)
        self.margin = budget // _MARGIN_SHARE
        """It is counted as live, and the step may use it up."""
        self._added = self.margin + (limit.library_bytes or 0)
        self._outside, self._earlier = self._read()
        self._paused_at: tuple[int, int] | None = None

    def __call__(self) -> tuple[int, int]:
        live, total = self._paused_at or self._read()
        self._outside = min(self._outside, live)
        return live - self._outside + self._added, total - self._earlier

    def _read(self) -> tuple[int, int]:
        live, total = devices.allocator_counters(self.device)
        return live - stream.window_use(self.device), total

    def pause(self) -> None:
        """What is allocated until `resume` is not the step's."""
        self._paused_at = self._paused_at or self._read()

    def resume(self) -> None:
        if self._paused_at is not None:
            live, total = self._read()
            self._outside += live - self._paused_at[0]
            self._earlier += total - self._paused_at[1]
            self._paused_at = None

    def discharge(self, gradient: Tensor) -> None:
        self._outside += gradient.untyped_storage().nbytes() if type(gradient) is Tensor else 0


def estimate(op: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> int:
    """Room for a call that no plan knows: its results, and as much again for a workspace."""

    def without_data(arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta")
        return torch.device("meta") if isinstance(arg, torch.device) else arg

    try:
        if getattr(op, "namespace", "") != "aten":
            raise NotImplementedError
        with compat.without_dispatch_modes():
            named = {name: map_leaves(arg, without_data) for name, arg in (kwargs or {}).items()}
            sized = op(*map_leaves(args, without_data), **named)
    except (RuntimeError, TypeError):  # Its size depends on data, or it is not torch's to foresee.
        sized = args
    tensors = (t for t in leaves(sized) if isinstance(t, Tensor) and t.layout == torch.strided)
    return 2 * sum(tensor.nbytes for tensor in tensors)
