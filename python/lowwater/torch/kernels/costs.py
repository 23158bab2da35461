"""Estimates a call's time from its FLOPs and the bytes it moves, in units of one FLOP.

The constants are fixed, so that the same step gets the same plan. `benches/cost_model.py`
compares the estimates with measured times.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from lowwater.torch.compat import aten
from lowwater.torch.kernels import execution
from lowwater.torch.trace import Call, Ref, Value, map_leaves


@dataclass(frozen=True)
class Rates:
    byte: int
    """Cost of reading or writing one byte."""
    draw: int
    """Cost of one random number."""
    launch: int
    """Cost of any call."""


_CPU = Rates(byte=10, draw=400, launch=1_000_000)
_ACCELERATOR = Rates(byte=100, draw=100, launch=500_000_000)


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    # Grouped queries share keys, which saves no arithmetic.
    *batch, rows, depth = query
    return 2 * int(torch.Size(batch).numel() * rows * key[-2] * (depth + value[-1]))


def _attention_backward(_gradient: Any, *args: Any, **kwargs: Any) -> int:
    return _attention(*args, **kwargs) * 5 // 2


def _accumulated_product(_total: Any, left: Any, right: Any, *_: Any, **__: Any) -> int:
    return 2 * int(torch.Size(left).numel() * right[-1])


def _recurrent_layer(sequence: Any, inputs: Any, hidden: Any, *_: Any, **__: Any) -> int:
    steps = torch.Size(sequence[:-1]).numel()
    return 2 * steps * (torch.Size(inputs).numel() + torch.Size(hidden).numel())


_FORMULAS: dict[Any, Any] = flop_counter.flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    aten.mkldnn_rnn_layer: _recurrent_layer,
    aten.addmm_: _accumulated_product,
    aten.baddbmm_: _accumulated_product,
}


def has_flops(target: object) -> bool:
    return getattr(target, "overloadpacket", None) in _FORMULAS


def _flops(target: Any, args: Any, kwargs: dict[str, Any], results: Any) -> int:
    """The arguments and results have shapes in place of tensors."""
    try:
        return int(_FORMULAS[target.overloadpacket](*args, **kwargs, out_val=results))
    except (AssertionError, AttributeError, TypeError):  # The formula wants data, not shapes.
        return 0


def flops(call: Call, values: Sequence[Value]) -> int:
    """Matrix, convolution and attention FLOPs, as `torch.utils.flop_counter` counts them."""
    if not has_flops(call.target):
        return 0
    shaped = call.map(lambda arg: torch.Size(arg.shape) if type(arg) is Ref else arg)
    results = map_leaves(call.results, lambda v: v and torch.Size(values[v].layout.shape))
    only = results[0] if len(results) == 1 else results
    return _flops(call.target, shaped.args, shaped.kwargs, only)


def flops_both_ways(
    target: Any, args: Sequence[Any], kwargs: dict[str, Any] | None, results: Any
) -> tuple[int, int]:
    """The FLOPs of a call that has run, and about those of its backward."""

    def shaped(arg: Any) -> Any:
        return map_leaves(arg, lambda leaf: leaf.shape if isinstance(leaf, Tensor) else leaf)

    named = {name: shaped(arg) for name, arg in (kwargs or {}).items()}
    forward = _flops(target, shaped(args), named, shaped(results))
    trained = sum(isinstance(a, Tensor) and a.dim() > 1 and a.requires_grad for a in args)
    if "attention" in target.name():
        return forward, forward * 5 // 2 if trained else 0
    return forward, forward * min(trained, 2)


def rates_on(device: torch.device) -> Rates:
    return _CPU if device.type == "cpu" else _ACCELERATOR


def cost(call: Call, call_flops: int, values: Sequence[Value], device: torch.device) -> int:
    rates = rates_on(device)
    if call.target is execution.filled and call.args[-1] is None:
        return rates.launch
    fresh = [values[value].layout for value in call.results if value is not None]
    changed = [ref for ref in call.refs if any(ref.value == old for old, _ in call.updates)]
    written = fresh + changed
    moved = sum(min(ref.numel, ref.extent) * ref.dtype.itemsize for ref in (*call.refs, *written))
    is_custom = getattr(call.target, "namespace", "aten") != "aten"
    draws = written[0].numel if call.draw is not None and not is_custom else 0
    return rates.launch + call_flops + rates.byte * moved + rates.draw * draws
