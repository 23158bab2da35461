"""What one kernel computes: elementwise steps, the last of which may be a reduction instead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lowwater.torch.rewriting.fusing import windows
from lowwater.torch.trace import Ref


@dataclass(frozen=True, slots=True)
class Number:
    """A scalar that is only used in arithmetic, so a kernel can take it as an argument."""

    value: int | float


Operand = Ref | Number


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for an operand, or for an earlier step's result."""

    index: int
    is_step: bool


@dataclass(frozen=True, slots=True)
class Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    dtype: torch.dtype | None
    """Of an elementwise step's result. A reduction has none."""


@dataclass(frozen=True)
class Expression:
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, step: Step) -> "Expression":
        """From a step that has operands in place of slots."""
        builder = _Builder()
        args = (builder.operand(a) if isinstance(a, Operand) else a for a in step.args)
        builder.step(replace(step, args=tuple(args)))
        return builder.finish()

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Ref))

    @cached_property
    def reads(self) -> frozenset[int]:
        return frozenset(ref.value for ref in self.refs)

    @property
    def is_elementwise(self) -> bool:
        return self.steps[-1].dtype is not None

    def inlining(self, maker: "Expression", layout: Ref) -> "Expression | None":
        """This, computing the value `layout` by the elementwise `maker` instead of reading it."""
        builder, slots = _Builder(), []
        for operand in self.operands:
            if isinstance(operand, Number) or operand.value != layout.value:
                slots.append(builder.operand(operand))
                continue
            # Under a broadcast, each element would be computed many times.
            if operand.dtype != layout.dtype or operand.numel > min(layout.numel, operand.extent):
                return None
            behind = []
            for theirs in maker.operands:
                seen = windows.through(operand, layout, theirs) if type(theirs) is Ref else theirs
                if seen is None:
                    return None
                behind.append(builder.operand(seen))
            slots.append(builder.steps(maker.steps, behind))
        builder.steps(self.steps, slots)
        return builder.finish()


def evaluate(steps: Sequence[Step], operands: Sequence[Any]) -> tuple[Tensor, ...]:
    made: list[Any] = []
    for step in steps:
        result = step.function(*_filled(step.args, operands, made), **dict(step.kwargs))
        made.append(result if step.dtype is None else result.to(step.dtype))
    return made[-1] if isinstance(made[-1], tuple) else (made[-1],)


def _filled(args: Sequence[Any], operands: Sequence[Any], made: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        (made if arg.is_step else operands)[arg.index] if type(arg) is Slot else arg for arg in args
    )


class _Builder:
    """Collects operands and steps, each once."""

    def __init__(self) -> None:
        self._operands: dict[tuple[Operand, type], Slot] = {}
        self._steps: dict[Step, Slot] = {}

    def operand(self, operand: Operand) -> Slot:
        # 2 and 2.0 are equal, but promote an integer tensor differently.
        key = (operand, type(operand.value))
        return self._operands.setdefault(key, Slot(len(self._operands), False))

    def step(self, step: Step) -> Slot:
        return self._steps.setdefault(step, Slot(len(self._steps), True))

    def steps(self, steps: Sequence[Step], operands: Sequence[Slot]) -> Slot:
        made: list[Slot] = []
        for step in steps:
            args = _filled(step.args, operands, made)
            made.append(self.step(Step(step.function, args, step.kwargs, step.dtype)))
        return made[-1]

    def finish(self) -> Expression:
        return Expression(tuple(operand for operand, _ in self._operands), tuple(self._steps))
