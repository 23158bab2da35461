"""Decides which elementwise results are computed inside their readers instead of being stored.

A reader gets a copy of its maker's steps and keeps its own place in the trace, so a fused kernel
is convex, stays in its phase, and has one large result. A maker that no one reads is pruned later.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from lowwater.torch.rewriting.fusing.expression import Expression
from lowwater.torch.rewriting.fusing.pieces import Piece, is_small
from lowwater.torch.trace import Trace, Value

_MOST_STEPS = 40
_ROUNDS = 2
# Operands that come to no more than this share of a value, such as a norm's statistics, are free.
_SLACK = 1 / 8
# Each further operand must be live at once, and few kernels gain from more than three.
_MOST_READ = 3.5


def inline(pieces: Sequence[Piece], values: Sequence[Value], trace: Trace) -> None:
    """Grow the expressions of `pieces`, which are those of `trace` in order."""
    inliner = _Inliner(pieces, values, trace)
    inliner.inline_what_is_no_larger()
    inliner.inline_what_saves_traffic()


class _Inliner:
    def __init__(self, pieces: Sequence[Piece], values: Sequence[Value], trace: Trace) -> None:
        self._pieces, self._values = pieces, values
        self._bytes = [value.bytes for value in values]
        self._first_backward = len(trace.forward)
        self._expressions = {i: p.expression for i, p in enumerate(pieces) if p.expression}
        self._makers = {
            pieces[i].writes[0]: i for i, e in self._expressions.items() if e.is_elementwise
        }
        self._readers: defaultdict[int, set[int]] = defaultdict(set)
        for index, expression in self._expressions.items():
            for value in expression.reads:
                self._readers[value].add(index)

        eager = [p.call for p in pieces if p.expression is None and p.call is not None]
        self._stored = {value for call in eager for value in call.reads} | trace.leaving
        # Reading one of these later than eager does would cost a copy.
        self._overwritten = {old for call in eager for old, _ in call.updates}
        # The user may change these after the forward, since eager's backward does not read them.
        self._forward_only = trace.snapshots - trace.saved

        self._stretches: list[int] = []
        """The same for two pieces of one phase that have no large eager call between them."""
        barriers = 0
        for index, piece in enumerate(pieces):
            if piece.expression is None and piece.call is not None:
                barriers += piece.call.is_effect or not is_small(piece.call, values)
            self._stretches.append(barriers + self._is_backward(index))

    def inline_what_is_no_larger(self) -> None:
        """Keeping such a value's operands costs no more than keeping it, wherever it is read."""
        for value, maker in self._makers.items():
            size = self._size(self._expressions[maker].reads)
            if value not in self._stored and size <= (1 + _SLACK) * self._bytes[value]:
                self._apply(self._inlined_everywhere(value))
                self._retire_if_unread(value)

    def inline_what_saves_traffic(self) -> None:
        """Last first, so that a value read twice within one kernel has a single reader."""
        unread = {m for v, m in self._makers.items() if not self._is_needed(v)}
        floor = max(
            (
                self._footprint(i, p.expression)
                for i, p in enumerate(self._pieces)
                if i not in unread
            ),
            default=0,
        )
        # A maker that was refused may be taken once it has grown, and shares more with its reader.
        for _ in range(_ROUNDS):
            for value in reversed(self._makers):
                if value not in self._stored and self._readers[value]:
                    grown = self._inlined_everywhere(value)
                    grown = {reader: self._rederived(reader, e) for reader, e in grown.items()}
                    if self._is_worthwhile(value, grown, floor):
                        self._apply(grown)
                self._retire_if_unread(value)

    def _retire_if_unread(self, value: int) -> None:
        if not self._is_needed(value):
            for operand in self._expressions[self._makers[value]].reads:
                self._readers[operand].discard(self._makers[value])

    def _is_worthwhile(self, value: int, grown: dict[int, Expression], floor: int) -> bool:
        maker, size = self._makers[value], self._bytes[value]
        added = 0
        for reader, expression in grown.items():
            read = self._size(expression.reads)
            growth = read - self._size(self._expressions[reader].reads)
            added += growth
            is_near = self._stretches[reader] == self._stretches[maker]
            is_modest = read <= _MOST_READ * size and self._footprint(reader, expression) <= floor
            if growth > _SLACK * size and not (is_near and is_modest):
                return False
        return added < size + self._size(self._expressions[maker].reads)

    def _rederived(self, reader: int, expression: Expression) -> Expression:
        """Without any operand that follows from the others, as a norm's result does."""
        # A maximum's backward finds its place by equality, which needs the stored value's bits.
        if any(step.dtype is torch.bool for step in expression.steps):
            return expression
        for value in sorted(expression.reads & self._makers.keys(), reverse=True):
            missing = self._expressions[self._makers[value]].reads - expression.reads
            if self._size(missing) <= _SLACK * self._bytes[value]:
                expression = self._inlined(reader, expression, value) or expression
        return expression

    def _inlined_everywhere(self, value: int) -> dict[int, Expression]:
        """Each reader's new expression, or nothing unless all of them can do without `value`."""
        grown = {}
        for reader in self._readers[value]:
            expression = self._inlined(reader, self._expressions[reader], value)
            if expression is None:
                return {}
            grown[reader] = expression
        return grown

    def _inlined(self, reader: int, expression: Expression, value: int) -> Expression | None:
        maker = self._makers[value]
        made = self._expressions[maker]
        crosses = self._is_backward(reader) and not self._is_backward(maker)
        if made.reads & self._overwritten or (crosses and made.reads & self._forward_only):
            return None
        grown = expression.inlining(made, self._values[value].layout)
        return grown if grown is not None and len(grown.steps) <= _MOST_STEPS else None

    def _apply(self, grown: dict[int, Expression]) -> None:
        for reader, expression in grown.items():
            for value in self._expressions[reader].reads:
                self._readers[value].discard(reader)
            for value in expression.reads:
                self._readers[value].add(reader)
            piece = self._pieces[reader]
            self._expressions[reader] = piece.expression = expression
            piece.call = None

    def _footprint(self, index: int, expression: Expression | None) -> int:
        piece = self._pieces[index]
        if expression is None:
            changed = [old for old, _ in piece.call.updates] if piece.call else []
            return self._size([*piece.reads, *piece.writes]) - self._size(changed)
        result = self._values[piece.writes[0]].layout
        is_in_place = expression.is_elementwise and any(
            ref == result.on(ref.value) and self._bytes[ref.value] == self._bytes[result.value]
            for ref in expression.refs
        )
        return self._size(expression.reads) + (0 if is_in_place else self._size(piece.writes))

    def _is_needed(self, value: int) -> bool:
        return value in self._stored or bool(self._readers[value])

    def _is_backward(self, index: int) -> bool:
        return self._pieces[index].source >= self._first_backward

    def _size(self, values: Iterable[int]) -> int:
        return sum(self._bytes[value] for value in values)
