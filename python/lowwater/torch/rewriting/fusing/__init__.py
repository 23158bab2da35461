"""Rewrites a trace to call kernels that Inductor has fused, which a plan treats as any other."""

from collections.abc import Sequence
from dataclasses import replace

from lowwater.torch.rewriting.fusing import compiling, inlining
from lowwater.torch.rewriting.fusing.pieces import Cutter, Piece
from lowwater.torch.trace import Call, Trace, Value


def fuse(trace: Trace) -> Trace:
    """The same step, with the same inputs, outputs, draws and effects, in fewer passes."""
    calls = trace.forward + trace.backward
    unfused: set[int] = set()
    while True:
        cutter = Cutter(trace.values)
        for source, call in enumerate(calls):
            (cutter.keep if source in unfused else cutter.cut)(source, call)
        values = cutter.values
        inlining.inline(cutter.pieces, values, trace)
        pieces, needed = _needed(cutter.pieces, trace)

        # A norm that was cut up no longer gives eager's statistics to a backward that was not.
        lacking = needed.difference(value for piece in pieces for value in piece.writes)
        if stuck := {i for i, call in enumerate(calls) if not lacking.isdisjoint(call.writes)}:
            unfused |= stuck
            continue
        fused = _compiled(pieces, values, calls)
        if stuck := {piece.source for piece, call in fused if call is None}:
            unfused |= stuck
            continue
        cut = len(trace.forward)
        return replace(
            trace,
            values=tuple(values),
            forward=tuple(call for piece, call in fused if call and piece.source < cut),
            backward=tuple(call for piece, call in fused if call and piece.source >= cut),
        )


def _needed(pieces: Sequence[Piece], trace: Trace) -> tuple[list[Piece], set[int]]:
    """The pieces that the step still depends on, and the values that they read."""
    kept, needed = [], set(trace.leaving)
    for piece in reversed(pieces):
        if (piece.call is not None and piece.call.is_seen) or not needed.isdisjoint(piece.writes):
            needed |= piece.reads
            kept.append(piece)
    return kept[::-1], needed


def _compiled(
    pieces: Sequence[Piece], values: Sequence[Value], calls: Sequence[Call]
) -> list[tuple[Piece, Call | None]]:
    """Each piece with its call, or with none if Inductor cannot compile it."""
    signatures = {
        index: compiling.signature(piece.expression, [values[value] for value in piece.writes])
        for index, piece in enumerate(pieces)
        if piece.call is None and piece.expression is not None
    }
    kernels = compiling.kernels_for(signatures.values())

    def call_of(index: int, piece: Piece) -> Call | None:
        if index not in signatures or signatures[index] not in kernels:
            return piece.call
        assert piece.expression is not None
        layouts = [values[value].layout for value in piece.writes]
        target = compiling.Fused(kernels[signatures[index]], signatures[index][1], layouts)
        return Call(target, piece.expression.refs, {}, piece.writes, (), calls[piece.source].origin)

    return [(piece, call_of(index, piece)) for index, piece in enumerate(pieces)]
