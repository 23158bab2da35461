"""Writes down the kernel calls that eager PyTorch makes, as it runs on fake tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowwater.torch import compat
from lowwater.torch.compat import FakeTensor, FakeTensorMode, OpOverload, aten, launches
from lowwater.torch.kernels import execution, operators
from lowwater.torch.trace import Call, Origin, Ref, Value, leaves, map_leaves
from lowwater.torch.tracing.capture.symbols import Symbols

_ASSIGNS_DATA = "aten::shallow_copy_data_"
_RESHAPES_STORAGE = (aten.set_, aten.resize_, aten.resize_as_)
# Each leaves its backward a buffer whose size only the real kernel knows.
_FUSED_RNNS = (aten.mkldnn_rnn_layer, aten._cudnn_rnn, aten.miopen_rnn)


class UntraceableError(Exception):
    """The graph does something that a trace cannot hold."""


class Recorder(compat.TorchDispatchMode):
    """Sits above a fake mode and below autograd, autocast and tensor subclasses."""

    supports_higher_order_operators = True

    def __init__(self, fake_mode: FakeTensorMode, symbols: Symbols) -> None:
        super().__init__()
        self.fake_mode = fake_mode
        self.symbols = symbols
        self.values: list[Value] = []
        self.constants: dict[int, Tensor] = {}
        self.calls: list[Call] = []
        self.draws = 0
        self.origin = Origin()
        self.origins: dict[int, Origin] = {}
        """By the sequence number of the autograd node, for calls in the backward."""
        self._in_backward = False
        self._latest: dict[int, int] = {}
        self._at_return: dict[int, int] = {}
        self._alive: list[Tensor] = []  # Or a later storage could take a dead one's id.
        self._in_flight: dict[int, tuple[int, ...]] = {}

    def declare(self, tensor: Tensor) -> int:
        """Give `tensor`'s storage a new value."""
        self._alive.append(tensor)
        value = self._latest[compat.storage_id(tensor)] = len(self.values)
        self.values.append(Value(self._window(tensor, value), tensor.device))
        return value

    def ref(self, tensor: Tensor) -> Ref:
        value = self._latest.get(compat.storage_id(tensor))
        if value is None:
            raise UntraceableError("it reads a tensor that was made outside the graph")
        return self._window(tensor, value)

    def read(self, tensor: Tensor) -> Ref:
        """As `ref`, but a lazily conjugated or negated tensor is computed first."""
        if tensor.is_conj():
            kernel, stored = aten.conj_physical.default, tensor.conj()
        elif tensor.is_neg():
            kernel, stored = aten.neg.default, compat.negated_view(tensor)
        else:
            return self.ref(tensor)
        operand, result = self.read(stored), self.declare(torch.empty_like(stored))
        self.calls.append(Call(kernel, (operand,), {}, (result,), (), self._origin()))
        return self.values[result].layout

    def constant(self, real: Tensor) -> Tensor:
        if real.requires_grad:
            raise UntraceableError("it differentiates a tensor that is not among its inputs")
        with compat.without_dispatch_modes(), self.fake_mode:
            fake = torch.empty_strided(
                real.shape, real.stride(), dtype=real.dtype, device=real.device
            )
        self.constants[self.declare(fake)] = real
        return fake

    def start_backward(self) -> None:
        """Forget any earlier backward, which may have written over what the forward saved."""
        self._at_return = self._at_return or dict(self._latest)
        self._latest, self.calls, self._in_backward = dict(self._at_return), [], True

    def take_calls(self) -> tuple[Call, ...]:
        calls, self.calls = self.calls, []
        return tuple(calls)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (Tensor, torch.nn.Parameter, FakeTensor) for kind in types):
            return NotImplemented  # The subclass calls back with its inner tensors.
        if func is launches.OPERATOR:
            return self._launch(kwargs)
        if not isinstance(func, OpOverload):
            raise UntraceableError(f"{func} runs code of its own")
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            # Fake mode remembers a literal's value only if it sees this very call.
            result = func(*args)
            self._record(aten.clone.default, (self.ref(self.constant(args[0])),), {}, result, [])
            return result
        if func.overloadpacket in _RESHAPES_STORAGE or func.name() == _ASSIGNS_DATA:
            raise UntraceableError(f"{func} changes a tensor's storage")
        if func.overloadpacket in _FUSED_RNNS:
            raise UntraceableError(f"{func} keeps a buffer of unknown size")
        if func is aten._efficientzerotensor.default:
            func = aten.zeros.default

        args = map_leaves(args, self._fake)
        kwargs = {name: map_leaves(arg, self._fake) for name, arg in kwargs.items()}
        traced_args = map_leaves(args, self._argument)
        traced_kwargs = {name: map_leaves(arg, self._argument) for name, arg in kwargs.items()}
        changed = operators.mutated(func, args, kwargs)
        before = [tensor.shape for tensor in changed]
        for tensor in changed:
            self.ref(tensor)
        if operators.is_wait(func):
            result, changed = args[0], [args[0]]
        else:
            result = func(*args, **kwargs)
            if not self.symbols.are_same(before, [tensor.shape for tensor in changed]):
                raise UntraceableError(f"{func} resizes its output")
        self._record(func, traced_args, traced_kwargs, result, changed)
        return result

    def _launch(self, keywords: dict[str, Any]) -> None:
        """A Triton kernel returns nothing, and changes some of its arguments in place."""
        named = {name: self._fake(arg) for name, arg in keywords["kwargs"].items()}
        if not launches.is_plain(keywords):
            raise UntraceableError("it gives a Triton kernel a tuple or a tensor descriptor")
        launch = launches.Launch(keywords | {"kwargs": named})
        args = map_leaves((list(keywords["grid"]), *named.values()), self._argument)
        updates = self._next_versions([named[name] for _, name in launch.written])
        self.calls.append(Call(launch, args, {}, (), updates, self._origin(), None, not updates))

    def _fake(self, arg: Any) -> Any:
        is_real = isinstance(arg, Tensor) and not isinstance(arg, FakeTensor)
        return self.constant(arg) if is_real else arg

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, torch.Generator):
            raise UntraceableError("it draws from a generator of its own")
        return self.read(arg) if isinstance(arg, Tensor) else self.symbols.plain(arg)

    def _window(self, tensor: Tensor, value: int) -> Ref:
        if tensor.is_conj() or tensor.is_neg():
            raise UntraceableError("it returns or changes a lazily conjugated tensor")
        plain = self.symbols.plain
        shape, stride = tuple(map(plain, tensor.shape)), tuple(map(plain, tensor.stride()))
        return Ref(value, tensor.dtype, shape, stride, plain(tensor.storage_offset()))

    def _record(
        self, op: OpOverload, args: Any, kwargs: Any, result: Any, changed: Sequence[Tensor]
    ) -> None:
        results = tuple(self._fresh(leaf) for leaf in leaves(result))
        updates = self._next_versions(changed)
        only_checks = not compat.schema(op).returns and not updates
        is_effect = only_checks or operators.communicates(op)
        if not (is_effect or updates or any(value is not None for value in results)):
            return  # A view, or a question about sizes.

        draw = None
        if not is_effect and operators.may_draw(op, args, kwargs):
            draw, self.draws = self.draws, self.draws + 1
        call = Call(op, args, kwargs, results, updates, self._origin(), draw, is_effect)
        if operators.is_wait(op):
            call = replace(call, holds=self._in_flight.pop(updates[0][0], ()))
        elif operators.communicates(op):
            changed_values = {old for old, _ in updates}
            buffers = tuple(value for value in call.reads if value not in changed_values)
            self._in_flight |= dict.fromkeys(call.writes, buffers)
        self.calls += self._cheaper_to_keep(call)

    def _fresh(self, result: Any) -> int | None:
        if not isinstance(result, Tensor):
            return None
        if result.layout != torch.strided:
            raise UntraceableError("it makes a sparse tensor")
        return None if compat.storage_id(result) in self._latest else self.declare(result)

    def _next_versions(self, changed: Sequence[Tensor]) -> tuple[tuple[int, int], ...]:
        return tuple(map(self._next_version, dict.fromkeys(map(compat.storage_id, changed))))

    def _next_version(self, storage: int) -> tuple[int, int]:
        old = self._latest[storage]
        if old in self.constants:
            raise UntraceableError("it changes a constant in place")
        new = self._latest[storage] = len(self.values)
        self.values.append(Value(self.values[old].layout.on(new), self.values[old].device))
        return old, new

    def _origin(self) -> Origin:
        node = compat.running_node() if self._in_backward else None
        if node is not None:
            self.origin = self.origins.get(compat.sequence_number(node), self.origin)
        return self.origin

    def _cheaper_to_keep(self, call: Call) -> list[Call]:
        """Calls with the same results, bit for bit, that leave a plan more freedom."""
        if call.target in operators.FILLS:
            made = self.values[call.writes[0]]
            layout = made.layout
            args = (
                layout.shape,
                layout.stride,
                layout.dtype,
                made.device,
                operators.FILLS[call.target],
            )
            return [replace(call, target=execution.filled, args=args, kwargs={})]
        if call.target is aten.bernoulli_.float and len(call.args) == 2:
            return self._dropout_mask(call)
        return [call]

    def _dropout_mask(self, call: Call) -> list[Call]:
        """CPU dropout draws its mask as floats. Booleans take the same draws in a byte each."""
        (old, new), noise = call.updates[0], call.args[0]
        maker = self.calls[-1] if self.calls else None
        is_fresh = maker is not None and maker.target is execution.filled and maker.writes == (old,)
        if (
            not is_fresh
            or noise != self.values[old].layout
            or self.values[old].device.type != "cpu"
        ):
            return [call]
        mask = Ref(len(self.values), torch.bool, noise.shape, noise.stride)
        self.values.append(Value(mask, self.values[old].device))
        arguments = (noise.shape, noise.stride, call.args[1])
        return [
            Call(execution.draw_mask, arguments, {}, (mask.value,), (), call.origin, call.draw),
            Call(aten._to_copy.default, (mask,), {"dtype": noise.dtype}, (new,), (), call.origin),
        ]
