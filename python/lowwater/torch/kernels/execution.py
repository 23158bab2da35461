"""Runs one traced call on real tensors."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowwater.torch import compat
from lowwater.torch.kernels import operators
from lowwater.torch.trace import Call, Ref, Value, leaves, map_leaves

Lookup = Callable[[int], Tensor]

_TRANSPORT_SECONDS = 0.05


def window(base: Tensor, ref: Ref, values: Sequence[Value]) -> Tensor:
    """`ref` as a tensor, where `base` holds its value."""
    layout = values[ref.value].layout
    if ref == layout:
        return base
    if ref.dtype == layout.dtype:
        start = base.storage_offset() - layout.offset
        return base.as_strided(ref.shape, ref.stride, start + ref.offset)
    start = (base.storage_offset() - layout.offset) * base.itemsize // ref.dtype.itemsize
    retyped = base.new_empty(0, dtype=ref.dtype)
    return retyped.set_(base.untyped_storage(), start + ref.offset, ref.shape, ref.stride)


def extent(tensor: Tensor) -> int:
    return Ref(0, tensor.dtype, tuple(tensor.shape), tensor.stride()).extent


def is_allocated(tensor: Tensor) -> bool:
    """FSDP2 frees a weight between uses by shrinking its storage, and reading it would crash."""
    end = (tensor.storage_offset() + extent(tensor)) * tensor.itemsize
    return bool(end <= tensor.untyped_storage().nbytes())


def copy_storage(base: Tensor) -> Tensor:
    """A copy with the same strides, even if they skip or repeat elements."""
    if base.is_contiguous():
        return base.clone()
    return base.as_strided((extent(base),), (1,)).clone().as_strided(base.shape, base.stride())


def filled(
    shape: list[int], stride: list[int], dtype: torch.dtype, device: torch.device, fill: Any
) -> Tensor:
    """What `zeros_like` and its kin return, with no need of the tensor that they imitate."""
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return tensor if fill is None else tensor.fill_(fill)


def draw_mask(
    shape: list[int], stride: list[int], keep: float, generator: torch.Generator | None = None
) -> Tensor:
    mask = torch.empty_strided(shape, stride, dtype=torch.bool, device="cpu")
    return mask.bernoulli_(keep, generator=generator)


def reusable(call: Call, values: Sequence[Value]) -> list[int]:
    """The inputs that the call's only result may be written over."""
    if operators.out_form(call.target):
        operands = call.refs
    elif operators.in_place_twin(call.target):
        operands = call.refs[:1]
    else:
        return []
    result = values[call.writes[0]]
    return [
        value
        for value in dict.fromkeys(ref.value for ref in operands)
        if (values[value].bytes, values[value].device) == (result.bytes, result.device)
        and all(ref == result.layout.on(value) for ref in call.refs if ref.value == value)
    ]


def execute(
    call: Call, values: Sequence[Value], lookup: Lookup, dying: Sequence[int]
) -> dict[int, Tensor]:
    """Run `call` and return what it writes. Only the values in `dying` may be destroyed."""
    changed = {}
    for old, _ in call.updates:
        changed[old] = lookup(old) if old in dying else copy_storage(lookup(old))

    def bind(arg: Any) -> Any:
        if type(arg) is not Ref:
            return arg
        base = changed[arg.value] if arg.value in changed else lookup(arg.value)
        return window(base, arg, values)

    args = list(call.args)
    for position in call.tensor_positions:
        arg = args[position]
        args[position] = bind(arg) if type(arg) is Ref else map_leaves(arg, bind)
    kwargs = call.kwargs and {name: map_leaves(arg, bind) for name, arg in call.kwargs.items()}
    if dying and not call.updates:
        result = call.writes[0]
        if form := operators.out_form(call.target):
            out = bind(values[result].layout.on(dying[0]))
            return {result: form[0](*args, **kwargs, **{form[1]: out})}
        twin = operators.in_place_twin(call.target)
        assert twin is not None
        return {result: twin(*args, **kwargs)}

    returned = leaves(call.target(*args, **kwargs))
    written = {new: changed[old] for old, new in call.updates}
    for value, tensor in zip(call.results, returned, strict=False):
        if value is not None:
            written[value] = as_traced(tensor, values[value].layout)
    if getattr(call.target, "namespace", "aten") != "aten" and not call.is_effect:
        _unalias(written, [lookup(value) for value in call.reads if value not in changed])
    if call.is_effect and operators.is_wait(call.target):
        _outlast_transport(*written.values())
    return written


def _outlast_transport(result: Tensor) -> None:
    """Gloo's thread lets go of a result a moment after its wait, and until then it is not freed."""
    deadline = time.monotonic() + _TRANSPORT_SECONDS
    while result.is_cpu and compat.references(result) > 1 and time.monotonic() < deadline:
        time.sleep(1e-5)


def as_traced(tensor: Tensor, layout: Ref) -> Tensor:
    """Windows assume the traced strides, which a few kernels and many gradients do not have."""
    if tensor is None or tensor.stride() == layout.stride:
        return tensor
    if tensor.shape != layout.shape:  # An opaque result, which only its own backward reads.
        return tensor
    steps = zip(layout.shape, layout.stride, tensor.stride(), strict=True)
    if all(size == 1 or traced == real for size, traced, real in steps):
        return tensor.as_strided(layout.shape, layout.stride)
    return tensor.new_empty_strided(layout.shape, layout.stride).copy_(tensor)


def _unalias(written: dict[int, Tensor], inputs: list[Tensor]) -> None:
    """A custom operator may return its input without saying so, and results get overwritten."""
    storages = {compat.storage_id(tensor) for tensor in inputs}
    for value, tensor in written.items():
        if tensor is not None and compat.storage_id(tensor) in storages:
            written[value] = copy_storage(tensor)
