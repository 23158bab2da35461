"""What a job holds beside its step, and which of that may live far."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowwater.torch import compat
from lowwater.torch.job.trial import Habits, kind_of
from lowwater.torch.kernels import devices, subclasses
from lowwater.torch.running.far_tensor import FarTensor

# Less is not worth a transfer.
_LEAST_BYTES = 64 << 10


class Kind(Enum):
    """In the order that they leave. State is moved least often, and trained weights most."""

    STATE = "state"
    GRADIENT = "gradients"
    FROZEN = "frozen weights"
    TRAINED = "trained weights"


@dataclass(frozen=True, eq=False)
class Holding:
    kind: Kind
    weight: Tensor
    bytes: int
    can_leave: bool
    is_shared: bool = False
    """Another weight lies on its storage."""

    @property
    def is_weight(self) -> bool:
        return self.kind in (Kind.FROZEN, Kind.TRAINED)


def holdings_of(
    models: Iterable[nn.Module], optimizers: Mapping[Optimizer, Habits], device: torch.device
) -> list[Holding]:
    """With the gradients and the state that are still to come, in the order that they leave."""
    state: dict[Tensor, tuple[float, float]] = {}
    for optimizer, habits in optimizers.items():
        for number, group in enumerate(optimizer.param_groups):
            state |= {w: habits.state.get(kind_of(number, w), (0, 0)) for w in group["params"]}
    models = list(models)
    buffers = {buffer: None for model in models for buffer in model.buffers()}
    weights = dict.fromkeys([*(w for model in models for w in model.parameters()), *state])
    # A model that is all on the host is to move. Otherwise what is elsewhere is there on purpose.
    if not all(weight.is_cpu for weight in weights):
        buffers, weights = (
            {t: None for t in ts if t.device == device} for ts in (buffers, weights)
        )
    sharers = Counter(compat.storage_id(t) for t in (*buffers, *weights) if is_plain(t))
    found = [Holding(Kind.FROZEN, b, held_bytes(b, device), False) for b in buffers]
    # Data parallelism keeps its own references to the weights, and buckets for their gradients.
    is_parallel = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_parallel = is_parallel and torch.distributed.get_world_size() > 1
    for weight in weights:
        is_shared = is_plain(weight) and sharers[compat.storage_id(weight)] > 1
        count, can_leave = held_bytes(weight, device), can_stow(weight)
        kind = Kind.TRAINED if weight.requires_grad else Kind.FROZEN
        found.append(
            Holding(kind, weight, count, can_leave and not (is_parallel or is_shared), is_shared)
        )
        if weight.requires_grad:
            alike, others = state.get(weight, (0, 0))
            found.append(Holding(Kind.GRADIENT, weight, count, can_leave))
            found.append(Holding(Kind.STATE, weight, int(alike * count), can_leave))
            found.append(Holding(Kind.STATE, weight, int(others * count), False))
            if is_parallel and type(weight) is nn.Parameter:
                found.append(Holding(Kind.GRADIENT, weight, count, False))
    order = list(Kind)
    return sorted((h for h in found if h.bytes), key=lambda h: (order.index(h.kind), h.bytes))


def held_bytes(tensor: Tensor, device: torch.device) -> int:
    """Of a sharded tensor, this rank's part."""
    if nn.parameter.is_lazy(tensor):
        return 0
    parts = (
        part.coalesce().values() if part.is_sparse else part for part in subclasses.unwrap(tensor)
    )
    return sum(devices.allocated_bytes(part.numel() * part.itemsize, device) for part in parts)


def is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_quantized)


def can_stow(tensor: Tensor) -> bool:
    """Whether it is a plain tensor that fills its storage, or is far already."""
    if isinstance(tensor, FarTensor):
        return True
    return is_plain(tensor) and _LEAST_BYTES <= tensor.nbytes == tensor.untyped_storage().nbytes()
