"""Joins a run to autograd as a chain of nodes, so that each gradient leaves when it is ready.

One node would return every gradient at its end. Here the outputs' node only starts the backward,
and then a stage for each bucket of inputs runs it on to their gradients. Hooks, accumulation and
`autograd.grad` see ordinary edges. A `torch.compile` around the training loop is kept out.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lowwater.torch.planning.lowered import Buckets


class Staged(Protocol):
    """What the nodes drive."""

    def forward(self) -> tuple[list[Tensor], list[Tensor]]:
        """Every output, and those of them that take no gradient."""

    def start_backward(self, tangents: Sequence[Tensor | None]) -> None: ...

    def gradients(self, bucket: tuple[int, ...]) -> list[Tensor | None]: ...


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, staged: Staged, bucket: tuple[int, ...], token: Tensor, *_: Any
    ) -> Tensor:
        ctx.stage_of, ctx.bucket = staged, bucket
        ctx.set_materialize_grads(False)
        return torch.empty_like(token)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *tokens: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, tokens[0], *ctx.stage_of.gradients(ctx.bucket)


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, staged: Staged, token: Tensor) -> tuple[Tensor, ...]:
        ctx.start_of, ctx.device = staged, token.device
        ctx.set_materialize_grads(False)
        outputs, constant = staged.forward()
        ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.start_of.start_backward(tangents)
        return None, torch.empty(0, device=ctx.device)


def apply(
    staged: Staged, args: Sequence[Any], buckets: Buckets, device: torch.device
) -> tuple[Tensor, ...]:
    """Run the forward. The arguments in the first bucket are asked for their gradients first."""
    # On the step's device, so that one autograd thread runs the stages and their hooks in turn.
    token = torch.empty(0, device=device)
    for bucket in reversed(buckets):
        token = _Stage.apply(staged, bucket, token, *(args[position] for position in bucket))
    outputs: tuple[Tensor, ...] = _Planned.apply(staged, token)
    return outputs
