"""Reads what the user gave as `budget`."""

import numbers
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch

from lowwater import _core
from lowwater.torch.kernels import devices

CALLERS_SCALARS = 256
"""Bytes left for the caller's arithmetic on the loss, such as scaling it."""

# Adam's two moments. Optimizers make their state at their first step, after the budget is set.
_OPTIMIZER_COPIES = 2
# The rest is for fragmentation, and for what libraries allocate behind torch's back.
_AUTO_SHARE = 0.8
_FORMS = 'bytes, a size such as "2GiB", a percentage above 0 such as "25%", "min" or "auto"'


@dataclass(frozen=True)
class Budget:
    kind: Literal["bytes", "percent", "min", "auto", "one forward"]
    amount: float = 0

    @classmethod
    def parse(cls, given: object) -> "Budget":
        if given is None:
            return cls("one forward")
        if isinstance(given, str):
            return cls._parse_text(given)
        if isinstance(given, bool) or not isinstance(given, numbers.Real):
            raise TypeError(f"budget is a {type(given).__name__}; give {_FORMS}")
        if 0 < float(given) < 1:
            raise ValueError(
                f'budget={given} is less than a byte; for a share, write "{given:.0%}"'
            )
        if not 0 <= float(given) < 2**63:
            raise ValueError(f"budget={given} is not a number of bytes; give {_FORMS}")
        return cls("bytes", int(float(given)))

    @classmethod
    def _parse_text(cls, given: str) -> "Budget":
        text = given.strip().lower()
        if text == "min":
            return cls("min")
        if text == "auto":
            return cls("auto")
        with suppress(ValueError):
            if not text.endswith("%"):
                return cls("bytes", _core.parse_size(given))
            if 0 < (percent := float(text[:-1])) < 1e6:
                return cls("percent", percent)
        raise ValueError(f"cannot read budget={given!r}; give {_FORMS}")


def automatic_bytes(device: torch.device, trained: Iterable[torch.Tensor], held: int = 0) -> int:
    """The free memory, less the gradients and optimizer state that `trained` will still need."""
    weights = {id(weight): weight for weight in trained if weight.device == device}.values()
    to_come = sum(w.nbytes * (_OPTIMIZER_COPIES + (w.grad is None)) for w in weights)
    return max(0, int((devices.free_bytes(device) + held - to_come) * _AUTO_SHARE))
