"""The places where torch must tell an open scope of something that is not a kernel call."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.compat import patches
from lowwater.torch.recording.checkpoints import Checkpoint
from lowwater.torch.recording.deferring import slicer
from lowwater.torch.recording.rehearsal import Seed
from lowwater.torch.recording.step import Step


class Listener(Protocol):
    step: Step

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def run_backward(self, seeds: Sequence[Seed], run: Callable[[], Any]) -> Any: ...

    def without_hooks(self) -> AbstractContextManager[None]: ...


class _Thread(threading.local):
    scope: Listener | None = None
    is_optimizing = False


thread = _Thread()


def _recording() -> Listener | None:
    return thread.scope if thread.scope is not None and thread.scope.step.is_recording else None


def _backward(engine: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    scope, creates_graph = _recording(), kwargs.get("create_graph", any(args[2:3]))
    # What makes a graph is part of the forward.
    if scope is None or creates_graph:
        return engine(roots, *args, **kwargs)
    seeds: list[Seed] = []
    for root, gradient in zip(roots, args[0] if args else kwargs["grad_tensors"], strict=False):
        node = root.grad_fn if isinstance(root, Tensor) else root.node
        seeds += [(node, root.output_nr, gradient)] * (node is not None)
    return scope.run_backward(seeds, lambda: engine(roots, *args, **kwargs))


def _checkpoint_hooks(make_hooks: Callable[[Any], Any], frame: Any) -> Any:
    scope, hooks = _recording(), make_hooks(frame)
    packer = compat.innermost_packer()
    if scope is None or compat.running_node() or not isinstance(packer, Step | Checkpoint):
        return hooks
    return Checkpoint(scope.step, hooks)


def _forbidding_hooks(forbid: Callable[[str], Any]) -> Callable[[str], Any]:
    """`torch.func.grad` refuses to run under any hooks for saved tensors."""

    @contextmanager
    def all_but_ours(scope: Listener, message: str) -> Iterator[None]:
        with scope.without_hooks(), forbid(message):
            yield

    def choose(message: str) -> Any:
        if torch.compiler.is_compiling() or thread.scope is None:
            return forbid(message)
        return all_but_ours(thread.scope, message)

    return choose


while_open = patches.Patches(
    (*patches.BACKWARD, lambda engine: partial(_core.untraced, _backward, engine)),
    (*patches.CHECKPOINT_HOOKS, lambda make: partial(_core.untraced, _checkpoint_hooks, make)),
    (*patches.FORBIDDING_HOOKS, _forbidding_hooks),
)


def _before_optimizer(_optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An optimizer's state and temporaries are outside the budget, but its closure is not."""
    if torch.compiler.is_compiling():
        return None
    if compat.running_node() is None:
        slicer.before_weights_change()
    if (scope := _recording()) is None:
        return None
    scope.pause()
    thread.is_optimizing = True

    def recorded(arg: Any) -> Any:
        def closure() -> Any:
            scope.resume()
            try:
                return arg()
            finally:
                scope.pause()

        return closure if callable(arg) else arg

    return tuple(map(recorded, args)), {name: recorded(arg) for name, arg in kwargs.items()}


def _after_optimizer(*_: Any) -> None:
    if not torch.compiler.is_compiling() and thread.is_optimizing:
        thread.is_optimizing = False
        if thread.scope is not None:
            thread.scope.resume()


def watch_optimizers() -> None:
    optimizers.register_optimizer_step_pre_hook(_before_optimizer)
    optimizers.register_optimizer_step_post_hook(_after_optimizer)
