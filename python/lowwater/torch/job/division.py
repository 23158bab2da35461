"""Divides a total among the step, the window for transfers, and what stays near."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowwater.plan import show_bytes
from lowwater.torch.job.holdings import Holding, Kind

# The window has room for this many of the largest far tensor, within this share of the total.
_WINDOW_TENSORS, _WINDOW_SHARE = 4, 16
# A step whose needs are unknown leaves this share of the total, at most, to what could be far.
_FIRST_SHARE = 4
# Inputs may double, within this share of the total, before the budget has to change.
_GROWTH_SHARE = 64


@dataclass(frozen=True)
class Wants:
    """The bytes that a step is to get."""

    least: int
    """Weights leave to make this much room."""
    ample: int
    """Gradients and state leave to make this much."""


@dataclass(frozen=True)
class Division:
    total: int
    holdings: Sequence[Holding]
    inputs: int = 0
    outliving: int = 0
    """What a step leaves behind."""
    far: Sequence[Holding] = ()

    @property
    def beside(self) -> int:
        return self.inputs + min(self.inputs, self.total // _GROWTH_SHARE) + self.outliving

    @property
    def far_bytes(self) -> int:
        return sum(holding.bytes for holding in self.far)

    @property
    def window(self) -> int:
        return self._window(max((holding.bytes for holding in self.far), default=0))

    @property
    def step_bytes(self) -> int:
        near = sum(holding.bytes for holding in self.holdings) - self.far_bytes
        return self.total - self.beside - near - self.window

    def _window(self, largest: int) -> int:
        return min(_WINDOW_TENSORS * largest, self.total // _WINDOW_SHARE)

    def first_wants(self, least: int) -> Wants:
        """For a step whose needs are not known, beyond `least`."""
        movable = sum(holding.bytes for holding in self.holdings if holding.can_leave)
        most = replace(self, far=()).step_bytes + movable - self.total // _FIRST_SHARE
        return Wants(max(least, most), 0)

    def meeting(self, wants: Wants, capacity: int) -> "Division":
        """With as much far as `wants` needs and `capacity` holds."""
        room, sent, largest = replace(self, far=()).step_bytes, 0, 0
        far = []
        for holding in (holding for holding in self.holdings if holding.can_leave):
            wanted = wants.least if holding.is_weight else max(wants.least, wants.ample)
            is_enough = room + sent - self._window(largest) >= wanted
            if is_enough or sent + holding.bytes > capacity:
                break
            far.append(holding)
            sent, largest = sent + holding.bytes, max(largest, holding.bytes)
        return replace(self, far=far)

    def least_total(self, step_bytes: int, capacity: int) -> int:
        """A total that gives a first step this much."""
        tried = replace(self, total=step_bytes)
        while (lack := step_bytes - tried.meeting(tried.first_wants(0), capacity).step_bytes) > 0:
            tried = replace(tried, total=tried.total + max(lack, tried.total // 256))
        return tried.total

    def __str__(self) -> str:
        def part(kind: Kind) -> str:
            count = sum(holding.bytes for holding in self.holdings if holding.kind is kind)
            far = sum(holding.bytes for holding in self.far if holding.kind is kind)
            where = "far" if far == count else f"of which {show_bytes(far)} far" if far else "near"
            return f"{kind.value} {show_bytes(count)}, {where}" * bool(count)

        parts = [*map(part, reversed(Kind)), f"the step {show_bytes(max(self.step_bytes, 0))}"]
        parts.append(f"transfers {show_bytes(self.window)}" * bool(self.far))
        return f"total {show_bytes(self.total)}: " + "; ".join(filter(None, parts))
