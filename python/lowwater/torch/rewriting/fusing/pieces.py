"""Restates calls as pieces that can fuse: elementwise expressions and reductions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import prod
from typing import Any

import torch

from lowwater.torch import compat
from lowwater.torch.compat import OpOverload, aten
from lowwater.torch.kernels import operators
from lowwater.torch.rewriting.fusing import formulas, windows
from lowwater.torch.rewriting.fusing.expression import Expression, Number, Step
from lowwater.torch.trace import Call, Ref, Value, refs_in

# Below this a call saves neither time nor memory worth a compilation.
_SMALL_BYTES = 64 << 10

_COPIES = (aten.clone.default, aten._to_copy.default)
_REDUCTIONS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div)


@dataclass
class Piece:
    """A call, or part of one. It has an expression if it can fuse, and a call if it need not."""

    source: int
    """The position of the traced call that it comes from."""
    writes: tuple[int, ...]
    expression: Expression | None
    call: Call | None

    @property
    def reads(self) -> frozenset[int]:
        if self.expression is not None:
            return self.expression.reads
        assert self.call is not None
        return frozenset(self.call.reads)


def is_small(call: Call, values: Sequence[Value]) -> bool:
    refs = (*call.refs, *(values[value].layout for value in call.writes))
    return all(ref.numel * ref.dtype.itemsize < _SMALL_BYTES for ref in refs)


class Cutter:
    """Takes a trace's calls in order, and adds the values that their pieces need."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.values = list(values)
        self.pieces: list[Piece] = []
        self._statistics: dict[int | None, int] = {}
        """Our value, in full precision, for each mean or inverse deviation of a normalisation."""
        self._source = 0
        self._call: Call

    def keep(self, source: int, call: Call) -> None:
        self.pieces.append(Piece(source, call.writes, None, call))

    def cut(self, source: int, call: Call) -> None:
        self._source, self._call = source, call
        before = len(self.pieces)
        if self._is_plain(call):
            assert isinstance(call.target, OpOverload)
            if recipe := _RECIPES.get(call.target):
                recipe(self, **operators.named_arguments(call.target, call.args, call.kwargs))
            elif call.target in _REDUCTIONS:
                self._alone(call.target, call.args, call.kwargs, None)
            else:
                self._pointwise(call.target)
        if len(self.pieces) == before:
            self.keep(source, call)

    def _is_plain(self, call: Call) -> bool:
        if not isinstance(call.target, OpOverload) or call.target.namespace != "aten":
            return False
        if call.is_seen or call.holds or is_small(call, self.values):
            return False
        written = [self.values[value].layout for value in call.writes]
        refs = (*call.refs, *written)
        return (
            len({self.values[ref.value].device for ref in refs}) == 1
            and all(ref.numel > 0 and not ref.dtype.is_complex for ref in refs)
            and all(ref.is_dense for ref in written)
            and not any(refs_in(tuple(call.kwargs.values())))
            # A change to part of a value has no functional form.
            and all(self.values[old].layout in call.refs for old, _ in call.updates)
        )

    def _pointwise(self, op: OpOverload) -> None:
        call = self._call
        function: Any = formulas.copy if op in _COPIES else _elementwise_form(op)
        if function is None or len(call.writes) != 1:
            return
        result = self.values[call.writes[0]].layout
        if call.updates and call.args[0] != result.on(call.updates[0][0]):
            return
        args = _broadcast(call.args, result)
        if op in _COPIES:
            self._alone(function, args[:1], {}, result.dtype)
            return
        is_arithmetic = function.overloadpacket in _ARITHMETIC and not call.kwargs
        if is_arithmetic and len(args) == 2 and type(args[1]) in (int, float):
            function, args[1] = function.overloadpacket.Tensor, Number(args[1])
        self._alone(function, args, call.kwargs, result.dtype)

    def _alone(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        dtype: torch.dtype | None,
    ) -> None:
        """The whole call as one piece, which keeps eager's kernel unless something joins it."""
        hashable = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)
        expression = Expression.of(Step(function, hashable, tuple(kwargs.items()), dtype))
        self.pieces.append(Piece(self._source, self._call.writes, expression, self._call))

    def _map(self, function: Callable[..., Any], *args: Any) -> None:
        """The call's first result, by an elementwise formula."""
        if self._call.results[0] is None:
            return
        result = self.values[self._call.results[0]].layout
        expression = Expression.of(Step(function, (*_broadcast(args, result),), (), result.dtype))
        self.pieces.append(Piece(self._source, (result.value,), expression, None))

    def _reduce(self, results: Sequence[Ref], function: Callable[..., Any], *args: Any) -> None:
        expression = Expression.of(Step(function, args, (), None))
        self.pieces.append(Piece(self._source, tuple(r.value for r in results), expression, None))

    def _eager(self, results: tuple[int | None, ...], function: Any, *args: Any) -> None:
        self.keep(self._source, Call(function, args, {}, results, (), self._call.origin))

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Ref:
        stride = tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
        layout = Ref(len(self.values), dtype, shape, stride)
        self.values.append(Value(layout, self.values[self._call.writes[0]].device))
        return layout

    def _summary(self, x: Ref, dims: Sequence[int]) -> Ref:
        """A new value for a reduction of `x` over `dims`."""
        shape = list(x.shape)
        for dim in dims:
            shape[dim] = 1
        return self._new(tuple(shape), operators.wide_type(x.dtype))

    def _norm(
        self, x: Ref, dims: tuple[int, ...], affine: Sequence[Ref | None], *settings: Any
    ) -> None:
        mean, scale = self._summary(x, dims), self._summary(x, dims)
        self._statistics |= zip(self._call.results[1:], (mean.value, scale.value), strict=True)
        running = [self.values[new].layout for _, new in self._call.updates]
        self._reduce([mean, scale, *running], formulas.moments, x, dims, *settings)
        self._map(formulas.normalize, x, mean, scale, *affine)

    def _norm_backward(
        self,
        gradient: Ref,
        x: Ref,
        traced: Sequence[Ref],
        weight: Ref | None,
        dims: tuple[int, ...],
        parameter_dims: tuple[int, ...],
    ) -> None:
        if any(r.value not in self._statistics or r != self.values[r.value].layout for r in traced):
            return
        mean, scale = (self.values[self._statistics[ref.value]].layout for ref in traced)
        if any(size not in (1, full) for size, full in zip(mean.shape, x.shape, strict=False)):
            return

        def sums(over: tuple[int, ...], inner: Ref | None) -> list[Ref]:
            results = [self._summary(x, over), self._summary(x, over)]
            self._reduce(results, formulas.normalize_sums, gradient, x, mean, scale, inner, over)
            return results

        inner, outer = (None, weight) if dims == parameter_dims else (weight, None)
        totals = sums(dims, inner)
        for_parameters = totals if dims == parameter_dims else sums(parameter_dims, None)
        for value, total in zip(self._call.results[1:], for_parameters, strict=True):
            if value is not None:
                result = self.values[value].layout
                flat = replace(result, value=total.value, dtype=total.dtype)
                self._eager((value,), _cast, flat, result.dtype)
        share = Number(1 / prod(x.shape[dim] for dim in dims))
        self._map(
            formulas.normalize_backward, gradient, x, mean, scale, *totals, share, inner, outer
        )

    def _batch_norm(self, /, input: Ref, weight: Ref | None, bias: Ref | None, **rest: Any) -> None:
        running = rest["running_mean"], rest["running_var"]
        are_whole = all(ref and ref == self.values[ref.value].layout for ref in running)
        if rest["training"] and (are_whole or not any(running)):
            affine = _per_channel(weight, input), _per_channel(bias, input)
            numbers = Number(rest["eps"]), Number(rest["momentum"])
            self._norm(input, _all_but_channels(input), affine, *numbers, *running)

    def _batch_norm_backward(self, /, grad_out: Ref, input: Ref, **rest: Any) -> None:
        if rest["train"]:
            dims, weight = _all_but_channels(input), _per_channel(rest["weight"], input)
            traced = rest["save_mean"], rest["save_invstd"]
            self._norm_backward(grad_out, input, traced, weight, dims, dims)

    def _layer_norm(self, /, input: Ref, normalized_shape: Sequence[int], **rest: Any) -> None:
        dims = tuple(range(len(input.shape))[-len(normalized_shape) :])
        if dims[0] > 0:
            self._norm(input, dims, (rest["weight"], rest["bias"]), Number(rest["eps"]))

    def _layer_norm_backward(self, /, grad_out: Ref, input: Ref, **rest: Any) -> None:
        every, cut = tuple(range(len(input.shape))), -len(rest["normalized_shape"])
        traced, weight = (rest["mean"], rest["rstd"]), rest["weight"]
        self._norm_backward(grad_out, input, traced, weight, every[cut:], every[:cut])

    def _softmax(self, /, dim: int, is_safe: bool, **rest: Any) -> None:
        x = rest["self"]
        scales = self._summary(x, [dim]), self._summary(x, [dim])
        if rest.get("dtype") in (None, x.dtype):
            self._reduce(scales, formulas.softmax_scales, x, dim, is_safe)
            self._map(formulas.softmax, x, *scales)

    def _softmax_backward(self, /, grad_output: Ref, output: Ref, dim: int, **_: Any) -> None:
        total = self._summary(output, [dim])
        self._reduce([total], formulas.softmax_sum, grad_output, output, dim)
        self._map(formulas.softmax_backward, grad_output, output, total)

    def _log_softmax(self, /, dim: int, **rest: Any) -> None:
        x = rest["self"]
        shifts = self._summary(x, [dim]), self._summary(x, [dim])
        self._reduce(shifts, formulas.log_softmax_shifts, x, dim)
        self._map(formulas.log_softmax, x, *shifts)

    def _log_softmax_backward(self, /, grad_output: Ref, output: Ref, dim: int, **_: Any) -> None:
        total = self._summary(output, [dim])
        self._reduce([total], formulas.log_softmax_sum, grad_output, dim)
        self._map(formulas.log_softmax_backward, grad_output, output, total)

    def _nll_loss(self, /, target: Ref, **rest: Any) -> None:
        x = rest["self"]
        if len(x.shape) > 1:
            picked = self._summary(x, [1])
            self._reduce([picked], formulas.pick_target, x, self._classes(x), _per_row(target))
            settings = rest["weight"], rest["reduction"], rest["ignore_index"], x.shape[1], x.dtype
            self._eager(self._call.results, formulas.nll_loss, picked, target, *settings)

    def _nll_loss_backward(self, /, grad_output: Ref, target: Ref, **rest: Any) -> None:
        x = rest["self"]
        if len(x.shape) > 1:
            slopes = self._new(target.shape, operators.wide_type(x.dtype))
            settings = rest["weight"], rest["reduction"], rest["ignore_index"], rest["total_weight"]
            self._eager((slopes.value,), formulas.nll_loss_slopes, grad_output, target, *settings)
            self._map(formulas.at_target, _per_row(slopes), self._classes(x), _per_row(target))

    def _classes(self, x: Ref) -> Ref | None:
        classes = self._new(x.shape[1:2], torch.int64)
        self._eager((classes.value,), _count_to, x.shape[1], self.values[x.value].device)
        return _per_channel(classes, x)


_RECIPES: dict[Any, Callable[..., None]] = {
    aten.native_batch_norm.default: Cutter._batch_norm,
    aten.native_batch_norm_backward.default: Cutter._batch_norm_backward,
    aten.native_layer_norm.default: Cutter._layer_norm,
    aten.native_layer_norm_backward.default: Cutter._layer_norm_backward,
    aten._softmax.default: partial(Cutter._softmax, is_safe=False),
    aten._safe_softmax.default: partial(Cutter._softmax, is_safe=True),
    aten._softmax_backward_data.default: Cutter._softmax_backward,
    aten._log_softmax.default: Cutter._log_softmax,
    aten._log_softmax_backward_data.default: Cutter._log_softmax_backward,
    aten.nll_loss_forward.default: Cutter._nll_loss,
    aten.nll_loss2d_forward.default: Cutter._nll_loss,
    aten.nll_loss_backward.default: Cutter._nll_loss_backward,
    aten.nll_loss2d_backward.default: Cutter._nll_loss_backward,
}


@cache
def _elementwise_form(op: OpOverload) -> Any:
    """`op`, or the twin that returns what it writes in place, if that is elementwise."""
    name, _, overload = op.__name__.partition(".")
    twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if twin is None or torch.Tag.pointwise not in twin.tags or compat.schema(twin).is_mutable:
        return None
    names = [[argument.name for argument in compat.schema(o).arguments] for o in (op, twin)]
    return twin if names[0] == names[1] else None


def _broadcast(args: Sequence[Any], result: Ref) -> list[Any]:
    return [windows.broadcast(arg, result) if type(arg) is Ref else arg for arg in args]


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype, copy=True)


def _count_to(end: int, device: torch.device) -> torch.Tensor:
    return torch.arange(end, device=device)


def _all_but_channels(x: Ref) -> tuple[int, ...]:
    return (0, *range(2, len(x.shape)))


def _per_channel(vector: Ref | None, x: Ref) -> Ref | None:
    if vector is None:
        return None
    ones = (1,) * (len(x.shape) - 2)
    return replace(vector, shape=vector.shape + ones, stride=vector.stride + ones)


def _per_row(target: Ref) -> Ref:
    """`target`, with a dimension in the place of the classes."""
    shape, stride = ((dims[0], 1, *dims[1:]) for dims in (target.shape, target.stride))
    return replace(target, shape=shape, stride=stride)
