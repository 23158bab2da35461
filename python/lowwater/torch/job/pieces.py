"""Runs an optimizer's own step on a few weights at a time, or on a part of one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowwater.torch import compat
from lowwater.torch.kernels import execution
from lowwater.torch.running.far_tensor import FarTensor, in_blocks, is_flat
from lowwater.torch.running.stream import Stowed, Stream


@dataclass(frozen=True)
class Share:
    """A weight of a group, or some of its elements."""

    group: int
    weight: Tensor
    elements: tuple[int, int] | None = None
    stream: Stream | None = None
    """Where its state is to live, unless that is near."""
    earlier: Mapping[Any, Any] | None = None
    """For a slice, the weight's state before the first."""
    homes: dict[Any, Tensor] = field(default_factory=dict)
    """Where its new state is going. A weight's slices share this, and the last hands it over."""


def divide(
    optimizer: Optimizer, shares: Sequence[tuple[Share, int]], room: int, may_slice: bool
) -> Iterator[list[Share]]:
    """Pieces that each take about `room` at most. With each weight come the bytes that it takes."""
    piece: list[Share] = []
    taken = 0
    for share, count in shares:
        # What is far moves beside the work on its neighbours only if they are apart.
        limit = min(room, share.stream.window) if share.stream else room
        if piece and taken + count > limit:
            yield piece
            piece, taken = [], 0
        weight = share.weight
        alike: list[Any] = [weight, weight.grad, *optimizer.state.get(weight, {}).values()]
        is_dense = _is_like(weight.grad, weight) and type(weight) in (
            nn.Parameter,
            Tensor,
            FarTensor,
        )
        can_slice = may_slice and is_dense and all(is_flat(t) for t in alike if _is_like(t, weight))
        if count > room and can_slice:
            yield from slices(optimizer, share, in_blocks(weight, weight.nbytes * limit // count))
        else:
            piece, taken = [*piece, share], taken + count
    if piece:
        yield piece


def slices(
    optimizer: Optimizer, share: Share, ranges: Iterable[tuple[int, int]]
) -> list[list[Share]]:
    earlier = dict(optimizer.state.get(share.weight, {}))
    return [[replace(share, elements=elements, earlier=earlier)] for elements in ranges]


def step_piece(optimizer: Optimizer, piece: Sequence[Share], run: Callable[[], object]) -> None:
    """Has `run` find only plain stand-ins for `piece` in the optimizer, and keeps what it does."""
    state, groups = optimizer.state, optimizer.param_groups
    members = [group["params"] for group in groups]
    stand_ins = [_stand_in(share) for share in piece]
    own: Any = defaultdict(dict)
    for share, stand_in in zip(piece, stand_ins, strict=True):
        earlier = state.get(share.weight, {}) if share.earlier is None else share.earlier
        own[stand_in] = {key: _near(held, share) for key, held in earlier.items()}
    gradients = [(w.grad, compat.version(w.grad)) for w in stand_ins if w.grad is not None]
    try:
        optimizer.state = own
        for number, group in enumerate(groups):
            group["params"] = [
                w for s, w in zip(piece, stand_ins, strict=True) if s.group == number
            ]
        run()
    finally:
        optimizer.state = state
        for group, weights in zip(groups, members, strict=True):
            group["params"] = weights

    # Room for new state comes first, so that a full disk leaves no weight half kept.
    for share, stand_in in zip(piece, stand_ins, strict=True):
        share.homes.update(_homes(state.get(share.weight, {}), own[stand_in], stand_in, share))
    for share, stand_in, (gradient, version) in zip(piece, stand_ins, gradients, strict=True):
        weight = share.weight
        if stand_in is not weight:
            _keep(weight, stand_in, share)
            compat.increment_version(weight)
            if isinstance(weight.grad, FarTensor) and compat.version(gradient) != version:
                _keep(weight.grad, gradient, share)
        for key, kept in share.homes.items():
            _keep(kept, own[stand_in][key], share)
        if own[stand_in] and (share.elements is None or share.elements[1] == weight.numel()):
            state[weight] = own[stand_in] | share.homes


def _is_like(thing: Any, weight: Tensor) -> bool:
    is_dense = isinstance(thing, Tensor) and thing.layout == torch.strided
    return is_dense and thing.shape == weight.shape


def _stand_in(share: Share) -> Tensor:
    weight = share.weight
    if not (share.elements or isinstance(weight.grad, FarTensor) or isinstance(weight, FarTensor)):
        return weight
    stand_in = nn.Parameter(_near(weight.detach(), share))
    vars(stand_in).update({k: v for k, v in vars(weight).items() if not isinstance(v, Stowed)})
    stand_in.grad = _near(weight.grad, share)
    return stand_in


def _near(held: Any, share: Share) -> Any:
    if share.elements is None:
        return held.fetched() if isinstance(held, FarTensor) else held
    if not _is_like(held, share.weight):
        # Each slice begins from the same count of steps.
        return held.clone() if isinstance(held, Tensor) else held
    start, stop = share.elements
    return held.elements(start, stop) if isinstance(held, FarTensor) else held.view(-1)[start:stop]


def _homes(
    kept: Mapping[Any, Any], made: Mapping[Any, Any], stand_in: Tensor, share: Share
) -> dict[Any, Tensor]:
    """The tensors that are to hold a stand-in's state, where its own will not do."""
    homes = {}
    for key, tensor in made.items():
        needs_home = _is_like(tensor, stand_in) and (share.stream or share.elements)
        if key in share.homes or not needs_home:
            continue
        like = share.weight if share.elements else tensor
        layout = (tensor.dtype, 0, tuple(like.shape), like.stride())
        count = execution.extent(like) * tensor.itemsize
        if isinstance(kept.get(key), Tensor if share.elements else FarTensor):
            homes[key] = kept[key]
        elif share.stream:
            homes[key] = FarTensor(Stowed(share.stream, (id(share.weight), key), count), layout)
        else:
            homes[key] = execution.on_storage(execution.empty_bytes(count, tensor.device), *layout)
    return homes


def _keep(kept: Tensor, made: Tensor, share: Share) -> None:
    start, stop = share.elements or (0, kept.numel())
    made = made.detach()
    if isinstance(kept, FarTensor):
        count = made.nbytes if share.elements else kept.stowed.count
        layout = (
            (kept.dtype, 0, made.shape, (1,))
            if share.elements
            else execution.layout_in_storage(kept)
        )
        if (execution.layout_in_storage(made), made.untyped_storage().nbytes()) != (layout, count):
            made = execution.on_storage(execution.empty_bytes(count, made.device), *layout).copy_(
                made
            )
        kept.stowed.store(made.untyped_storage(), start * kept.itemsize)
    else:
        own = kept.detach().view(-1)[start:stop] if share.elements else kept.detach()
        if own.data_ptr() != made.data_ptr():  # The optimizer has replaced it, not changed it.
            own.copy_(made)
