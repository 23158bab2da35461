"""Counts the memory of the eager code between a step's graphs."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lowwater.torch import devices, operators, private
from lowwater.torch.broken import wrappers
from lowwater.torch.capture import subclasses
from lowwater.torch.lowering import probe
from lowwater.torch.running import kernels
from lowwater.torch.trace import leaves, map_leaves


class Ledger(private.TorchDispatchMode):
    """Sees each eager operator, and follows every storage that the step has made until it dies."""

    supports_higher_order_operators = True

    def __init__(
        self,
        device: torch.device,
        on_demand: Callable[[int], None],
        on_change: Callable[[int], None],
    ) -> None:
        super().__init__()
        self.device = device
        self.live = 0
        self.wrappers: set[wrappers.Wrapper] = set()
        """Those seen at their housekeeping, which is not counted here."""
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._scalars: list[weakref.ref[Tensor]] = []
        self._on_demand = on_demand
        """Told, before an operator runs, the bytes that will be live."""
        self._on_change = on_change
        """Told the id of a storage before it is changed in place."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def follow(self, tensors: Iterable[Any], known: Iterable[Any] = ()) -> None:
        """Count the storages of `tensors`, except those that `known` share."""
        old = {private.storage_id(tensor) for tensor in _dense(known)}
        tensors = list(tensors)
        self._scalars += (weakref.ref(t) for t in tensors if isinstance(t, Tensor) and t.dim() == 0)
        for tensor in _dense(tensors):
            key = private.storage_id(tensor)
            if key not in old and key not in self._storages and tensor.device == self.device:
                storage = tensor.untyped_storage()
                size = devices.allocated_bytes(storage.nbytes(), self.device)
                self._storages[key] = weakref.ref(storage, self._forgetter(key)), size
                self.live += size

    def storages(self) -> list[tuple[int, int, int]]:
        """The id, bytes and number of tensors of each live storage."""
        found = ((key, size, ref()) for key, (ref, size) in list(self._storages.items()))
        return [(key, size, private.tensors_on(s)) for key, size, s in found if s is not None]

    def scalars(self) -> list[Tensor]:
        """Those that the step made and that are still alive, such as losses left on a module."""
        return [scalar for ref in self._scalars if (scalar := ref()) is not None]

    def move_to(self, device: torch.device) -> None:
        """The arguments were on the CPU, but the step is not."""
        self.device, self.live = device, 0
        self._storages.clear()

    def close(self) -> None:
        self._storages.clear()
        self._on_demand = self._on_change = _ignore

    def _forgetter(self, key: int) -> Callable[[object], None]:
        def forget(_: object) -> None:
            self.live -= self._storages.pop(key)[1]

        return forget

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        given = list(leaves((args, tuple(kwargs.values()))))
        if any(private.is_traceable_wrapper_subclass(arg) for arg in given):
            return NotImplemented  # The subclass calls back with its inner tensors.
        if wrapper := wrappers.at_work():
            self.wrappers.add(wrapper)
            return func(*args, **kwargs)
        if isinstance(func, private.OpOverload) and func.namespace == "aten" and not func.is_view:
            for tensor in _dense(operators.mutated(func, args, kwargs)):
                self._on_change(private.storage_id(tensor))
            self._on_demand(self.live + self._need(func, args, kwargs, given))
        result = func(*args, **kwargs)
        # A literal's storage is made out of sight, and arrives as if it were an input.
        self.follow(leaves(result), [] if func is private.aten.lift_fresh.default else given)
        self._on_demand(self.live)
        return result

    def _need(self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> int:
        """The bytes of an operator's results and workspace, from a rehearsal."""
        changed = {id(tensor) for tensor in operators.mutated(op, args, kwargs)}

        def stand_in(arg: Any) -> Any:
            if isinstance(arg, torch.Generator):
                return arg.clone_state()
            if not isinstance(arg, Tensor):
                return arg
            is_changed = id(arg) in changed and arg.layout == torch.strided
            return kernels.copy_storage(arg.detach()) if is_changed else arg.detach()

        def rehearse() -> int:
            positional = map_leaves(args, stand_in)
            named = {name: map_leaves(arg, stand_in) for name, arg in kwargs.items()}
            draws = operators.may_draw(op, args, kwargs)
            with devices.generator_restored(self.device) if draws else nullcontext():
                return probe.peak_of(lambda: op(*positional, **named), self.device)

        if not private.schema(op).returns or any(_is_opaque(arg) for arg in given):
            return 0
        if torch.Tag.dynamic_output_shape in op.tags or operators.selectors(op, args, kwargs):
            return probe.aside(rehearse)
        key = (devices.kernel_settings(), self.device, op, *kwargs, *map(_describe, given))
        return probe.remembered(key, lambda: probe.aside(rehearse))


def _ignore(*_: object) -> None:
    return None


def _is_opaque(arg: Any) -> bool:
    is_odd_tensor = isinstance(arg, Tensor) and (arg.layout != torch.strided or arg.is_nested)
    return is_odd_tensor or isinstance(arg, torch.UntypedStorage)


def _describe(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return arg.dtype, arg.shape, arg.stride(), arg.device
    # A changing float, such as a loss weight, changes no allocation.
    return type(arg) if isinstance(arg, float | torch.Generator) else arg


def _dense(things: Iterable[Any]) -> list[Tensor]:
    parts = (part for t in things if isinstance(t, Tensor) for part in subclasses.unwrap(t))
    return [part for part in parts if not _is_opaque(part)]
