"""Make a neural network fit the memory it has."""

from typing import TYPE_CHECKING, Any

from lowwater.errors import BudgetError, CaptureError
from lowwater.plan import Checkpoint, Plan, Point, Report

if TYPE_CHECKING:
    from lowwater import cluster
    from lowwater.session import Session
    from lowwater.torch import fit, plan_of, segment

__all__ = [
    "BudgetError",
    "CaptureError",
    "Checkpoint",
    "Plan",
    "Point",
    "Report",
    "Session",
    "cluster",
    "fit",
    "plan_of",
    "segment",
    "within",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and the command does not need it.
    if name in ("fit", "plan_of", "segment", "within"):
        import lowwater.torch

        return getattr(lowwater.torch, name)
    if name == "__version__":
        from importlib.metadata import version

        return version("lowwater")
    if name == "Session":
        from lowwater.session import Session

        return Session
    if name == "cluster":
        import lowwater.cluster

        return lowwater.cluster
    raise AttributeError(f"module 'lowwater' has no attribute {name!r}")
