"""Which axes each operator has. An operator that is not described here is never cut."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from lowwater.torch import compat
from lowwater.torch.compat import OpOverload, aten
from lowwater.torch.kernels import execution, operators
from lowwater.torch.rewriting.splitting import losses
from lowwater.torch.rewriting.splitting.axes import Axes, Box, Labelled, Labels
from lowwater.torch.trace import Call, Ref, Value, refs_in

Arguments = dict[str, Any]


@dataclass(frozen=True)
class _Pattern:
    """Labels by argument name and by result. Those left off, at the end, are None."""

    operands: dict[str, Labels]
    results: Sequence[Labels]
    broadcast: Collection[str] = ()
    """Arguments that align with their labels from the right, and may have sizes of one."""
    options: dict[str, Any] = field(default_factory=dict)


_Rule = Callable[[Arguments, Ref], _Pattern | None]
"""Takes a call's arguments and its first result."""

R = TypeVar("R", bound=_Rule)

_RULES: dict[object, _Rule] = {}
_UNTAGGED_POINTWISE = {
    aten._to_copy.default,
    aten.copy_.default,
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    aten.masked_fill_.Scalar,
    aten.masked_fill_.Tensor,
    aten.elu_backward.default,
    aten.hardswish.default,
    aten.hardswish_backward.default,
    aten.hardtanh_backward.default,
    aten.leaky_relu_backward.default,
    aten.mish_backward.default,
    aten.softplus_backward.default,
}
_CUDA_ATTENTION = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
)
_ALIGNMENT = 16


def is_pointwise(call: Call) -> bool:
    op = call.target
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    return op in _UNTAGGED_POINTWISE or torch.Tag.pointwise in op.tags


def axes_of(call: Call, values: Sequence[Value]) -> Axes | None:
    if call.is_seen or call.holds or not call.writes:
        return None
    tokens: tuple[int, ...] = ()
    if call.target in _CUDA_ATTENTION:  # With no dropout, its seeds are only passed on.
        tokens = tuple(value for value in call.results[2:] if value is not None)
        call = replace(call, results=call.results[:2])
    written = _written(call, values)
    if written is None:
        return None
    if call.target is execution.filled:
        result = Labelled(written[0], _every(written[0]))
        return Axes(written[0].shape, (), (result,), resize=_resize_filled)
    op = call.target
    if op is aten.slice_backward.default:
        return _padding(call, written[0], values[call.writes[0]].device)
    rule = _pointwise if is_pointwise(call) else _RULES.get(op)
    if rule is None or not isinstance(op, OpOverload):
        return None
    pattern = rule(operators.named_arguments(op, call.args, call.kwargs), written[0])
    return None if pattern is None else replace(_match(pattern, op, call, written), tokens=tokens)


def _written(call: Call, values: Sequence[Value]) -> list[Ref] | None:
    """A window on the whole of each value written, if they are all plain enough to cut."""
    written = [values[value].layout for value in call.results if value is not None]
    if call.updates:
        (old, new), changed = call.updates[0], call.args[0]
        if len(call.writes) > 1 or {ref for ref in call.refs if ref.value == old} != {changed}:
            return None
        layout = values[new].layout
        if (changed.dtype, changed.numel) != (layout.dtype, layout.numel):
            return None
        written = [changed.on(new)]
    tensors = [ref for ref in (*call.refs, *written) if ref.shape]
    layouts = (values[value].layout for value in call.writes)
    is_plain = (
        all(ref.is_dense for ref in (*written, *layouts))
        and all(ref.numel for ref in tensors)
        and len({values[ref.value].device for ref in tensors}) == 1
    )
    return written if is_plain else None


def _match(pattern: _Pattern, op: OpOverload, call: Call, written: list[Ref]) -> Axes:
    """Number the axes, leaving out any whose dimensions disagree about its size."""
    names = (argument.name for argument in compat.schema(op).arguments)
    tensors: list[tuple[Ref, Labels]] = []
    for name, arg in (*zip(names, call.args, strict=False), *call.kwargs.items()):
        for ref in refs_in(arg):
            labels = pattern.operands.get(name, ())
            if name in pattern.broadcast:
                aligned = zip(labels[len(labels) - len(ref.shape) :], ref.shape, strict=True)
                labels = tuple(None if size == 1 else label for label, size in aligned)
            tensors.append((ref, labels))
    results = [pattern.results[i] for i, value in enumerate(call.results) if value is not None]
    tensors += zip(written, results or pattern.results[:1], strict=True)

    lengths: dict[int | None, set[int]] = {}
    for ref, labels in tensors:
        for label, size in zip(labels, ref.shape, strict=False):
            lengths.setdefault(label, set()).add(size)
    sizes = {a: min(found) for a, found in lengths.items() if a is not None and len(found) == 1}
    numbers: dict[int | None, int] = {label: axis for axis, label in enumerate(sizes)}
    labelled = tuple(
        Labelled(ref, tuple(map(numbers.get, (*labels, *[None] * (len(ref.shape) - len(labels))))))
        for ref, labels in tensors
    )
    operands = len(call.refs)
    return Axes(tuple(sizes.values()), labelled[:operands], labelled[operands:], **pattern.options)


def _for(*ops: OpOverload) -> Callable[[R], R]:
    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _every(ref: Ref) -> Labels:
    return tuple(range(len(ref.shape)))


def _all_but(ref: Ref, dims: Iterable[int]) -> Labels:
    fixed = {dim % max(len(ref.shape), 1) for dim in dims}
    return tuple(None if dim in fixed else dim for dim in range(len(ref.shape)))


def _resize_filled(call: Call, _box: Box, layout: Ref) -> Call:
    return replace(call, args=(layout.shape, layout.stride, *call.args[2:]))


def _pointwise(args: Arguments, result: Ref) -> _Pattern | None:
    shapes = [ref.shape for ref in refs_in(tuple(args.values()))]
    if not shapes or torch.broadcast_shapes(*shapes) != result.shape:
        return None
    return _Pattern(dict.fromkeys(args, _every(result)), [_every(result)] * 2, broadcast=args)


@_for(
    aten._softmax.default,
    aten._safe_softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
    aten.cumsum.default,
    aten.topk.default,
    aten.cat.default,
    aten.gather.default,
    aten.scatter_add.default,
    aten.scatter_add_.default,
    aten.scatter.src,
    aten.scatter_.src,
    aten.scatter.value,
    aten.scatter_.value,
)
def _along_one_dimension(args: Arguments, result: Ref) -> _Pattern | None:
    if any(len(ref.shape) != len(result.shape) for ref in refs_in(tuple(args.values()))):
        return None
    labels = _all_but(result, [args["dim"]])
    return _Pattern(dict.fromkeys(args, labels), [labels] * 2)


def _reduced(args: Arguments) -> Labels:
    """The labels of a reduction's input, with None for the dimensions that it reduces."""
    dims = args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(args["self"].shape))
    return _all_but(args["self"], dims)


@_for(
    aten.amax.default,
    aten.amin.default,
    aten.argmax.default,
    aten.argmin.default,
    aten.linalg_vector_norm.default,
    aten.logsumexp.default,
    aten.max.dim,
    aten.min.dim,
    aten.var.correction,
)
def _reduction(args: Arguments, _result: Ref) -> _Pattern:
    labels = _reduced(args)
    kept = labels if args.get("keepdim") else tuple(a for a in labels if a is not None)
    return _Pattern({"self": labels}, [kept] * 2)


@_for(aten.sum.default, aten.sum.dim_IntList)
def _sum(args: Arguments, result: Ref) -> _Pattern:
    by_rows = _reduction(args, result)
    if not result.dtype.is_floating_point:
        return by_rows
    return replace(by_rows, operands={"self": _every(args["self"])})


@_for(aten.mean.default, aten.mean.dim)
def _mean(args: Arguments, result: Ref) -> _Pattern:
    return replace(_sum(args, result), options={"averages": True})


@_for(aten.binary_cross_entropy_with_logits.default)
def _loss_of_each_element(args: Arguments, _result: Ref) -> _Pattern:
    labels = _every(args["self"])
    result = labels if args["reduction"] == operators.NO_REDUCTION else ()
    options = {"averages": args["reduction"] == operators.MEAN}
    return _Pattern(dict.fromkeys(args, labels), [result], args, options)


@_for(aten.mm.default, aten.bmm.default)
def _product(_args: Arguments, result: Ref) -> _Pattern:
    *batch, row, column = _every(result)
    depth = len(result.shape) if result.dtype.is_floating_point else None
    operands = {"self": (*batch, row, depth), "mat2": (*batch, depth, column)}
    return _Pattern(operands, [_every(result)])


@_for(aten.addmm.default, aten.baddbmm.default)
def _product_with_bias(_args: Arguments, result: Ref) -> _Pattern:
    # The contraction stays whole, or each partial sum would bring the bias again.
    *batch, row, column = _every(result)
    left, right = (*batch, row, None), (*batch, None, column)
    operands = {"self": _every(result), "mat1": left, "batch1": left, "mat2": right}
    return _Pattern(operands | {"batch2": right}, [_every(result)], broadcast=["self"])


@_for(aten.native_layer_norm.default, aten.native_layer_norm_backward.default)
def _layer_norm(args: Arguments, _result: Ref) -> _Pattern:
    rows = _every(args["input"])[: -len(args["normalized_shape"])]
    operands = dict.fromkeys(("input", "grad_out", "mean", "rstd"), rows)
    results = [rows, (), ()] if "grad_out" in args else [rows] * 3
    return _Pattern(operands, results, options={"needs_runs": True})


@_for(*losses.FORWARDS, aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _negative_log_likelihood(args: Arguments, _result: Ref) -> _Pattern | None:
    is_backward = "grad_output" in args
    if len(args["self"].shape) < 2 or (args["reduction"] == operators.MEAN and not is_backward):
        return None
    scores = _all_but(args["self"], [1])
    targets = tuple(label for label in scores if label is not None)
    loss = targets if args["reduction"] == operators.NO_REDUCTION else ()
    operands = {"self": scores, "target": targets, "grad_output": loss}
    return _Pattern(operands, [scores] if is_backward else [loss, ()])


@_for(
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
def _attention(args: Arguments, _result: Ref) -> _Pattern:
    tensors = ("query", "key", "value", "grad_out", "out", "logsumexp")
    operands: dict[str, Labels] = dict.fromkeys(tensors, (0, 1))
    return _Pattern(operands | {"attn_mask": (0, 1, None, None)}, [(0, 1)] * 3, ["attn_mask"])


@_for(
    *_CUDA_ATTENTION,
    aten._scaled_dot_product_cudnn_attention_backward.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
    aten._scaled_dot_product_flash_attention_backward.default,
)
def _cuda_attention(args: Arguments, result: Ref) -> _Pattern | None:
    """By batch only, since the kernels take some operands' strides from their count of heads."""
    # A dropout mask depends on the place in the batch, and a backward draws it again.
    unusual = ("dropout_p", "return_debug_mask", "cum_seq_q")
    bias, sums = args.get("attn_bias"), args.get("logsumexp")
    if (
        any(args.get(name) for name in unusual)
        or not args.get("compute_log_sumexp", True)
        or any(args.get("grad_input_mask", ())[3:])
        or any(len(ref.shape) != 4 for ref in (result, bias or result))
        or (sums and sums.stride[0] * sums.dtype.itemsize % _ALIGNMENT)
    ):
        return None
    tensors = ("query", "key", "value", "grad_out", "grad_out_", "out", "logsumexp")
    operands: dict[str, Labels] = dict.fromkeys(tensors, (0,))
    return _Pattern(operands | {"attn_bias": (0, None, None, None)}, [(0,)] * 3, ["attn_bias"])


@_for(aten.convolution.default, aten.convolution_backward.default)
def _convolution(_args: Arguments, _result: Ref) -> _Pattern:
    return _Pattern({"input": (0,), "grad_output": (0,)}, [(0,), (), ()])


@_for(
    aten.avg_pool2d.default,
    aten.avg_pool2d_backward.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
)
def _pooling(args: Arguments, _result: Ref) -> _Pattern:
    return _Pattern(dict.fromkeys(args, (0,)), [(0,)] * 2, options={"needs_runs": True})


def _padding(call: Call, result: Ref, device: torch.device) -> Axes | None:
    """The gradient of a part of a tensor, such as shifted logits, with zeros around it."""
    gradient, _, dim, start, stop, step = call.args
    if step != 1:
        return None
    dim %= len(result.shape)
    lead = slice(start, stop).indices(result.shape[dim])[0]

    def resize(sliced: Call, box: Box, layout: Ref) -> Call:
        part, first = sliced.args[0], max(lead - box[dim][0], 0)
        if not part.numel:
            zeros = (layout.shape, layout.stride, layout.dtype, device, 0)
            return replace(sliced, target=execution.filled, args=zeros)
        return replace(sliced, args=(part, layout.shape, dim, first, first + part.shape[dim], 1))

    operand, padded = Labelled(gradient, _every(result), lead), Labelled(result, _every(result))
    return Axes(result.shape, (operand,), (padded,), resize=resize)
