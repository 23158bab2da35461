"""Traces a graph from Dynamo, by running it and its backward on fake tensors."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, fx

from lowwater.errors import headline
from lowwater.torch import compat
from lowwater.torch.compat import dynamo, shapes
from lowwater.torch.kernels import subclasses
from lowwater.torch.kernels.subclasses import Wrapping
from lowwater.torch.trace import Gradient, Trace, prune
from lowwater.torch.tracing.capture.interpreter import Interpreter
from lowwater.torch.tracing.capture.reach import Interior, Reach
from lowwater.torch.tracing.capture.recorder import Recorder, UntraceableError
from lowwater.torch.tracing.capture.symbols import SYMBOLIC, Symbols

# Eager lets an input change after the forward unless it was saved. A repeat reads it later, so
# it needs a copy. Larger inputs are not copied, and changing one that is read again is an error.
_SNAPSHOT_BYTES = 64 << 10

REMEMBERED_SIZES = 64
"""For how many sizes a concrete trace or plan is kept, so that a long run does not grow."""

Used = frozenset[int]
"""Which of a graph's results receive a gradient."""


@dataclass(frozen=True)
class Result:
    """A distinct tensor that the graph makes and returns."""

    wrapping: Wrapping | None
    requires_grad: bool
    is_scalar: bool


@dataclass(frozen=True)
class Returned:
    """What the graph returns at one position: a result, one of its arguments, or a number."""

    result: int | None = None
    argument: int | None = None
    number: Any = None
    window: tuple[Any, ...] | None = None
    """The shape, strides and offset by which it views its result."""


@dataclass(frozen=True)
class Backward:
    trace: Trace
    tangent_wrappings: dict[int, Wrapping | None]
    """By result, in the order of the trace's tangents."""
    gradient_wrappings: dict[int, Wrapping | None]
    """By argument."""


class Template:
    """One graph's forward, from which a backward is traced for each choice of results.

    `args` are the real arguments. `examples` are Dynamo's, whose symbolic sizes become ours;
    without them the template is of this one shape.
    """

    def __init__(
        self, graph: fx.GraphModule, args: Sequence[Any], examples: Sequence[Any] | None
    ) -> None:
        self._sizes = sizes_among(args)
        self.symbols = Symbols(self._sizes if examples else ())
        fake_mode = compat.FakeTensorMode(shape_env=self.symbols.env, allow_non_fake_inputs=True)
        self._recorder = Recorder(fake_mode, self.symbols)
        self._backwards: dict[Used, Backward] = {}
        self._traces: LRUCache[tuple[Used, tuple[float, ...]], Trace] = LRUCache(REMEMBERED_SIZES)
        self.changed_inputs: list[int] = []
        """The values of the inputs that the forward changes."""
        self._leaves: dict[int, Tensor] = {}
        self._input_values: dict[int, tuple[int, ...]] = {}
        self.results: list[Result] = []
        self.updated: dict[int, int] = {}
        """The result that replaces each argument that the graph changes under autograd."""
        with self._tracing():
            fakes = self._fake_arguments(args, examples)
            self._trace_forward(graph, args, fakes)
        self.reach = Reach(self._made, self._leaves)
        self.likely_used = self.reach.likely_used()
        self.receivers = self.reach.receivers()
        """The arguments that can get a gradient. The last gets its own first."""

    @cached_property
    def results_kind(self) -> Hashable:
        """The same for a graph's templates at other sizes."""
        return tuple((result.requires_grad, result.is_scalar) for result in self.results)

    def admits(self, sizes: Sequence[float]) -> bool:
        return self.symbols.admit(sizes) if self.symbols.env else tuple(sizes) == self._sizes

    def trace(self, used: Used, sizes: tuple[float, ...]) -> Trace:
        with dynamo.compile_lock:
            if (used, sizes) not in self._traces:
                symbolic = self.backward(used).trace
                if not self.admits(sizes):
                    line = self._recorder.origin.line
                    raise UntraceableError(f"{line}: it differs at these sizes")
                self._traces[used, sizes] = self.symbols.instantiate(symbolic, sizes)
            return self._traces[used, sizes]

    def backward(self, used: Used) -> Backward:
        if used not in self._backwards:
            with self._tracing(), compat.without_autocast():
                self._backwards[used] = self._trace_backward(used)
        return self._backwards[used]

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        # Autocast's cache decides whether a weight used twice is cast twice, so it stays on.
        torch.clear_autocast_cache()
        try:
            with (
                dynamo.compile_lock,
                compat.without_dispatch_modes(),
                compat.without_saved_tensor_hooks(),
                torch.autograd.set_multithreading_enabled(False),
                torch.autograd.set_detect_anomaly(False),
                torch.set_grad_enabled(torch.is_grad_enabled()),
                self.symbols.dispatch(),
                self._recorder.fake_mode,
            ):
                yield
            self.symbols.seal()
        except Exception as error:
            raise UntraceableError(f"{self._recorder.origin.line}: {headline(error)}") from error
        finally:
            torch.clear_autocast_cache()

    def _fake_arguments(self, args: Sequence[Any], examples: Sequence[Any] | None) -> list[Any]:
        fakes = list(args)
        ours: dict[str, Any] = {}
        if examples:
            positions = [i for i, arg in enumerate(args) if type(arg) in (int, float)]
            for position, size in zip(positions, self.symbols.sizes, strict=True):
                fakes[position] = ours[str(examples[position])] = size

        def our_size(size: Any) -> Any:
            is_symbolic = isinstance(size, SYMBOLIC)
            return shapes.evaluator([shapes.expression(size)])(ours)[0] if is_symbolic else size

        for position, real in enumerate(args):
            if not isinstance(real, Tensor):
                continue
            wrapping = subclasses.wrapping_of(real)
            if wrapping is not None and examples:
                raise UntraceableError("a tensor subclass needs concrete sizes")
            plain = []
            for part in subclasses.unwrap(real):
                if part.layout != torch.strided or part.is_conj() or part.is_neg():
                    raise UntraceableError("an input is sparse or lazily conjugated")
                like = examples[position] if examples else part
                shape, stride = ([*map(our_size, sizes)] for sizes in (like.shape, like.stride()))
                plain.append(
                    torch.empty_strided(shape, stride, dtype=part.dtype, device=part.device)
                )
            self._input_values[position] = tuple(map(self._recorder.declare, plain))
            fake = subclasses.wrap(wrapping, iter(plain))
            if real.requires_grad:
                self._leaves[position] = fake.requires_grad_()
            fakes[position] = fake if real.is_leaf else Interior.apply(fake)
        return fakes

    def _trace_forward(self, graph: fx.GraphModule, args: Sequence[Any], fakes: list[Any]) -> None:
        recorder = self._recorder
        inputs = len(recorder.values)
        tensors = {position: fakes[position] for position in self._input_values}
        before = {p: (t.grad_fn, compat.version(t), self._refs(t)) for p, t in tensors.items()}
        geometries = {p: (t.shape, t.stride()) for p, t in tensors.items()}
        storages = {p: _storages(t) for p, t in tensors.items()}
        self._inputs = list(tensors.values())
        with recorder:
            returned = Interpreter(graph, recorder).run(*fakes)
        self.leaves_grad_enabled = torch.is_grad_enabled()

        self._made: list[Tensor] = []
        self.returned = [self._classify(output, fakes, returned) for output in returned]
        self.bumped = [p for p, t in tensors.items() if compat.version(t) != before[p][1]]
        """The arguments whose version counter the forward advances."""
        snapshots, write_backs = set(), []
        for position, tensor in tensors.items():
            grad_fn, _, old_refs = before[position]
            if _storages(tensor) != storages[position]:
                raise UntraceableError("it assigns to an input's data")
            if not self.symbols.are_same(geometries[position], (tensor.shape, tensor.stride())):
                raise UntraceableError("it changes the shape of an input in place")
            if tensors[position].grad_fn is not grad_fn:
                self.updated[position] = self._result(tensor)
                self.bumped.remove(position)
            parts = zip(
                old_refs, self._refs(tensor), subclasses.unwrap(args[position]), strict=True
            )
            for old, new, real in parts:
                is_changed = new.value != old.value
                if is_changed and position not in self.updated:
                    write_backs.append((old.value, new.value))
                self.changed_inputs += [old.value] * is_changed
                is_weight = isinstance(args[position], torch.nn.Parameter)
                is_small = real.untyped_storage().nbytes() <= _SNAPSHOT_BYTES
                if is_changed or (is_small and not is_weight):
                    snapshots.add(old.value)

        outputs = tuple(ref for tensor in self._made for ref in self._refs(tensor))
        if not {ref.value for ref in outputs}.isdisjoint(new for _, new in write_backs):
            raise UntraceableError("it returns a view of an input that it changes")
        self._forward = Trace(
            values=(),
            inputs=inputs,
            constants=recorder.constants,
            snapshots=frozenset(snapshots),
            forward=recorder.take_calls(),
            outputs=outputs,
            write_backs=tuple(write_backs),
            draws=recorder.draws,
        )

    def _refs(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(map(self._recorder.ref, subclasses.unwrap(tensor)))

    def _classify(self, output: Any, fakes: list[Any], outputs: Sequence[Any]) -> Returned:
        if not isinstance(output, Tensor):
            return Returned(number=self.symbols.plain(output))
        for position, fake in enumerate(fakes):
            if output is fake:
                return Returned(argument=position)
        # Autograd must know it for a view, in case either is changed in place.
        base = compat.base_of(output)
        is_view = base is not output and any(base is other for other in outputs)
        is_alike = (base.dtype, base.requires_grad) == (output.dtype, output.requires_grad)
        if is_view and is_alike and subclasses.wrapping_of(output) is None:
            ref = self._recorder.ref(output)
            return Returned(self._result(base), window=(ref.shape, ref.stride, ref.offset))
        return Returned(result=self._result(output))

    def _result(self, tensor: Tensor) -> int:
        for index, made in enumerate(self._made):
            if made is tensor:
                return index
        self._made.append(tensor)
        wrapping = subclasses.wrapping_of(tensor)
        self.results.append(Result(wrapping, tensor.requires_grad, tensor.dim() == 0))
        return len(self._made) - 1

    def _trace_backward(self, used: Used) -> Backward:
        recorder = self._recorder
        recorder.start_backward()
        tangents = {
            i: _dense_like(subclasses.as_gradient(self._made[i].detach())) for i in sorted(used)
        }
        values = [recorder.declare(p) for t in tangents.values() for p in subclasses.unwrap(t)]
        order = self.receivers[::-1]
        found: dict[int, Tensor] = {}
        inputs_before = [*map(self._refs, self._inputs)]
        if used and order:
            with recorder:
                gradients = torch.autograd.grad(
                    [self._made[i] for i in tangents],
                    [self._leaves[position] for position in order],
                    list(tangents.values()),
                    retain_graph=True,
                    allow_unused=True,
                )
            found = {p: g for p, g in zip(order, gradients, strict=True) if g is not None}
        if inputs_before != [*map(self._refs, self._inputs)]:
            raise UntraceableError("its backward changes an input")
        handed = tuple(
            Gradient(p, tuple(map(recorder.read, subclasses.unwrap(g))), self._input_values[p])
            for p, g in found.items()
        )

        trace = self._forward
        needed = {ref.value for gradient in handed for ref in gradient.refs}
        backward = prune(recorder.take_calls(), needed, keep_effects=True)
        needed.update(trace.returned)
        trace = replace(
            trace,
            values=tuple(recorder.values),
            constants=dict(recorder.constants),
            forward=prune(trace.forward, needed, keep_effects=True),
            tangents=tuple(values),
            backward=backward,
            gradients=handed,
        )
        return Backward(
            trace,
            {index: subclasses.wrapping_of(tangent) for index, tangent in tangents.items()},
            {position: subclasses.wrapping_of(gradient) for position, gradient in found.items()},
        )


def sizes_among(args: Sequence[Any]) -> tuple[float, ...]:
    """Dynamo passes each size or number that changes as an argument of its own."""
    return tuple(arg for arg in args if type(arg) in (int, float))


def _storages(tensor: Tensor) -> list[int]:
    return [compat.storage_id(part) for part in subclasses.unwrap(tensor)]


def _dense_like(tensor: Tensor) -> Tensor:
    plain = (torch.empty_like(part) for part in subclasses.unwrap(tensor))
    return subclasses.wrap(subclasses.wrapping_of(tensor), plain)
