"""Estimates a call's time from its FLOPs and the bytes it moves, in units of one FLOP.

The constants are fixed, so that the same step gets the same plan. `benches/cost_model.py`
compares the estimates with measured times.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from lowwater.torch.compat import aten
from lowwater.torch.kernels import devices, execution
from lowwater.torch.trace import Call, Ref, Value, map_leaves


@dataclass(frozen=True)
class Rates:
    """The unit is the time of one FLOP of a matrix product, in the device's quickest type."""

    byte: int
    """Cost of reading or writing one byte, in an elementwise kernel."""
    most_passes: int
    """No kernel takes over so many times as long over a byte."""
    draw: int
    """Cost of one random number."""
    launch: int
    """Cost of any call."""
    load: int
    """Cost of fetching one byte from the usual far place: disk for the CPU, or a card's host."""
    wide_flop: int = 1
    """Cost of one FLOP in a type of four bytes or more."""


_CPU = Rates(byte=3, most_passes=24, draw=400, launch=1_000_000, load=50)
# A disk that moves 2 GB/s, through a thread that takes memory's time from the kernels.
_CPU_DRAG = 12
_HOST_TO_DISK = 12
_TRANSFER_LAUNCHES = 4
# How many times as long as a sum these take over a byte, on the CPU.
_PASSES = {
    "max_pool": 24,
    "avg_pool|batch_norm": 8,
    "softmax|group_norm|upsample|gelu|erf|tanh|sigmoid|silu|exp": 4,
    "norm|cat": 2,
}
NORMALISING_PASSES = 2
"""A batch norm that is repeated from its statistics."""

# Nominal peaks, not measured here: dense TFLOP/s in 16 bits, in TF32 and in float32, and TB/s.
_CARDS = {
    "GB300": (2500, 1250, 80, 8.0),
    "B200": (2250, 1125, 75, 7.7),
    "H200": (989, 495, 67, 4.8),
    "H100": (989, 495, 67, 3.35),
    "A100": (312, 156, 19.5, 2.0),
    "L40S": (362, 183, 92, 0.86),
    "L4": (121, 60, 30, 0.3),
    "4090": (165, 83, 83, 1.0),
    "V100": (125, 15.7, 15.7, 0.9),
    "T4": (65, 8.1, 8.1, 0.32),
}
_USUAL_CARD = "A100"
_LAUNCH_SECONDS = 5e-6
# In TB/s: what PCIe 4 gives in practice.
_HOST_LINK = 0.025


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
    if device.type == "cpu":
        return _CPU
    return rates_of_card(devices.name(device), devices.multiplies_in_tf32())


@cache
def rates_of_card(name: str, has_tf32: bool) -> Rates:
    words = re.split(r"[ -]", name)
    half, tf32, single, memory = _CARDS[next((c for c in _CARDS if c in words), _USUAL_CARD)]
    byte = round(half / memory)
    launch = round(half * 1e12 * _LAUNCH_SECONDS)
    return Rates(
        byte,
        2,
        byte,
        launch,
        round(half / _HOST_LINK),
        round(half / (tf32 if has_tf32 else single)),
    )


def link(device: torch.device, is_disk: bool) -> dict[str, Any]:
    """The costs of a far place, as a graph has them."""
    rates, is_cpu = rates_on(device), device.type == "cpu"
    byte = rates.load * (_HOST_TO_DISK if is_disk and not is_cpu else 1)
    return {
        "link_cost_per_mib": byte << 20,
        "drag_per_mib": (_CPU_DRAG if is_cpu else rates.byte) << 20,
        "start_cost": _TRANSFER_LAUNCHES * rates.launch,
    }


@cache
def passes(kind: str) -> int:
    """By an operator's name, or a fused kernel's."""
    return next((n for words, n in _PASSES.items() if re.search(f"[._+]({words})", kind)), 1)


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
    flop = rates.wide_flop if written and written[0].dtype.itemsize >= 4 else 1
    byte = rates.byte * min(passes(call.kind), rates.most_passes)
    return rates.launch + flop * call_flops + byte * moved + rates.draw * draws
