"""The method that holds a trainer's forward."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Place:
    owner: object
    method: str
    models: Callable[[], list[nn.Module]] = list
    """Gives the modules that it uses, if they are not among its arguments."""


def is_instance(thing: object, module: str, name: str) -> bool:
    """Nothing is an instance of a class whose module has not been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(thing, kind)
