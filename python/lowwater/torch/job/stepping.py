"""Takes over an optimizer's step, and runs it within the room that a division leaves."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from lowwater.torch import compat
from lowwater.torch.job import pieces
from lowwater.torch.job.division import Division
from lowwater.torch.job.holdings import Kind, held_bytes
from lowwater.torch.job.pieces import Share
from lowwater.torch.job.residence import Residence
from lowwater.torch.job.trial import Habits
from lowwater.torch.running.far_tensor import FarTensor
from lowwater.torch.running.places import BLOCK_BYTES

# The smallest slice has a block of elements, in some eight tensors of float32.
_LEAST_SLICE_ROOM = 32 * BLOCK_BYTES


class Owner(Protocol):
    def step(self, optimizer: Optimizer, run: Callable[[], object]) -> None: ...

    def before_loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> None: ...

    def release(self) -> None: ...


_owners: "weakref.WeakKeyDictionary[Optimizer, weakref.ref[Owner]]" = weakref.WeakKeyDictionary()


def take_over(optimizer: Optimizer, owner: Owner) -> None:
    if optimizer not in _owners:
        optimizer.register_load_state_dict_pre_hook(_before_loading)
    elif (earlier := _owners[optimizer]()) and earlier is not owner:
        earlier.release()
    _owners[optimizer] = weakref.ref(owner)
    compat.replace_step(optimizer, _step)


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
    with torch.enable_grad():
        loss = closure() if closure else None
    run = partial(compat.step_without_hooks, optimizer, **options)
    if owner := _owners[optimizer]():
        owner.step(optimizer, run)
    else:
        run()
    return loss


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if owner := _owners[optimizer]():
        owner.before_loading(optimizer, saved)


def least_room(division: Division, offloads: bool, habits: Habits) -> int:
    """In which every weight can be clipped and stepped, were all of it far that can be."""
    trained = [h for h in division.holdings if h.weight.requires_grad]
    taken: Counter[int] = Counter()
    for holding in trained:
        copies = habits.temporaries * holding.is_weight + (holding.can_leave and offloads)
        taken[id(holding.weight)] += copies * holding.bytes
    whole = max(taken.values(), default=0)
    largest = max((holding.bytes for holding in trained if holding.is_weight), default=0)
    return min(whole, max(largest, _LEAST_SLICE_ROOM)) if habits.is_elementwise else whole


def step_in_pieces(
    optimizer: Optimizer,
    run: Callable[[], object],
    division: Division,
    residence: Residence | None,
    habits: Habits,
) -> None:
    fetched: Counter[int] = Counter()
    for holding in division.far:
        fetched[id(holding.weight)] += holding.bytes
    shares = []
    for number, group in enumerate(optimizer.param_groups):
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            stream = (
                residence.stream if residence and residence.is_far(Kind.STATE, weight) else None
            )
            count = habits.temporaries * held_bytes(weight, weight.device) + fetched[id(weight)]
            shares.append((Share(number, weight, None, stream), count))
    if residence is not None:
        _check_place(residence, optimizer, division)
    with compat.without_dispatch_modes():
        for piece in pieces.divide(optimizer, shares, division.step_bytes, habits.is_elementwise):
            pieces.step_piece(optimizer, piece, run)
            if residence is not None:
                residence.stream.settle()
        if residence is not None:
            residence.stream.flush()


def _check_place(residence: Residence, optimizer: Optimizer, division: Division) -> None:
    """What can be foreseen is raised before any weight has changed."""
    place = residence.stream.place
    residence.stream.flush()
    place.verify()
    # All are held at once, and a file keeps the space that it has once had.
    taken = []
    for holding in division.far:
        if holding.kind is Kind.STATE and holding.weight.grad is not None:
            held = optimizer.state.get(holding.weight, {}).values()
            if not any(isinstance(tensor, FarTensor) for tensor in held):
                taken.append(place.reserve(holding.bytes))
