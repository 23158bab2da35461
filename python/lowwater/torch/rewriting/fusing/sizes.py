"""Finds which of a kernel's sizes and scalars vary, from the calls seen so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

Dims = tuple[int, ...]
Term = tuple[int, tuple[int, ...]]
"""A factor, and the symbols that it multiplies."""


@dataclass(frozen=True)
class Sizes:
    """All that differs between two calls of one structure."""

    shapes: tuple[Dims, ...]
    strides: tuple[Dims, ...]
    numbers: tuple[int | float, ...]


class Pattern:
    """The narrowest family of sizes that has every sample. What never differed stays fixed."""

    def __init__(self, samples: Sequence[Sizes]) -> None:
        columns = zip(*(sample.numbers for sample in samples), strict=True)
        self.numbers = [column[0] if len(set(column)) == 1 else None for column in columns]
        """Each scalar, unless it varies."""
        self._places: list[tuple[bool, int, int]] = []
        self._terms: dict[Dims, Term] = {}
        self._shapes: list[list[Term]] = []
        self._strides: list[list[Term]] = []
        for tensor in range(len(samples[0].shapes)):
            sizes = enumerate(zip(*(sample.shapes[tensor] for sample in samples), strict=True))
            self._shapes.append([self._term(column, (False, tensor, d)) for d, column in sizes])
        for tensor in range(len(samples[0].shapes)):
            self._strides.append(self._stride_terms(samples, tensor))

    def symbols(self, sizes: Sizes) -> list[int]:
        return [
            (sizes.strides if is_stride else sizes.shapes)[tensor][dim]
            for is_stride, tensor, dim in self._places
        ]

    def layouts(self, symbols: Sequence[Any]) -> Iterator[tuple[Dims, Dims]]:
        """Each tensor's shape and strides, where `symbols` are plain or symbolic integers."""

        def evaluate(terms: list[Term]) -> Dims:
            return tuple(prod((symbols[s] for s in used), start=factor) for factor, used in terms)

        return zip(map(evaluate, self._shapes), map(evaluate, self._strides), strict=True)

    def has(self, sizes: Sizes) -> bool:
        numbers = zip(self.numbers, sizes.numbers, strict=True)
        layouts = list(zip(sizes.shapes, sizes.strides, strict=True))
        return list(self.layouts(self.symbols(sizes))) == layouts and all(
            fixed in (None, given) for fixed, given in numbers
        )

    def _term(self, column: Dims, place: tuple[bool, int, int]) -> Term:
        if len(set(column)) == 1:
            return column[0], ()
        if column not in self._terms:
            self._terms[column] = 1, (len(self._places),)
            self._places.append(place)
        return self._terms[column]

    def _stride_terms(self, samples: Sequence[Sizes], tensor: int) -> list[Term]:
        """Strides as products of sizes where they can be, or loops would not merge."""
        terms: dict[int, Term] = {}
        first = samples[0].strides[tensor]
        for dim in sorted(range(len(first)), key=first.__getitem__):
            column = tuple(sample.strides[tensor][dim] for sample in samples)
            step = terms[dim] = self._term(column, (True, tensor, dim))
            size = self._shapes[tensor][dim]
            spans = tuple(s.strides[tensor][dim] * s.shapes[tensor][dim] for s in samples)
            self._terms.setdefault(spans, (step[0] * size[0], step[1] + size[1]))
        return [terms[dim] for dim in range(len(first))]
