"""The method that holds a trainer's forward."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lowwater.torch.recording.scope import Scope

Around = Callable[[Scope, int], AbstractContextManager[None]]


@dataclass(frozen=True)
class Place:
    owner: object
    method: str
    setting_up: str
    """The owner's method that makes the optimizers."""
    optimizers: Callable[[], list[Optimizer]]
    models: Callable[[], list[nn.Module]] = list
    """Gives the modules that it uses, if they are not among its arguments."""
    around: Around | None = None
    """Is entered around each call, with the scope and the most elements of any input."""

    def watch_optimizers(self, adopt: Callable[[list[Optimizer]], None]) -> None:
        """`adopt` gets them as they are made, before the trainer takes hold of their steps."""
        set_up = getattr(self.owner, self.setting_up)
        set_up = vars(set_up).get("unwatched", set_up)

        @wraps(set_up)
        def watched(*args: Any, **kwargs: Any) -> Any:
            made = set_up(*args, **kwargs)
            adopt(self.optimizers())
            return made

        vars(watched)["unwatched"] = set_up
        setattr(self.owner, self.setting_up, watched)


def is_instance(thing: object, module: str, name: str) -> bool:
    """Nothing is an instance of a class whose module has not been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(thing, kind)
