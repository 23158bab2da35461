"""Puts a job's weights, gradients and state where a division has them, and keeps them there."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lowwater.torch import compat
from lowwater.torch.job.division import Division
from lowwater.torch.job.holdings import Kind, can_stow, is_plain
from lowwater.torch.running.far_tensor import FarTensor, become
from lowwater.torch.running.stream import Stream


class Residence:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._far: set[tuple[Kind, int]] = set()
        self._ours: set[int] | None = None
        self._moves_weights = False
        self._hooks: list[RemovableHandle] = []

    def is_far(self, kind: Kind, weight: Tensor) -> bool:
        return (kind, id(weight)) in self._far

    def arrange(
        self, division: Division, models: Iterable[nn.Module], optimizers: Iterable[Optimizer]
    ) -> None:
        self.release()
        self.stream.window = division.window
        self._far = {(holding.kind, id(holding.weight)) for holding in division.far}
        self._moves_weights = any(holding.is_weight for holding in division.far)
        ours = self._ours = {
            id(h.weight) for h in division.holdings if h.is_weight and not h.is_shared
        }
        for module in (module for model in models for module in model.modules()):
            buffers = compat.own_state(module)[1]
            buffers |= {name: self._near(b) for name, b in buffers.items() if id(b) in ours}
        weights = [
            h for h in division.holdings if h.is_weight and isinstance(h.weight, nn.Parameter)
        ]
        # All that leaves goes before anything comes back.
        for is_far in (True, False):
            for optimizer in optimizers:
                self._place_state(optimizer, is_far, ours)
            for holding in weights:
                weight = holding.weight
                if self.is_far(holding.kind, weight) == is_far and id(weight) in ours:
                    placed = self._placed(weight, is_far, (id(weight), "weight"))
                    if placed is not weight:
                        become(weight, placed)
                if self.is_far(Kind.GRADIENT, weight) == is_far:
                    self._place_gradient(weight)
        for holding in division.far:
            if holding.kind is Kind.GRADIENT:
                hook = holding.weight.register_post_accumulate_grad_hook(self._place_gradient)
                self._hooks.append(hook)
        self.stream.flush()

    def release(self) -> None:
        """New gradients stay near."""
        while self._hooks:
            self._hooks.pop().remove()

    def stow_saved(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Torch would bring all of a saved state to the device at once."""
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        states = saved["state"] = dict(saved["state"])
        for number, weight in zip(numbers, weights, strict=False):
            if number in states and (self._ours is None or self.is_far(Kind.STATE, weight)):
                states[number] = state = dict(states[number])
                for key, held in state.items():
                    if isinstance(held, Tensor) and held.shape == weight.shape and can_stow(held):
                        state[key] = self._placed(held.to(weight.dtype), True, (id(weight), key))
        self.stream.flush()

    def _place_state(self, optimizer: Optimizer, is_far: bool, ours: set[int]) -> None:
        for group in optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for weight in (weight for weight in group["params"] if id(weight) in ours):
                state = optimizer.state.get(weight, {})
                for key, held in state.items():
                    if isinstance(held, Tensor) and (held.dim() or counts_on_device):
                        leaves = self.is_far(Kind.STATE, weight) and held.shape == weight.shape
                        if leaves == is_far:
                            state[key] = self._placed(held, is_far, (id(weight), key))

    @compat.never_traced
    def _place_gradient(self, weight: Tensor) -> None:
        gradient = weight.grad
        if gradient is not None and not gradient.requires_grad:
            is_far = self.is_far(Kind.GRADIENT, weight)
            weight.grad = self._placed(gradient, is_far, (id(weight), "gradient"))

    def _placed(self, tensor: Any, is_far: bool, name: Hashable) -> Any:
        with compat.without_dispatch_modes(), torch.no_grad():
            if isinstance(tensor, FarTensor):
                if is_far and tensor.stowed.stream is self.stream:
                    return tensor
                tensor = tensor.fetched()
            if not (is_far and can_stow(tensor)):
                return self._near(tensor)
            far = FarTensor.of(tensor, self.stream, name)
        self.stream.settle()
        return far

    def _near(self, tensor: Tensor) -> Tensor:
        """A model may start on the host, or in a mapped file that any one weight would keep."""
        is_own = not is_plain(tensor) or tensor.untyped_storage().resizable() or tensor.is_shared()
        return tensor.to(self.stream.device, copy=self._moves_weights and not is_own)
