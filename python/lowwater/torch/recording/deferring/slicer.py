"""Defers one step's wide results, and the calls that are then made on them.

Deferring alone changes no result. A chain is cut only when something narrow is asked of it and it
does not fit whole.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.compat import aten
from lowwater.torch.kernels import execution, operators
from lowwater.torch.planning.courses import NEVER, Slicing
from lowwater.torch.planning.settings import Settings
from lowwater.torch.recording.deferring import drafting, shapes, widths
from lowwater.torch.recording.deferring.evaluating import COPIES, Evaluator
from lowwater.torch.recording.deferring.lifting import Lifter
from lowwater.torch.recording.deferring.parts import Deferred, Part, chain_of, layout_of, numbers
from lowwater.torch.recording.deferring.stand_in import Cell, StandIn
from lowwater.torch.running import assignment
from lowwater.torch.trace import CPU, Ref, Value, map_leaves

# A forward may hold this many wide results. One under a share of the budget is never wide.
_CROWDING, _NEGLIGIBLE = 5, 32
# Under a share of a peak that is not yet known, only a head widens enough to be sure of.
_SURE_WIDENING = 16
# Weights are copied for results that have no gradient, up to this share of the budget.
_COPIED_SHARE = 10
_RETYPING = {aten._conj, aten._neg_view, aten.view_as_complex, aten.view_as_real}

_exposed: "weakref.WeakSet[Slicer]" = weakref.WeakSet()
"""Those whose stand-ins the user may have."""


def before_weights_change() -> None:
    for slicer in list(_exposed):
        slicer.preserve(is_counted=False)


class Slicer:
    def __init__(self, recorder: _core.Recorder, settings: Settings) -> None:
        self.owner = weakref.ref(recorder)
        """Each cell holds it."""
        self._recorder: _core.Recorder = weakref.proxy(recorder)
        self._settings = settings
        self.evaluator, self._lifter = Evaluator(recorder), Lifter(NEVER)
        self._returned: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()
        """The stand-ins that the user's code may have been given."""
        self._deferred: weakref.WeakSet[Deferred] = weakref.WeakSet()
        self._weights: weakref.WeakKeyDictionary[Part, int] = weakref.WeakKeyDictionary()
        """The real parts that lie on trained weights, with the storage of each."""
        self._named: set[tuple[int, ...]] = set()
        self._has_stand_ins = self.is_in_node = False
        self.outliving = 0
        """How many saved tensors are held only by stand-ins that outlived the backward."""

    @property
    def has_deferred(self) -> bool:
        """Whether any of the forward's results has not been made whole."""
        return bool(self._deferred) or self.evaluator.in_forward.whole_bytes > 0

    @property
    def watches_backward(self) -> bool:
        return self.has_deferred or self._recorder.lifted_bytes != NEVER

    def summary(self) -> Slicing:
        return replace(
            self.evaluator.so_far,
            lifted_bytes=self._recorder.lifted_bytes,
            named=frozenset(self._named),
        )

    def note_slices(self) -> None:
        """Some other part of the step cuts its work into slices."""
        self.evaluator.note(replace(self.evaluator.so_far, is_used=True))

    def expect(self, lifted_bytes: int = NEVER) -> None:
        """The budget is set. Saved values over `lifted_bytes` are to be made in pieces."""
        recorder = self._recorder
        recorder.lifted_bytes, self._lifter = lifted_bytes, Lifter(lifted_bytes)
        narrow = min(recorder.allowance(0) // _NEGLIGIBLE, lifted_bytes)
        recorder.wide_bytes = narrow if self._settings.may_split else NEVER
        self.evaluator.so_far = self.evaluator.in_forward

    def begin_chain(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A stand-in for the result, or None if the call should simply run."""
        if not (self.is_in_node or self._recorder.is_recording):
            return None
        result, operand = widths.sizes_of(op, args)
        is_sure = self._settings.budget.kind != "percent" or self._recorder.is_in_backward
        widens = result >= operand * (widths.WIDENING if is_sure else _SURE_WIDENING)
        if not (widens and self._is_wide(result, is_sure) and _are_plain(args, kwargs)):
            return None
        drafted = drafting.draft(op, args, kwargs, self._operand)
        return drafted and self._stand_ins(*drafted, is_end=False)

    def _is_wide(self, count: int, is_sure: bool) -> bool:
        recorder = self._recorder
        allowance = recorder.allowance(COPIES * count)
        if count > recorder.lifted_bytes or COPIES * count > allowance:
            return True
        # A forward that turns out to have the room makes the chain whole after all.
        may_crowd = is_sure and recorder.is_recording and _NEGLIGIBLE * count > allowance
        return may_crowd and _CROWDING * count > allowance - recorder.fixed_bytes()

    def lift(self, saved: _core.Saved) -> StandIn | None:
        """A stand-in for a value that the forward made whole."""
        found = self._lifter.lift(saved) if self._recorder.is_in_backward else None
        return found and StandIn(Cell(self, found[1], self.owner()), found[0])

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that has a stand-in among its operands."""
        # The loss may have been computed from it after the step, and its nodes come first.
        self._recorder.begin_backward()
        if op.is_view or op is aten._unsafe_view.default:
            return self._view(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags and op.overloadpacket is not aten.set_:
            with compat.without_subclasses():
                return op(*args, **kwargs)
        if op is aten.bernoulli_.float and self._draws_mask(args, kwargs):
            return args[0]
        tensors = shapes.tensors_in(args, kwargs)
        lazy = [t for t in tensors if isinstance(t, StandIn) and self._leads_on(t.cell)]
        changed = operators.mutated(op, args, kwargs)
        can_change = all(any(tensor is other for other in lazy) for tensor in changed)
        is_deferrable = lazy and can_change and _are_plain(args, kwargs)
        if is_deferrable and (drafted := drafting.draft(op, args, kwargs, self._operand)):
            return self._go_on(*drafted, changed)
        return self._run_whole(op, args, kwargs, changed)

    def is_lazy(self, cell: Cell) -> bool:
        return cell.tensor is None and cell.part.maker is not None and cell.owner is self

    def _leads_on(self, cell: Cell) -> bool:
        """A result that was made whole can still be dropped, and so should what is made from it."""
        if self.is_lazy(cell) or cell.tensor is not None or cell.owner is not self:
            return self.is_lazy(cell)
        return self._recorder.is_recording and self._is_wide(cell.part.value.bytes, is_sure=False)

    def make_real(self, cell: Cell) -> Tensor:
        if cell.tensor is None:
            whole = self.evaluator.whole(cell.part)
            # Other chains may read this version, and nothing would record a write to it.
            is_shared = cell.part.maker is None and not self._recorder.is_recording
            cell.tensor = execution.copy_storage(whole) if is_shared else whole
            cell.part = Part(cell.part.value, copy=cell.tensor)
        return cell.tensor

    def _operand(self, arg: Any) -> tuple[Ref, Part] | None:
        if isinstance(arg, StandIn):
            if arg.cell.tensor is None and arg.cell.owner is self:
                arg.cell.part.wants_gradient = arg.requires_grad and torch.is_grad_enabled()
                return arg.ref, arg.cell.part
            arg = arg.real_tensor()
        if not isinstance(arg, Tensor):
            return None
        is_weight = isinstance(compat.base_of(arg), nn.Parameter)
        if not (is_weight or arg.untyped_storage().resizable()) and layout_of(arg, 0).is_dense:
            arg = self._recorder.call(aten.clone.default, (arg,), None)  # NumPy may refill it.
        saved = self._recorder.refer(arg)
        part = Part(Value(layout_of(arg, next(numbers)), arg.device), saved=saved)
        part.wants_gradient = arg.requires_grad
        if arg.requires_grad and saved.is_source:
            self._weights[part] = compat.storage_id(arg)
        return part.value.layout, part

    def _stand_in(self, cell: Cell, ref: Ref) -> StandIn:
        tensor = StandIn(cell, ref)
        if not self._has_stand_ins:
            self._has_stand_ins = True
            assignment.watch_while_alive(self)
        if not self.is_in_node:
            self._returned[id(tensor)] = tensor
            _exposed.add(self)
        if not self._recorder.is_in_backward:
            self._deferred.update(filter(None, [cell.part.maker]))
            sizes = sorted(cell.part.value.bytes for cell in self._lazy_cells())
            self._named.add(tuple(sizes[-_CROWDING * 2 :]))
        return tensor

    def _lazy_cells(self) -> set[Cell]:
        """Those that the user's code may name."""
        return {t.cell for t in list(self._returned.values()) if t.cell.tensor is None}

    def _stand_ins(self, deferred: Deferred, returned: Any, is_end: bool) -> Any:
        parts = drafting.parts_of(deferred, is_end)

        def stand_in(ref: Any) -> Any:
            if type(ref) is not Ref:
                return ref
            return self._stand_in(Cell(self, parts[ref.value], self.owner()), ref)

        return map_leaves(returned, stand_in)

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if not isinstance(base, StandIn) or op.overloadpacket in _RETYPING or op is aten.view.dtype:
            return self._run_whole(op, args, kwargs, [base])
        rest = map_leaves(args[1:], lambda a: layout_of(a, 0) if isinstance(a, Tensor) else a)
        views = shapes.results_of(op, (base.ref, *rest), kwargs)
        with torch.inference_mode(base.is_inference()):  # A view shares its base's version.
            return map_leaves(
                views, lambda v: self._stand_in(base.cell, layout_of(v, 0, v.storage_offset()))
            )

    def _draws_mask(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """CPU dropout draws its mask as floats. Booleans take the same draws in a byte each."""
        noise = args[0]
        part = noise.cell.part
        is_fresh = self.is_lazy(noise.cell) and part.maker.call.target is execution.filled
        if not is_fresh or noise.ref != part.value.layout or part.value.device != CPU:
            return False
        run = self._recorder.call
        mask = run(aten.empty_strided.default, (noise.shape, noise.stride()), {"dtype": torch.bool})
        run(aten.bernoulli_.float, (mask, *args[1:]), kwargs)
        cast = drafting.draft(aten._to_copy.default, (mask,), {"dtype": noise.dtype}, self._operand)
        assert cast is not None
        (noise.cell.part,) = drafting.parts_of(cast[0], is_end=False).values()
        return True

    def _go_on(self, deferred: Deferred, returned: Any, changed: list[Any]) -> Any:
        recorder, is_end = self._recorder, widths.ends_chain(deferred)
        if not recorder.is_in_backward:
            has_real = any(part.maker is None for part in deferred.operands.values())
            # Outside the step nothing would tell us if a real operand were changed.
            is_end |= widths.meets_wide_tensor(deferred) or (has_real and not recorder.is_recording)
        if changed:
            (changed[0].cell.part,) = drafting.parts_of(deferred, is_end).values()
            if is_end and not self.is_in_node:
                self.make_real(changed[0].cell)
            return changed[0]
        # Within a node the ends wait for each other, and then share one pass.
        if not is_end or self.is_in_node:
            return self._stand_ins(deferred, returned, is_end)
        parts = drafting.parts_of(deferred, is_end)
        made = dict(zip(parts, self.evaluator.evaluate(list(parts.values())), strict=True))
        return map_leaves(returned, lambda ref: made[ref.value] if type(ref) is Ref else ref)

    def _run_whole(self, op: Any, args: Any, kwargs: dict[str, Any], changed: list[Any]) -> Any:
        is_read_by_user = not (self._recorder.is_recording or self._recorder.is_in_backward)

        def whole(arg: Any) -> Any:
            if not isinstance(arg, StandIn):
                return arg
            is_kept = is_read_by_user or any(arg is other for other in changed)
            if is_kept or arg.cell.tensor is not None or arg.cell.owner is not self:
                return arg.real_tensor()
            return arg.cell.window(self.evaluator.whole(arg.cell.part), arg.ref)

        named = {name: map_leaves(arg, whole) for name, arg in kwargs.items()}
        given = map_leaves(tuple(args), whole)
        is_ours = _are_plain(given, named)
        result = self._recorder.call(op, given, named) if is_ours else op(*given, **named)
        return args[0] if changed and not op.is_view and result is given[0] else result

    def before_change(self, storage: int) -> None:
        """A hook may step a weight that a chain has still to read."""
        for part in [part for part, its in self._weights.items() if its == storage]:
            del self._weights[part]
            part.keep_privately(is_shared=True)

    def end_forward(self) -> None:
        """No backward stands between the user and what has no gradient, as a teacher's logits."""
        plain = (t.cell.part for t in list(self._returned.values()) if not t.requires_grad)
        room = self._recorder.allowance(0) // _COPIED_SHARE
        for part in chain_of(plain)[1]:
            if part.saved and part.saved.is_source and part.value.bytes <= room:
                room -= part.value.bytes
                self._weights.pop(part, None)
                part.keep_privately(is_shared=True)

    def preserve(self, is_counted: bool = True) -> None:
        """Stand-ins that the user still has must not see the weights change."""
        recorder, self.outliving = self._recorder, 0
        self.evaluator.early.clear()
        for part in chain_of(cell.part for cell in self._lazy_cells())[1]:
            if part.saved is None:
                continue
            is_source, is_trained = part.saved.is_source, self._weights.pop(part, None) is not None
            room = recorder.allowance(0) - recorder.fixed_bytes()
            # A trained weight's gradient has just shown that there is room for it.
            if is_source and is_counted and not is_trained and part.value.bytes > room:
                self.outliving += 1  # Its checksum guards it until an optimizer steps.
                continue
            try:
                part.keep_privately(is_shared=is_source)
            except RuntimeError:  # It has been changed, which only a reading need mind.
                self.outliving += 1
        if not self.outliving:
            _exposed.discard(self)


def _are_plain(args: Any, kwargs: dict[str, Any]) -> bool:
    return all(isinstance(t, StandIn) or _is_plain(t) for t in shapes.tensors_in(args, kwargs))


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.is_meta)
