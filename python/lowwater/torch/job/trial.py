"""Tries a copy of an optimizer on a few small weights, to learn what it may be asked to do."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer, SparseAdam

from lowwater.errors import headline
from lowwater.torch import compat
from lowwater.torch.job.pieces import Share, slices, step_piece
from lowwater.torch.trace import CPU

_SIDE, _STEPS = 64, 3
# A schedule may begin at a rate so small that rounding would hide any difference.
_RATE = 0.05
_Kind = tuple[int, int, torch.dtype]
"""A group's number, a rank and a type."""


@dataclass(frozen=True)
class Habits:
    state: dict[_Kind, tuple[float, float]]
    """The bytes of state for each byte of a weight: in tensors of its shape, and in others."""
    is_elementwise: bool
    """Whether a weight may be stepped in slices."""
    temporaries: int
    """It is taken to make so many tensors of a weight's size at once."""


def kind_of(group: int, weight: Tensor) -> _Kind:
    return group, weight.dim(), weight.dtype


def habits_of(optimizer: Optimizer, known: Habits | None = None) -> Habits:
    """Refuses an optimizer whose step for one weight depends on the others."""
    refusal = f"total= steps an optimizer a few weights at a time, and {type(optimizer).__name__}"
    if any(isinstance(member, Optimizer) for member in vars(optimizer).values()):
        raise ValueError(f"{refusal} wraps another: give that one, or use budget=")
    if known is None and compat.has_own_step(optimizer):
        raise ValueError(f"{refusal} has had its step replaced: do that after fit, or use a hook")
    groups = enumerate(optimizer.param_groups)
    kinds = [
        *dict.fromkeys(kind_of(n, w) for n, g in groups for w in g["params"] if w.requires_grad)
    ]
    if known is not None and known.state.keys() >= set(kinds):
        return known
    run = partial(_run, optimizer, kinds, optimizer.param_groups[0]["params"][0].device)
    try:
        twin, whole = run(lambda _, shares: [shares])
        is_separable = _agree(whole, run(lambda _, shares: [[share] for share in shares])[1])
    except Exception as error:
        raise ValueError(
            f"{refusal} cannot be stepped so ({headline(error)}): use budget="
        ) from error
    if not is_separable:
        raise ValueError(f"{refusal} then gives other weights: use budget=")
    try:
        is_elementwise = _agree(whole, run(_halves)[1])
    except Exception:  # It wants a matrix.
        is_elementwise = False

    state = {}
    for number, group in enumerate(twin.param_groups):
        for weight in group["params"]:
            held = [t for t in twin.state[weight].values() if isinstance(t, Tensor)]
            alike = sum(t.nbytes for t in held if t.shape == weight.shape)
            others = sum(t.nbytes for t in held if t.dim() and t.shape != weight.shape)
            state[kind_of(number, weight)] = alike / weight.nbytes, others / weight.nbytes
    return Habits(state, is_elementwise, 2 if is_elementwise else 5)


def _halves(twin: Optimizer, shares: list[Share]) -> list[list[Share]]:
    def halves(share: Share) -> list[list[Share]]:
        count = share.weight.numel()
        return (
            slices(twin, share, [(0, count // 2), (count // 2, count)]) if count > 1 else [[share]]
        )

    return [half for share in shares for half in halves(share)]


def _run(
    optimizer: Optimizer,
    kinds: list[_Kind],
    device: torch.device,
    divide: Callable[[Optimizer, list[Share]], list[list[Share]]],
) -> tuple[Optimizer, list[Any]]:
    twin: Any = object.__new__(type(optimizer))
    plain = {k: v for k, v in vars(optimizer).items() if k not in ("step", "state")}
    vars(twin).update(
        {k: copy.copy(v) if isinstance(v, dict | list) else v for k, v in plain.items()}
    )
    settings = ({k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups)
    twin.param_groups = [copy.deepcopy(group) | {"params": []} for group in settings]
    for group in (group for group in twin.param_groups if group.get("lr") is not None):
        group["lr"] = group["lr"] * 0 + _RATE
    twin.state = defaultdict(dict)
    forked = torch.random.fork_rng([device] * (device != CPU))
    with forked, torch.no_grad(), compat.without_dispatch_modes():
        torch.default_generator.manual_seed(0)
        shares = []
        for group, rank, dtype in [*kinds, *kinds]:
            shape = [2 * _SIDE, _SIDE, *[1] * rank][:rank]
            weight = nn.Parameter(torch.randn(shape, dtype=dtype, device=CPU).to(device))
            twin.param_groups[group]["params"].append(weight)
            if isinstance(twin, Adagrad):  # In torch 2.11 only its constructor makes state.
                twin.state[weight] = Adagrad([weight]).state[weight]
            shares.append(Share(group, weight))
        for _ in range(_STEPS):
            for share in shares:
                drawn = torch.randn_like(share.weight, device=CPU).to(device)
                share.weight.grad = drawn.to_sparse(1) if isinstance(twin, SparseAdam) else drawn
            # What a share has made is its own, so each step has new ones.
            for piece in divide(twin, [Share(share.group, share.weight) for share in shares]):
                step_piece(twin, piece, partial(compat.step_without_hooks, twin))
    weights = [share.weight for share in shares]
    # A count of steps may be kept anywhere, and must not rise with each piece.
    holders = [vars(twin), *twin.param_groups, *(twin.state[weight] for weight in weights)]
    kept = (it for holder in holders for it in holder.values())
    return twin, [*weights, *(it for it in kept if isinstance(it, Tensor | int | float))]


def _agree(ours: list[Any], theirs: list[Any]) -> bool:
    pairs = ((torch.as_tensor(a), torch.as_tensor(b)) for a, b in zip(ours, theirs, strict=False))
    return len(ours) == len(theirs) and all(torch.equal(*pair) for pair in pairs)
