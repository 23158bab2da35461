"""Lets a refused step leave weights, buffers and generators as it found them."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowwater.torch import compat
from lowwater.torch.kernels import devices, execution

_SMALL_BYTES = 64 << 10


class Journal:
    def __init__(self) -> None:
        self._generators = [(torch.default_generator, torch.default_generator.clone_state())]
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._buffers: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._data: list[tuple[Tensor, Tensor]] = []

    def add_device(self, device: torch.device) -> None:
        generator = devices.default_generator(device)
        self._generators.append((generator, generator.clone_state()))

    def watch(self, models: Iterable[nn.Module]) -> None:
        """Assigning to a buffer, or to a weight's `data`, is no call that we would see."""
        for module in (module for model in models for module in model.modules()):
            weights, buffers = compat.own_state(module)
            self._buffers.append((buffers, dict(buffers)))
            state = (*weights.values(), *buffers.values())
            self._data += [(t, t.data) for t in state if type(t) in (Tensor, nn.Parameter)]

    def before_change(self, tensor: Tensor, is_known_to_fit: bool) -> None:
        """A large copy counts against the budget, so it is made only while a refusal is likely."""
        if (is_known_to_fit and tensor.nbytes > _SMALL_BYTES) or not execution.is_allocated(tensor):
            return
        place = (compat.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
        if place not in self._copies:
            alias = compat.make_subclass(Tensor, tensor)
            self._copies[place] = alias, alias.clone()

    def roll_back(self) -> None:
        for tensor, copy in reversed(self._copies.values()):
            if execution.is_allocated(tensor):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(copy)
        for buffers, before in self._buffers:
            buffers.update(before)
        for tensor, data in self._data:
            if tensor.layout == torch.strided and not tensor.is_set_to(data):
                tensor.data = data
        for generator, start in self._generators:
            generator.set_state(start.get_state())
        self._copies, self._buffers, self._data = {}, [], []
