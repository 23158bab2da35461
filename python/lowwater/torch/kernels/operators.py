"""Facts about ATen operators that their schemas do not state, or state awkwardly."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch

from lowwater.torch import compat
from lowwater.torch.compat import OpOverload, aten
from lowwater.torch.trace import leaves

NO_REDUCTION, MEAN, SUM = range(3)
"""The values of a loss's `reduction`."""

_COMMUNICATION = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"}
# These change their running statistics, which their schemas do not say.
_BATCH_NORMS = {
    "aten::native_batch_norm",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
}

# Each reads and writes one element at a time, so its result may replace an operand. Other
# pointwise operators are left out because their `out=` forms may use the result as scratch.
_ELEMENTWISE = """
    abs add clamp clamp_min cos div elu elu_backward erf exp gelu gelu_backward hardsigmoid
    hardsigmoid_backward hardtanh_backward leaky_relu leaky_relu_backward log mish mul neg pow
    reciprocal rsqrt sigmoid sigmoid_backward silu silu_backward sin softplus softplus_backward
    sqrt sub tanh tanh_backward threshold_backward where
""".split()  # noqa: SIM905
_IN_PLACE_TWINS = {
    aten.relu.default: aten.relu_.default,
    aten.mul.Scalar: aten.mul_.Scalar,
    aten.div.Scalar: aten.div_.Scalar,
    aten.add.Scalar: aten.add_.Scalar,
    aten.hardtanh.default: aten.hardtanh_.default,
    aten.hardswish.default: aten.hardswish_.default,
}
FILLS = {
    aten.empty_like.default: None,
    aten.new_empty.default: None,
    aten.new_empty_strided.default: None,
    aten.zeros_like.default: 0,
    aten.new_zeros.default: 0,
    aten.ones_like.default: 1,
    aten.new_ones.default: 1,
}
"""What each fills its result with. They need only the shape of their operand."""
_FUNCTIONS = """
    _log_softmax _scaled_dot_product_flash_attention_for_cpu _softmax add.Tensor add.out addmm bmm
    cat clone convolution div.Tensor div.out embedding mean.dim mm mul.Tensor mul.out
    native_layer_norm neg neg.out pow.Tensor_Scalar relu relu_ rsqrt rsqrt.out sigmoid sub.Tensor
    sub.out sum.dim_IntList t tanh transpose.int unsqueeze
"""
_METHODS = "add_.Tensor detach expand permute view"
_LAYERS = "gelu silu"
BINDINGS: dict[Any, Callable[..., Any]] = {
    attrgetter(name if "." in name else f"{name}.default")(aten): getattr(owner, name.split(".")[0])
    for owner, names in ((torch, _FUNCTIONS), (compat.TensorBase, _METHODS), (compat.nn, _LAYERS))
    for name in names.split()
}
"""torch's own functions read their arguments in a fraction of the time that an operator takes."""
_SELECTING = {
    aten.index_put: "indices",
    aten.index_put_: "indices",
    aten._index_put_impl_: "indices",
    aten.masked_scatter_backward: "mask",
    aten.nonzero_static: "self",
    aten._embedding_bag_backward: "bag_size",
}
_WEIGHT_SHARE = 16


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type that sums of `dtype` are kept in."""
    return torch.promote_types(dtype, torch.float32)


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by its name in the schema, with defaults filled in."""
    declared = compat.schema(op).arguments
    given = {argument.name: arg for argument, arg in zip(declared, args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | kwargs


def communicates(op: OpOverload) -> bool:
    return op.namespace in _COMMUNICATION


def is_wait(op: object) -> bool:
    return isinstance(op, OpOverload) and communicates(op) and op.name().endswith("::wait_tensor")


def is_staged(op: object) -> bool:
    """Whether it is a collective that does not work in its result alone, as an all-reduce does."""
    is_collective = isinstance(op, OpOverload) and communicates(op) and not is_wait(op)
    return is_collective and "allreduce" not in str(op).replace("_", "")


def may_draw(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    position, default = _dropout_argument(op)
    if position is None:
        return bool(default)
    return bool((args[position] if position < len(args) else kwargs.get("dropout_p", default)) != 0)


@cache
def _dropout_argument(op: OpOverload) -> tuple[int | None, float]:
    """Its position and default. With no such argument, whether the operator draws."""
    if op.namespace not in ("aten", "prims"):  # A custom operator seldom says that it is random.
        return None, True
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return None, False
    declared = enumerate(compat.schema(op).arguments)
    found = ((at, a.default_value) for at, a in declared if a.name == "dropout_p")
    return next(found, (None, True))


def mutated(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors whose elements a call changes."""
    names = mutable_arguments(op)
    if not names:
        return []
    named = named_arguments(op, args, kwargs)
    if op.name() in _BATCH_NORMS and not named.get("training", True):
        return []
    return [leaf for name in names for leaf in leaves(named[name]) if leaf is not None]


@cache
def mutable_arguments(op: OpOverload) -> tuple[str, ...]:
    if op.name() in _BATCH_NORMS:
        return ("running_mean", "running_var")
    if torch.Tag.inplace_view in op.tags:
        return ()
    arguments = compat.schema(op).arguments
    return tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)


def keeps_statistics(op: OpOverload) -> bool:
    """Whether all that it changes is running statistics, which its results do not depend on."""
    return op.name() in _BATCH_NORMS


def is_weight_small(input_size: int, weight_size: int) -> bool:
    """Whether a convolution's weight gradient may come first, and wait beside the input's."""
    return weight_size <= input_size / _WEIGHT_SHARE


def selectors(target: object, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The operands whose nonzero elements decide how much workspace a call takes."""
    if not isinstance(target, OpOverload) or target.overloadpacket not in _SELECTING:
        return []
    name = _SELECTING[target.overloadpacket]
    given = [arg for arg in leaves(named_arguments(target, args, kwargs)[name]) if arg is not None]
    return [arg for arg in given if name != "indices" or arg.dtype in (torch.bool, torch.uint8)]


def returns_a_tensor(target: object) -> bool:
    """Whether it is known to return one, and not a list or a tuple."""
    returns = compat.schema(target).returns if isinstance(target, OpOverload) else []
    return len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)


def quickest(op: OpOverload) -> Callable[..., Any]:
    """A function that takes the operator's arguments and dispatches to it, with the least delay."""
    return BINDINGS.get(op) or compat.kernel(op)


def in_place_twin(target: object) -> OpOverload | None:
    """The same kernel, writing over its first argument."""
    return _IN_PLACE_TWINS.get(target)


def out_form(target: Callable[..., Any]) -> tuple[Callable[..., Any], str] | None:
    """The same kernel, writing over any operand, and the keyword that takes the operand."""
    if isinstance(target, OpOverload):
        return _out_overload(target) if target.namespace == "aten" else None
    return (target, "out") if getattr(target, "is_elementwise", False) else None


@cache
def _out_overload(target: OpOverload) -> tuple[OpOverload, str] | None:
    if target.overloadpacket.__name__ not in _ELEMENTWISE:
        return None
    return _overload_with(target, lambda argument: argument.is_out)


@cache
def generator_form(target: Callable[..., Any]) -> Callable[..., Any] | None:
    """The same random kernel, taking the keyword `generator`."""
    if not isinstance(target, OpOverload):
        return target if "generator" in inspect.signature(target).parameters else None
    if target.namespace != "aten":
        return None
    if any(argument.name == "generator" for argument in compat.schema(target).arguments):
        return target
    found = _overload_with(target, lambda argument: argument.name == "generator")
    return found[0] if found else None


def _overload_with(
    target: OpOverload, is_wanted: Callable[[Any], bool]
) -> tuple[OpOverload, str] | None:
    """A native overload with `target`'s arguments and one more, and the name of that one."""
    packet = target.overloadpacket
    common = [(a.name, a.type) for a in compat.schema(target).arguments]
    for overload in (getattr(packet, name) for name in packet.overloads()):
        arguments = compat.schema(overload).arguments
        added = [a.name for a in arguments if is_wanted(a)]
        others = [(a.name, a.type) for a in arguments if a.name not in added]
        if len(added) == 1 and others == common and torch.Tag.generated not in overload.tags:
            return overload, added[0]
    return None
