"""Warns when a fitted module is trained without being called, as some trainers do."""

import warnings
import weakref

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from lowwater.torch.recording import scope


def watch(module: nn.Module) -> None:
    """Looks at the first gradient that reaches the module, and then no more."""
    weights = [w for w in module.parameters() if w.requires_grad and not nn.parameter.is_lazy(w)]
    scopes, name = scope.opened(), type(module).__name__
    alive = weakref.ref(module)
    handles: list[RemovableHandle] = []

    @unserializable_hook
    def on_gradient(_gradient: Tensor) -> None:
        is_first = bool(handles)
        while handles:
            handles.pop().remove()
        if is_first and alive() is not None and scope.opened() == scopes:
            warnings.warn(
                f"Gradients reach the fitted {name}, but its forward was never called, so its"
                " budget does not hold. If a trainer calls its parts, use lowwater.fit(trainer,"
                " budget). Otherwise put the step in `with lowwater.within(budget):`.",
                stacklevel=1,
            )

    handles += [weight.register_hook(on_gradient) for weight in weights]
