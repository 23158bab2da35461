"""Replaces the calls of chains by their slices."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lowwater.torch.compat import aten
from lowwater.torch.kernels import execution, operators
from lowwater.torch.rewriting.splitting import combining, ordering, windows
from lowwater.torch.rewriting.splitting.axes import Axes, Box, Cut
from lowwater.torch.rewriting.splitting.chains import Chain, Finder
from lowwater.torch.rewriting.splitting.ordering import Turn
from lowwater.torch.trace import Call, Origin, Ref, Trace, Value, prune

_ACCUMULATING = {aten.mm.default: aten.addmm_.default, aten.bmm.default: aten.baddbmm_.default}


@dataclass(frozen=True)
class _Piece:
    region: Ref
    """The part of the original value that it holds."""
    ref: Ref
    slice: int


@dataclass
class _Sum:
    """The partial results for one region, so far."""

    terms: int
    added: int = 0
    running: Ref | None = None
    scalars: list[tuple[Ref, float]] = field(default_factory=list)


def rewrite(finder: Finder, chains: Sequence[Chain]) -> Trace:
    trace = finder.trace
    writer = _Writer(trace)
    owners = {index: number for number, chain in enumerate(chains) for index in chain}
    halves = []
    for is_backward, calls in enumerate((trace.forward, trace.backward)):
        first = len(trace.forward) * is_backward
        for stretch in ordering.stretches(calls, first, bool(is_backward)):
            last = {owners[index]: index for index in stretch if index in owners}
            for index in stretch:
                call, number = finder.calls[index], owners.get(index)
                if number is None:
                    writer.keep(call, index)
                else:
                    writer.start(number, last[number], call.origin, bool(is_backward))
                    writer.cut(call, finder.axes[index], chains[number][index])
        halves.append(writer.take())

    # Every value was put together again, and those that only slices read now fall away.
    needed = set(trace.leaving)
    backward = prune(halves[1], needed, keep_effects=True)
    forward = prune(halves[0], needed, keep_effects=True)
    return replace(
        trace, values=tuple(writer.values), forward=forward, backward=backward, is_split=True
    )


class _Writer:
    """A value keeps its id for the whole, so a call that is not cut needs no change."""

    def __init__(self, trace: Trace) -> None:
        self.values = list(trace.values)
        self._saved_outputs = trace.saved_outputs
        self._written: list[tuple[Turn, Call]] = []
        self._pieces: dict[tuple[int, int], dict[int, _Piece]] = defaultdict(dict)
        """By chain and value, and then by slice."""
        self._chain = self._position = self._slice = 0
        self._origin, self._is_backward = Origin(), False

    def take(self) -> tuple[Call, ...]:
        written, self._written = self._written, []
        return ordering.in_turn(written)

    def keep(self, call: Call, position: int) -> None:
        self._written.append(((position, 0), call))

    def start(self, chain: int, position: int, origin: Origin, is_backward: bool) -> None:
        self._chain, self._position = chain, position
        self._origin, self._is_backward = origin, is_backward

    def cut(self, call: Call, axes: Axes, cut: Cut) -> None:
        boxes = {number: box for number, box in enumerate(cut) if box is not None}
        counts = Counter(axes.window(r, box) for r in axes.results for box in boxes.values())
        sums = {region: _Sum(terms) for region, terms in counts.items()}
        for self._slice, box in boxes.items():
            self._cut_one(call, axes, box, sums)
            # The first slice has made the tokens.
            call = replace(
                call, results=tuple(None if v in axes.tokens else v for v in call.results)
            )
        for value in call.writes:
            self._assemble(value, self._is_wide(value, axes))

    def _is_wide(self, value: int, axes: Axes) -> bool:
        """Whether the value is about as large as anything that its call touches."""
        largest = max((operand.ref.numel for operand in axes.operands), default=0)
        return 2 * self.values[value].layout.numel > largest

    def _cut_one(self, call: Call, axes: Axes, box: Box, sums: dict[Ref, _Sum]) -> None:
        operands = [self._read(axes.window(operand, box)) for operand in axes.operands]
        regions = [axes.window(result, box) for result in axes.results]
        if call.updates:
            self._update(call, operands, regions[0])
            return
        summed = sums[regions[0]]
        running = summed.running
        if call.target in _ACCUMULATING and running and running.dtype == regions[0].dtype:
            summed.running = self._change(_ACCUMULATING[call.target], running, *operands)
            self._count(regions[0], summed)
            return

        parts = [self._fresh(region) for region in regions]
        ids = (part.value for part in parts)
        sliced = replace(
            _reading(call, operands),
            results=tuple(v if v is None or v in axes.tokens else next(ids) for v in call.results),
        )
        self._emit(axes.resize(sliced, box, parts[0]) if axes.resize else sliced)
        for result, region, part in zip(axes.results, regions, parts, strict=True):
            if sums[region].terms == 1:
                self._note(region, part)
            else:
                weight = axes.share(result, box) if axes.averages else 1.0
                self._add(part, weight, sums[region])
                self._count(region, sums[region])

    def _update(self, call: Call, operands: list[Ref], region: Ref) -> None:
        changed = operands[0]
        if self.values[changed.value].layout.numel != changed.numel:
            changed = self._join(self._fresh(region), [(windows.packed(region, 0), changed)])
        operands = [changed if ref == operands[0] else ref for ref in operands]
        new = self._next_version(changed)
        self._emit(replace(_reading(call, operands), updates=((changed.value, new.value),)))
        self._note(region, new)

    def _add(self, part: Ref, weight: float, summed: _Sum) -> None:
        if part.numel == 1:
            summed.scalars.append((part, weight))
        elif summed.running is not None:
            summed.running = self._change(combining.add_widened, summed.running, part, weight)
        else:
            summed.running = self._cast(part, operators.wide_type(part.dtype))
            if weight != 1:
                summed.running = self._change(aten.mul_.Scalar, summed.running, weight)

    def _count(self, region: Ref, summed: _Sum) -> None:
        summed.added += 1
        if summed.added < summed.terms:
            return
        if summed.running is not None:
            self._note(region, self._cast(summed.running, region.dtype))
        else:
            parts, weights = map(list, zip(*summed.scalars, strict=True))
            self._note(region, self._make(self._fresh(region), combining.total, parts, weights))

    def _assemble(self, value: int, is_wide: bool) -> None:
        pieces = list(self._pieces[self._chain, value].values())
        whole = self.values[value]
        layout = whole.layout
        if len(pieces) == 1:
            del self._pieces[self._chain, value]
            self._rename(pieces[0].ref.value, value)
        elif not is_wide:
            # One call is easier to plan, though it holds the pieces and the whole at once.
            self._join(layout, [(piece.region, piece.ref) for piece in pieces])
        else:
            self._slice = pieces[0].slice
            arguments = (layout.shape, layout.stride, layout.dtype, whole.device, None)
            buffer = self._make(self._fresh(layout), execution.filled, *arguments)
            for piece in pieces:
                self._slice = piece.slice
                buffer = self._change(aten.copy_.default, piece.region.on(buffer.value), piece.ref)
            self._rename(buffer.value, value)

    def _rename(self, made: int, value: int) -> None:
        """Have the call that made a finished sum or buffer make `value` instead."""
        for position in reversed(range(len(self._written))):
            turn, call = self._written[position]
            if made in call.writes:
                results = tuple(value if v == made else v for v in call.results)
                updates = tuple((old, value if new == made else new) for old, new in call.updates)
                self._written[position] = turn, replace(call, results=results, updates=updates)
                return

    def _read(self, window: Ref) -> Ref:
        """The same elements, from this slice's piece if it has them all, else from the whole."""
        piece = self._pieces[self._chain, window.value].get(self._slice)
        if piece is None or (self._is_backward and window.value in self._saved_outputs):
            return window
        return windows.relocated(window, piece.region, piece.ref.value) or window

    def _note(self, region: Ref, ref: Ref) -> None:
        self._pieces[self._chain, region.value][self._slice] = _Piece(region, ref, self._slice)

    def _fresh(self, region: Ref) -> Ref:
        """A new value to hold `region`, laid out as the original is if it is all of that."""
        original = self.values[region.value]
        layout = region if region == original.layout else windows.packed(region, 0)
        self.values.append(Value(layout.on(len(self.values)), original.device))
        return self.values[-1].layout

    def _next_version(self, ref: Ref) -> Ref:
        old, new = self.values[ref.value], len(self.values)
        self.values.append(Value(old.layout.on(new), old.device))
        return ref.on(new)

    def _emit(self, call: Call) -> None:
        self._written.append(((self._position, self._slice), call))

    def _make(self, result: Ref, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Ref:
        self._emit(Call(target, args, kwargs, (result.value,), origin=self._origin))
        return result

    def _change(self, target: Callable[..., Any], ref: Ref, *args: Any) -> Ref:
        new = self._next_version(ref)
        self._emit(Call(target, (ref, *args), {}, (None,), ((ref.value, new.value),), self._origin))
        return new

    def _cast(self, ref: Ref, dtype: torch.dtype) -> Ref:
        if ref.dtype == dtype:
            return ref
        result = replace(ref, value=len(self.values), dtype=dtype)
        self.values.append(Value(result, self.values[ref.value].device))
        return self._make(result, aten._to_copy.default, ref, dtype=dtype)

    def _join(self, layout: Ref, parts: list[tuple[Ref, Ref]]) -> Ref:
        places = [(place.shape, place.stride, place.offset) for place, _ in parts]
        pieces = [piece for _, piece in parts]
        return self._make(layout, combining.joined, layout.shape, layout.stride, places, pieces)


def _reading(call: Call, refs: list[Ref]) -> Call:
    """`call` with `refs` in place of its own, in order."""
    remaining = iter(refs)
    return call.map(lambda arg: next(remaining) if type(arg) is Ref else arg)
