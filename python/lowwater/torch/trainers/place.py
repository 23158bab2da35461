"""The method that holds a trainer's forward."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import nn

from lowwater.torch.recording.scope import Scope

Around = Callable[[Scope, int], AbstractContextManager[None]]


@dataclass(frozen=True)
class Place:
    owner: object
    method: str
    models: Callable[[], list[nn.Module]] = list
    """Gives the modules that it uses, if they are not among its arguments."""
    around: Around | None = None
    """Is entered around each call, with the scope and the most elements of any input."""


def is_instance(thing: object, module: str, name: str) -> bool:
    """Nothing is an instance of a class whose module has not been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(thing, kind)
