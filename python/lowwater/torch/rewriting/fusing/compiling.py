"""Compiles expressions with Inductor, once for all the calls that share a structure."""

import contextvars
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from lowwater.errors import headline
from lowwater.progress import progress
from lowwater.torch import compat
from lowwater.torch.compat import inductor, shapes
from lowwater.torch.kernels import devices
from lowwater.torch.rewriting.fusing.expression import Expression, Number, Step, evaluate
from lowwater.torch.rewriting.fusing.sizes import Pattern, Sizes
from lowwater.torch.running import probe
from lowwater.torch.trace import Ref, Value


@dataclass(frozen=True)
class Structure:
    """What a kernel computes, whatever the sizes. Its tensors are the operands, then results."""

    steps: tuple[Step, ...]
    numbers: tuple[type | None, ...]
    """For each operand, its type if it is a scalar."""
    dtypes: tuple[torch.dtype, ...]
    orders: tuple[tuple[int, ...], ...]
    """For each tensor, the dimensions along which it moves, from the innermost."""
    ones: tuple[tuple[bool, ...], ...]
    device: torch.device
    settings: Hashable

    @property
    def name(self) -> str:
        names = (step.function.__name__.partition(".")[0] for step in self.steps)
        return "fused." + "+".join(dict.fromkeys(names))


Signature = tuple[Structure, Sizes]


def signature(expression: Expression, results: Sequence[Value]) -> Signature:
    refs = (*expression.refs, *(result.layout for result in results))
    strides = tuple(
        tuple(step * (size > 1) for size, step in zip(ref.shape, ref.stride, strict=True))
        for ref in refs
    )
    structure = Structure(
        expression.steps,
        tuple(type(o.value) if isinstance(o, Number) else None for o in expression.operands),
        tuple(ref.dtype for ref in refs),
        tuple(tuple(d for s, d in sorted((s, d) for d, s in enumerate(t)) if s) for t in strides),
        tuple(tuple(size == 1 for size in ref.shape) for ref in refs),
        results[0].device,
        devices.kernel_settings(),
    )
    numbers = tuple(o.value for o in expression.operands if isinstance(o, Number))
    return structure, Sizes(tuple(ref.shape for ref in refs), strides, numbers)


class Kernel:
    """Compiled code for a pattern of sizes. It writes its results into tensors that it is given."""

    def __init__(self, structure: Structure, pattern: Pattern, example: Sizes) -> None:
        self.structure, self.pattern = structure, pattern
        self._env = shapes.ShapeEnv()
        examples = enumerate(pattern.symbols(example))
        symbols = [shapes.new_size(self._env, position, size) for position, size in examples]
        self._symbols = len(symbols)
        with compat.FakeTensorMode(shape_env=self._env) as fake_mode:
            tensors = [
                torch.empty_strided(shape, stride, dtype=dtype, device=structure.device)
                for (shape, stride), dtype in zip(
                    pattern.layouts(symbols), structure.dtypes, strict=True
                )
            ]
            arguments = [*symbols, *self.scalars(example), *tensors]
        self.run = inductor.compile_function(self._compute, arguments, fake_mode)
        self._guards = shapes.guard_code(self._env, symbols)

    def takes(self, sizes: Sizes) -> bool:
        return self.pattern.has(sizes) and shapes.guards_hold(
            self._env, self._guards, self.pattern.symbols(sizes)
        )

    def scalars(self, sizes: Sizes) -> list[Tensor]:
        return [
            torch.full(
                (),
                number,
                dtype=torch.int64 if isinstance(number, int) else torch.float64,
                device=self.structure.device,
            )
            for number, fixed in zip(sizes.numbers, self.pattern.numbers, strict=True)
            if fixed is None
        ]

    def _compute(self, *arguments: Any) -> tuple[()]:
        given = iter(arguments[self._symbols :])
        numbers = iter([next(given) if n is None else n for n in self.pattern.numbers])
        operands = [next(numbers if kind else given) for kind in self.structure.numbers]
        for result, out in zip(evaluate(self.structure.steps, operands), given, strict=True):
            out.copy_(result)
        return ()


class Fused:
    """The target of a fused call: a kernel at one size."""

    def __init__(self, kernel: Kernel, sizes: Sizes, results: Sequence[Ref]) -> None:
        self.__qualname__ = kernel.structure.name
        self.is_elementwise = kernel.structure.steps[-1].dtype is not None
        """Whether `out` may be an operand that has the result's layout."""
        self.kernel = kernel
        self._sizes, self._results = sizes, results
        self._symbols = kernel.pattern.symbols(sizes)

    def __eq__(self, other: object) -> bool:
        return type(other) is Fused and (self.kernel, self._sizes) == (other.kernel, other._sizes)

    def __hash__(self) -> int:
        return hash((self.kernel, self._sizes))

    def __call__(self, *operands: Tensor, out: Tensor | None = None) -> Tensor | list[Tensor]:
        structure = self.kernel.structure
        # Inductor checks shapes and strides, but would read another type's bytes as its own.
        for operand, dtype in zip(operands, structure.dtypes, strict=False):
            if operand.dtype != dtype:
                raise TypeError(f"an operand was traced as {dtype}, but is {operand.dtype}")
        results = [out] if out is not None else [*map(self._allocate, self._results)]
        self.kernel.run([*self._symbols, *self.kernel.scalars(self._sizes), *operands, *results])
        return results if out is None else out

    def _allocate(self, layout: Ref) -> Tensor:
        device = self.kernel.structure.device
        return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=device)


@dataclass
class _Family:
    """The kernels of one structure."""

    structure: Structure
    kernels: list[Kernel] = field(default_factory=list)
    samples: list[Sizes] = field(default_factory=list)
    has_failed: bool = False

    def find(self, sizes: Sizes) -> Kernel | None:
        return next((kernel for kernel in self.kernels if kernel.takes(sizes)), None)

    def cover(self, wanted: Iterable[Sizes]) -> dict[Sizes, Kernel]:
        """A kernel for each size, but for those that Inductor fails at."""
        found = {sizes: self.find(sizes) for sizes in wanted}
        missing = [sizes for sizes, kernel in found.items() if kernel is None]
        self.samples += [] if self.has_failed else missing
        # Inductor tunes loops for the size that it is shown, and the largest matters most.
        for sizes in sorted(missing, key=lambda sizes: -max(map(prod, sizes.shapes))):
            found[sizes] = self.find(sizes) or self._compile(sizes)
        return {sizes: kernel for sizes, kernel in found.items() if kernel is not None}

    def _compile(self, example: Sizes) -> Kernel | None:
        if self.has_failed:
            return None
        if self.structure.device.type == "cpu" and (fault := inductor.missing_cpp_compiler()):
            raise RuntimeError(
                f"compile=True needs a C++ compiler: install g++ or clang++, or set CXX. {fault}"
            )
        try:
            self.kernels.append(Kernel(self.structure, Pattern(self.samples), example))
        except Exception as error:
            self.has_failed = True
            cause = headline(error)
            message = f"Inductor cannot compile {self.structure.name}, so it stays unfused: {cause}"
            warnings.warn(message, stacklevel=1)
            return None
        return self.kernels[-1]


_families: dict[Structure, _Family] = {}


def kernels_for(signatures: Iterable[Signature]) -> dict[Signature, Kernel]:
    """Compile what no known kernel takes. A signature that Inductor fails at is left out."""
    wanted: dict[Structure, list[Sizes]] = {}
    for structure, sizes in dict.fromkeys(signatures):
        wanted.setdefault(structure, []).append(sizes)

    def cover_all(report: Callable[[float], None]) -> dict[Signature, Kernel]:
        found: dict[Signature, Kernel] = {}
        for done, (structure, sizes) in enumerate(wanted.items()):
            report(done / len(wanted))
            family = _families.setdefault(structure, _Family(structure))
            found |= {(structure, s): kernel for s, kernel in family.cover(sizes).items()}
        return found

    context = contextvars.copy_context()  # Where Inductor keeps the user's settings.
    with progress("compiling kernels") as report:
        return probe.aside(lambda: context.run(cover_all, report))
