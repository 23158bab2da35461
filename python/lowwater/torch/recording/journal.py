"""Lets a refused step leave weights, buffers and generators as it found them."""

from collections.abc import Hashable

import torch
from torch import Tensor

from lowwater.torch import compat
from lowwater.torch.kernels import devices, execution

_SMALL_BYTES = 64 << 10


class Journal:
    def __init__(self) -> None:
        self._generators = [(torch.default_generator, torch.default_generator.clone_state())]
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def add_device(self, device: torch.device) -> None:
        generator = devices.default_generator(device)
        self._generators.append((generator, generator.clone_state()))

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
        for generator, start in self._generators:
            generator.set_state(start.get_state())
        self._copies = {}
