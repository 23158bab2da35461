"""Restates a negative log likelihood as a plain sum, which slices can add up."""

from dataclasses import replace

import torch
from torch import Tensor

from lowwater.torch.compat import aten
from lowwater.torch.kernels import operators
from lowwater.torch.kernels.operators import MEAN, SUM
from lowwater.torch.trace import Call, Trace, Value

FORWARDS = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)


def total_weight(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    """A mean's divisor. It needs no logits, so the backward need not wait for every slice."""
    target = target.long()
    ignored = target == ignore_index
    if weight is None:
        return ignored.logical_not().sum().to(dtype)
    return weight[target.masked_fill(ignored, 0)].masked_fill(ignored, 0).sum()


def as_sums(trace: Trace) -> Trace:
    """Averaging the means of slices would be wrong wherever targets are ignored or weighted."""
    values = list(trace.values)
    forward = [restated for call in trace.forward for restated in _as_sum(call, values)]
    return replace(trace, values=tuple(values), forward=tuple(forward))


def _as_sum(call: Call, values: list[Value]) -> list[Call]:
    if call.target not in FORWARDS:
        return [call]
    op = FORWARDS[FORWARDS.index(call.target)]
    scores, target, weight, reduction, ignore_index = operators.named_arguments(
        op, call.args, call.kwargs
    ).values()
    loss, divisor = call.writes
    if reduction == MEAN and scores.dtype == torch.float16:  # The sum may overflow.
        return [call]

    arguments = (target, weight, ignore_index, scores.dtype)
    weigh = Call(total_weight, arguments, {}, (divisor,), origin=call.origin)
    if reduction != MEAN:
        return [weigh, replace(call, results=(loss, None))]
    total = values[loss].layout.on(len(values))
    values.append(Value(total, values[loss].device))
    summing = (scores, target, weight, SUM, ignore_index)
    return [
        weigh,
        Call(op, summing, {}, (total.value, None), origin=call.origin),
        Call(aten.div.Tensor, (total, values[divisor].layout), {}, (loss,), origin=call.origin),
    ]
