"""Tries a copy of an optimizer on a few small weights, to learn what it may be asked to do."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowwater.errors import headline
from lowwater.torch import compat
from lowwater.torch.job.pieces import Share, slices, step_piece
from lowwater.torch.trace import CPU

_SIDE, _STEPS = 64, 3
_Kind = tuple[int, int, torch.dtype]
"""A group's number, a rank and a type."""


@dataclass(frozen=True)
class Habits:
    state: dict[_Kind, tuple[float, float]]
    """The bytes of state for each byte of a weight: in tensors of its shape, and in others."""
    is_elementwise: bool
    """Whether a weight may be stepped in slices."""


def kind_of(group: int, weight: Tensor) -> _Kind:
    return group, weight.dim(), weight.dtype


def habits_of(optimizer: Optimizer, known: Habits | None = None) -> Habits:
    """Refuses an optimizer whose step for one weight depends on the others."""
    refusal = f"total= steps an optimizer a few weights at a time, and {type(optimizer).__name__}"
    if any(isinstance(member, Optimizer) for member in vars(optimizer).values()):
        raise ValueError(f"{refusal} wraps another: give that one, or use budget=")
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
    return Habits(state, is_elementwise)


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
) -> tuple[Optimizer, list[Tensor]]:
    twin: Any = object.__new__(type(optimizer))
    plain = {k: v for k, v in vars(optimizer).items() if k not in ("step", "state")}
    vars(twin).update(
        {k: copy.copy(v) if isinstance(v, dict | list) else v for k, v in plain.items()}
    )
    settings = ({k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups)
    # A schedule may begin at a rate of nothing, which would hide any difference.
    twin.param_groups = [
        copy.deepcopy(g) | {"params": []} | ({"lr": 1e-3} if g.get("lr") == 0 else {})
        for g in settings
    ]
    twin.state = defaultdict(dict)
    forked = torch.random.fork_rng([device] * (device != CPU))
    with forked, torch.no_grad(), compat.without_dispatch_modes():
        torch.default_generator.manual_seed(0)
        shares = []
        for group, rank, dtype in [*kinds, *kinds]:
            shape = [2 * _SIDE, _SIDE, *[1] * rank][:rank]
            weight = nn.Parameter(torch.randn(shape, dtype=dtype, device=CPU).to(device))
            twin.param_groups[group]["params"].append(weight)
            shares.append(Share(group, weight))
        for _ in range(_STEPS):
            for share in shares:
                share.weight.grad = torch.randn_like(share.weight, device=CPU).to(device)
            for piece in divide(twin, shares):
                step_piece(twin, piece, partial(compat.unhooked_step(twin), twin))
    return twin, [share.weight for share in shares]


def _agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return all(map(torch.equal, ours, theirs))
