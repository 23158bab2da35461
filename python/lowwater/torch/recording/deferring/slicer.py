"""Defers one step's wide results, and makes what comes of them slice by slice.

Deferring alone changes no result. A chain is cut only when something narrow is asked of it and it
does not fit whole.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.compat import Node, aten
from lowwater.torch.kernels import execution, operators
from lowwater.torch.planning.courses import NEVER, Slicing
from lowwater.torch.planning.settings import Settings
from lowwater.torch.recording import backward_graph
from lowwater.torch.recording.deferring import drafting, programs, shapes
from lowwater.torch.recording.deferring.parts import Deferred, Part, chain_of, layout_of, numbers
from lowwater.torch.recording.deferring.stand_in import Cell, StandIn
from lowwater.torch.recording.packing import Version
from lowwater.torch.recording.rehearsal import Gradients, call_node
from lowwater.torch.trace import CPU, Call, Ref, Value, leaves, map_leaves

# A backward holds about three tensors as wide as a chain's.
_COPIES = 3
# A forward may hold this many, and need not look at the room for a result under a share of it.
_CROWDING, _NEGLIGIBLE = 5, 32
# A chain starts at a result so many times its operand. Under a share of a peak that is not yet
# known, only a head is wide enough to be sure of.
_WIDENING, _SURE_WIDENING = 2, 16
# It goes on through results that have this share of its width, as `splitting.chains` does.
_WIDE_SHARE = 0.4
_LONGEST_CHAIN = 24
# A slice takes at most these shares of the budget, and of the room that is left.
_SLICE_OF_BUDGET, _SLICE_OF_ROOM = 16, 6
_MOST_SLICES = 128

_exposed: "weakref.WeakSet[Slicer]" = weakref.WeakSet()
"""Those whose stand-ins the user may have."""


def before_weights_change() -> None:
    for slicer in list(_exposed):
        slicer.preserve()


class SavedStandIn:
    """What autograd saves for a stand-in."""

    def __init__(self, recorder: _core.Recorder, tensor: StandIn) -> None:
        self.recorder = recorder
        self._cell, self._ref, self._version = tensor.cell, tensor.ref, Version(tensor)

    def fetch(self) -> Tensor:
        self._version.check()
        self.recorder.begin_backward()
        cell = self._cell
        if cell.tensor is not None:
            return cell.window(cell.tensor, self._ref)
        if cell.part.saved is not None:
            # It was made whole after all, and the backward may yet want it in pieces.
            whole = _core.unpack(cell.part.saved)
            return (
                StandIn(whole.cell, self._ref)
                if isinstance(whole, StandIn)
                else cell.window(whole, self._ref)
            )
        return StandIn(cell, self._ref)


class Slicer:
    def __init__(self, recorder: _core.Recorder, settings: Settings) -> None:
        self._recorder = weakref.ref(recorder)
        self._returned: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()
        """The stand-ins that the forward's code was given."""
        self._sources: weakref.WeakKeyDictionary[Part, int] = weakref.WeakKeyDictionary()
        """The real parts that lie on trained weights, with the storage of each."""
        self._lifted: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        self._unliftable: set[int] = set()
        self._forward = self._used = Slicing()
        self._is_in_node = False
        self._deferred: weakref.WeakSet[Deferred] = weakref.WeakSet()
        self.outliving = 0
        """How many saved tensors only stand-ins that outlived the backward hold."""
        self._is_budget_known = settings.budget.kind != "percent"
        self._may_split = settings.may_split

    @property
    def recorder(self) -> _core.Recorder:
        recorder = self._recorder()
        assert recorder is not None, "each cell holds it"
        return recorder

    @property
    def has_deferred(self) -> bool:
        """Whether any of the forward's results has not been made whole."""
        return bool(self._deferred) or self._forward.is_used

    @property
    def watches_backward(self) -> bool:
        return self.has_deferred or self.recorder.lifted_bytes != NEVER

    def expect_budget(self) -> None:
        """The recorder is to offer each result that is not plainly narrow."""
        recorder = self.recorder
        narrow = min(recorder.allowance(0) // _NEGLIGIBLE, recorder.lifted_bytes)
        recorder.wide_bytes = narrow if self._may_split else NEVER

    def summary(self) -> Slicing:
        used = self._used
        return Slicing(
            used.is_used, self.recorder.lifted_bytes, used.repeated_flops, used.whole_bytes
        )

    def note_slices(self) -> None:
        """A compiled graph of the step runs in slices."""
        self._forward = self._used = replace(self._used, is_used=True)

    # Deferring

    def _is_wide(self, count: int) -> bool:
        recorder = self.recorder
        allowance = recorder.allowance(_COPIES * count)
        if count > recorder.lifted_bytes or _COPIES * count > allowance:
            return True
        # A forward that turns out to have the room makes the chain whole after all.
        may_crowd = (
            self._is_budget_known and recorder.is_recording and _NEGLIGIBLE * count > allowance
        )
        return may_crowd and _CROWDING * count > allowance - recorder.fixed_bytes()

    def _widens(self, op: Any, args: Sequence[Any]) -> bool:
        result, operand = shapes.widening(op, args)
        is_sure = self._is_budget_known or self.recorder.is_in_backward
        factor = _WIDENING if is_sure else _SURE_WIDENING
        return result >= operand * factor and self._is_wide(result)

    def begin_chain(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A stand-in for the result, or None if the call should simply run."""
        is_product = op not in (aten.div.Scalar, aten.new_zeros.default)
        if not (self._is_in_node or (is_product and self.recorder.is_recording)):
            return None
        if not self._widens(op, args) or not self._can_refer_to(shapes.tensors_in(args, kwargs)):
            return None
        drafted = drafting.draft(op, args, kwargs, self._operand)
        return drafted and self._stand_ins(*drafted, is_end=False)

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that has a stand-in among its operands."""
        if op.is_view or op is aten._unsafe_view.default:
            return self._view(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags and op.overloadpacket is not aten.set_:
            with compat.without_subclasses():
                return op(*args, **kwargs)
        if op is aten.bernoulli_.float and (noise := self._draw_mask(args, kwargs)) is not None:
            return noise
        tensors = shapes.tensors_in(args, kwargs)
        lazy = [t for t in tensors if isinstance(t, StandIn) and self._is_lazy(t.cell)]
        changed = operators.mutated(op, args, kwargs)
        can_change = all(any(tensor is other for other in lazy) for tensor in changed)
        if lazy and can_change and self._can_refer_to(tensors):
            if drafted := drafting.draft(op, args, kwargs, self._operand):
                return self._go_on(*drafted, lazy, changed)
        return self._run_whole(op, args, kwargs, changed)

    def _is_lazy(self, cell: Cell) -> bool:
        return cell.tensor is None and cell.part.maker is not None and cell.owner is self

    @staticmethod
    def _can_refer_to(tensors: Iterable[Tensor]) -> bool:
        return all(
            isinstance(t, StandIn)
            or (
                type(t) in (Tensor, torch.nn.Parameter)
                and t.layout == torch.strided
                and not (t.is_nested or t.is_conj() or t.is_neg() or t.is_meta)
            )
            for t in tensors
        )

    def _operand(self, arg: Any) -> tuple[Ref, Part] | None:
        if isinstance(arg, StandIn):
            if arg.cell.tensor is None and arg.cell.owner is self:
                return arg.ref, arg.cell.part
            arg = arg.real_tensor()
        if not isinstance(arg, Tensor):
            return None
        part = Part(
            Value(layout_of(arg, next(numbers)), arg.device), saved=self.recorder.refer(arg)
        )
        if arg.requires_grad and part.saved is not None and part.saved.is_source:
            self._sources[part] = compat.storage_id(arg)
        return part.value.layout, part

    def _stand_in(self, cell: Cell, ref: Ref) -> StandIn:
        tensor = StandIn(cell, ref)
        if not self.recorder.is_in_backward:
            self._returned[id(tensor)] = tensor
            self._deferred.update(filter(None, [cell.part.maker]))
            _exposed.add(self)
        return tensor

    def _stand_ins(self, deferred: Deferred, returned: Any, is_end: bool) -> Any:
        parts = drafting.parts_of(deferred, is_end)

        def stand_in(ref: Any) -> Any:
            return self._stand_in(self._cell(parts[ref.value]), ref) if type(ref) is Ref else ref

        return map_leaves(returned, stand_in)

    def _cell(self, part: Part) -> Cell:
        return Cell(self, part, self.recorder)

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if not isinstance(base, StandIn) or op.overloadpacket in _RETYPING or op is aten.view.dtype:
            return self._run_whole(op, args, kwargs, [base])
        rest = map_leaves(
            tuple(args[1:]), lambda a: layout_of(a, 0) if isinstance(a, Tensor) else a
        )
        views = shapes.results_of(op, (base.ref, *rest), kwargs)
        return map_leaves(
            views, lambda view: self._stand_in(base.cell, layout_of(view, 0, view.storage_offset()))
        )

    def _draw_mask(self, args: Any, kwargs: dict[str, Any]) -> StandIn | None:
        """CPU dropout draws its mask as floats. Booleans take the same draws in a byte each."""
        noise = args[0]
        part = noise.cell.part
        is_fresh = self._is_lazy(noise.cell) and part.maker.call.target is execution.filled
        if not is_fresh or noise.ref != part.value.layout or part.value.device != CPU:
            return None
        run = self.recorder.call
        mask = run(aten.empty_strided.default, (noise.shape, noise.stride()), {"dtype": torch.bool})
        run(aten.bernoulli_.float, (mask, *args[1:]), kwargs)
        drafted = drafting.draft(
            aten._to_copy.default, (mask,), {"dtype": noise.dtype}, self._operand
        )
        assert drafted is not None
        (noise.cell.part,) = drafting.parts_of(drafted[0], is_end=False).values()
        return noise  # type: ignore[no-any-return]

    def _ends_chain(self, deferred: Deferred) -> bool:
        lazy = [part for part in deferred.operands.values() if part.maker is not None]
        widest = max((part.value.layout.numel for part in lazy), default=0)
        made = max(value.layout.numel for value in deferred.results.values())
        is_after_end = any(part.is_end for part in lazy)
        return bool(lazy) and (is_after_end or deferred.flops > 0 or made < _WIDE_SHARE * widest)

    def _meets_wide_tensor(self, deferred: Deferred) -> bool:
        """As a residual sum does. Its result would keep that tensor, and so spare nothing."""
        made = max(value.bytes for value in deferred.results.values())
        return any(p.maker is None and p.value.bytes >= made for p in deferred.operands.values())

    def _go_on(
        self, deferred: Deferred, returned: Any, lazy: list[StandIn], changed: list[Any]
    ) -> Any:
        recorder = self.recorder
        is_end = self._ends_chain(deferred) or deferred.depth > _LONGEST_CHAIN
        if not recorder.is_in_backward:
            has_real = any(part.maker is None for part in deferred.operands.values())
            # Outside the step nothing would tell us if a real operand were changed.
            is_end |= self._meets_wide_tensor(deferred) or (has_real and not recorder.is_recording)
        if changed:
            (changed[0].cell.part,) = drafting.parts_of(deferred, is_end).values()
            if is_end and not self._is_in_node:
                self.make_real(changed[0].cell)
            return changed[0]
        # Within a node the ends wait for each other, and then share one pass.
        if not is_end or self._is_in_node:
            return self._stand_ins(deferred, returned, is_end)
        parts = drafting.parts_of(deferred, is_end)
        made = dict(zip(parts, self._evaluate(list(parts.values())), strict=True))
        return map_leaves(returned, lambda ref: made[ref.value] if type(ref) is Ref else ref)

    def _run_whole(self, op: Any, args: Any, kwargs: dict[str, Any], changed: list[Any]) -> Any:
        def whole(arg: Any) -> Any:
            if not isinstance(arg, StandIn):
                return arg
            is_read_by_user = not (self.recorder.is_recording or self.recorder.is_in_backward)
            is_kept = is_read_by_user or any(arg is other for other in changed)
            if is_kept or arg.cell.tensor is not None or arg.cell.owner is not self:
                return arg.real_tensor()
            return arg.cell.window(self._whole(arg.cell.part), arg.ref)

        named = {name: map_leaves(arg, whole) for name, arg in kwargs.items()}
        real_args = map_leaves(tuple(args), whole)
        if not self._can_refer_to(shapes.tensors_in(real_args, named)):
            result = op(*real_args, **named)
        else:
            result = self.recorder.call(op, real_args, named)
        is_in_place = changed and not op.is_view and result is real_args[0]
        return args[0] if is_in_place else result

    # Evaluating

    def make_real(self, cell: Cell) -> Tensor:
        if cell.tensor is None:
            whole = self._whole(cell.part)
            # Other chains may read this version, and the user may now write to it.
            is_shared = cell.part.maker is None and not self.recorder.is_recording
            cell.tensor = execution.copy_storage(whole) if is_shared else whole
            cell.part = Part(cell.part.value, copy=cell.tensor)
        return cell.tensor

    def _whole(self, part: Part) -> Tensor:
        if part.maker is None:
            return part.fetch()
        (tensor,) = self._evaluate([part])
        if part.maker is not None and self.recorder.is_recording:
            part.maker, part.saved = None, self.recorder.refer(tensor)
        return tensor

    def _evaluate(self, targets: list[Part]) -> Sequence[Tensor]:
        recorder = self.recorder
        chain, real = chain_of(targets)
        trace = programs.trace_of(chain, real, targets)
        whole = programs.program_for(trace, 1)
        widest = max(value.bytes for deferred in chain for value in deferred.results.values())
        need = whole.peak_bytes + widest
        allowance = recorder.allowance(need)
        room = allowance - recorder.fixed_bytes()
        if recorder.is_recording and need <= room:
            del real
            return self._promote(chain, targets)

        operands = tuple(part.fetch() for part in real)
        room = allowance - recorder.fixed_bytes() - sum(part.value.bytes for part in targets)
        piece = max(min(allowance // _SLICE_OF_BUDGET, room // _SLICE_OF_ROOM), 1)
        slices = min(1 << (max(widest - 1, 0) // piece).bit_length(), _MOST_SLICES)
        program = programs.program_for(trace, slices)
        self._note_run(chain, program.is_split, _COPIES * widest)
        with compat.without_autocast(), torch.no_grad():
            results: Sequence[Tensor] = recorder.call(program, operands, None, program.description)
        return results

    def _promote(self, chain: list[Deferred], targets: list[Part]) -> list[Tensor]:
        """Make the calls whole after all, as the user's code asked for them."""
        recorder = self.recorder
        results: dict[int, Tensor] = {}
        while chain:
            deferred = chain.pop(0)
            values: Any = {
                n: part.value for n, part in deferred.operands.items()
            } | deferred.results
            operands = {number: part.fetch() for number, part in deferred.operands.items()}
            # Through the mode, so that each is recorded, and not deferred again.
            recorder.wide_bytes = NEVER
            try:
                with compat.without_autocast(), _under(recorder):
                    made = execution.execute(
                        deferred.call,
                        values,
                        operands.__getitem__,
                        operands if deferred.call.updates else (),
                    )
            finally:
                self.expect_budget()
            for number, part in list(deferred.parts.items()):
                part.maker, part.saved = None, recorder.refer(made[number])
            results |= {part.id: made[part.id] for part in targets if part.id in made}
            self._deferred.discard(deferred)
            del operands, made
        return [results[part.id] for part in targets]

    def _note_run(self, chain: list[Deferred], is_split: bool, whole_bytes: int) -> None:
        used = self._used
        repeated = sum(deferred.flops for deferred in chain if deferred.runs)
        for deferred in chain:
            deferred.runs += 1
        self._used = Slicing(
            used.is_used or is_split,
            repeated_flops=used.repeated_flops + repeated,
            whole_bytes=max(used.whole_bytes, whole_bytes * is_split),
        )
        if not self.recorder.is_in_backward:
            self._forward = self._used

    # The backward

    def save(self, tensor: StandIn) -> Any:
        return SavedStandIn(self.recorder, tensor)

    def expect_backward(self, lifted_bytes: int) -> None:
        """Saved values wider than `lifted_bytes` are to be made in pieces, where they can be."""
        self.recorder.lifted_bytes = lifted_bytes
        self.expect_budget()
        self._used, self._unliftable = self._forward, set()

    def lift(self, saved: _core.Saved) -> StandIn | None:
        """A stand-in for a value that the forward made whole."""
        found = self._lift(saved, _LONGEST_CHAIN // 2) if self.recorder.is_in_backward else None
        return found and StandIn(self._cell(found[1]), found[0])

    def _lift(self, saved: _core.Saved, depth: int) -> tuple[Ref, Part] | None:
        described = saved.describe()
        if described is None:
            return None
        value, count, (dtype, offset, shape, stride) = described
        if count <= self.recorder.lifted_bytes or value in self._unliftable or not depth:
            return None
        part = self._lifted.get(value) or self._lift_call(saved, depth)
        if part is None or (part.value.bytes, part.value.layout.dtype) != (count, dtype):
            self._unliftable.add(value)
            return None
        self._lifted[value] = part
        return Ref(part.id, dtype, tuple(shape), stride, offset), part

    def _lift_call(self, saved: _core.Saved, depth: int) -> Part | None:
        maker = saved.maker()
        if maker is None or not isinstance(maker[0], compat.OpOverload):
            return None
        op, args, kwargs, place, device = maker

        def operand(arg: Any) -> tuple[Ref, Part] | None:
            if not isinstance(arg, _core.Saved) or (described := arg.describe()) is None:
                return None
            if lifted := self._lift(arg, depth - 1):
                return lifted
            dtype, _, shape, stride = described[2]
            layout = Ref(next(numbers), dtype, tuple(shape), stride)
            return layout, Part(Value(layout, device or CPU), saved=arg)

        drafted = drafting.draft(op, args, kwargs, operand)
        if drafted is None:
            return None
        deferred, returned = drafted
        if any(part.maker for part in deferred.operands.values()):
            if self._ends_chain(deferred) or self._meets_wide_tensor(deferred):
                return None
        elif not _is_widening(deferred):
            return None
        deferred.runs = 1
        ref = returned if place is None else list(leaves(returned))[place]
        # A saved window assumes the strides that the real kernel gave, and these are only foreseen.
        if not _has_evident_strides(deferred.call):
            return None
        return drafting.parts_of(deferred, is_end=False)[ref.value]

    def hook_nodes(self, roots: Iterable[Node], first_node: int) -> None:
        for node in backward_graph.edges_into(roots, first_node):
            if backward_graph.is_accumulator(node):
                if compat.has_accumulation_hooks(node.variable):
                    node.register_prehook(
                        partial(self._before_hooks, compat.storage_id(node.variable))
                    )
            elif backward_graph.is_inside(node, first_node) and backward_graph.is_built_in(node):
                node.register_prehook(partial(_core.untraced, self._before_node))
                node.register_hook(
                    partial(_core.untraced, self._after_node, _takes_stand_ins(node, first_node))
                )

    def run_node(self, first_node: int, node: Node, inputs: Gradients) -> Gradients:
        """Run a node as the engine would, with the hooks that `hook_nodes` gives it."""
        if not self.watches_backward:
            return call_node(node, inputs)
        self._is_in_node = True
        try:
            with _under(self.recorder):
                outputs = call_node(node, inputs)
        finally:
            self._is_in_node = False
        return self._after_node(_takes_stand_ins(node, first_node), outputs, inputs)

    def _before_node(self, _gradients: Gradients) -> None:
        if (recorder := self._recorder()) is not None and not torch.is_grad_enabled():
            recorder.begin_backward()
            # The engine restores the thread's modes after each node.
            if compat.innermost_mode() is not recorder:
                compat.push_mode(recorder)
            self._is_in_node = True

    def _after_node(self, takes: list[bool], outputs: Gradients, _inputs: Gradients) -> Gradients:
        self._is_in_node = False
        due = {
            index: gradient
            for index, gradient in enumerate(outputs)
            if isinstance(gradient, StandIn)
            and not (
                takes[index] and self._is_lazy(gradient.cell) and not gradient.cell.part.is_end
            )
        }
        lazy = list({g.cell.part: None for g in due.values() if self._is_lazy(g.cell)})
        made = dict(zip(lazy, self._evaluate(lazy), strict=True)) if lazy else {}

        def real(gradient: StandIn) -> Tensor:
            cell = gradient.cell
            if cell.part not in made:
                return gradient.real_tensor()
            return cell.window(made[cell.part], gradient.ref)

        return tuple(real(due[i]) if i in due else gradient for i, gradient in enumerate(outputs))

    def _before_hooks(self, storage: int, _gradients: Gradients) -> None:
        """A hook may step this weight, and a chain may still have to read it."""
        for part in [part for part, its in self._sources.items() if its == storage]:
            del self._sources[part]
            part.keep_privately(is_shared=True)

    def forget_backward(self) -> None:
        self._is_in_node = False

    def end_backward(self) -> None:
        self.preserve()

    def preserve(self) -> None:
        """Stand-ins that the user still has must not see the weights change."""
        _exposed.discard(self)
        cells = {tensor.cell for tensor in list(self._returned.values())}
        lazy = [cell.part for cell in cells if cell.tensor is None]
        self.outliving = 0
        for part in chain_of(lazy)[1]:
            if part.saved is None:
                continue
            if part.saved.is_source and part not in self._sources:
                self.outliving += 1  # A frozen weight, which its checksum guards.
            else:
                part.keep_privately(is_shared=self._sources.pop(part, None) is not None)


_PRODUCTS = {aten.addmm.default, aten.baddbmm.default, aten.bmm.default, aten.mm.default}
_RETYPING = {aten._conj, aten._neg_view, aten.view_as_complex, aten.view_as_real}


def _is_widening(deferred: Deferred) -> bool:
    call = deferred.call
    if not deferred.flops:
        return False
    activations = call.refs[-2] if call.target in _PRODUCTS else call.refs[0]
    return deferred.results[call.writes[0]].layout.numel >= _WIDENING * activations.numel


def _has_evident_strides(call: Call) -> bool:
    """Products are always row-major, and so is anything whose operands all are."""
    if call.updates or call.target in _PRODUCTS:
        return True
    moving = (
        [step for step, size in zip(r.stride, r.shape, strict=True) if step and size > 1]
        for r in call.refs
    )
    return all(steps == sorted(steps, reverse=True) for steps in moving)


def _takes_stand_ins(node: Node, first_node: int) -> list[bool]:
    """For each output, whether it goes to a node that reads it only through operators."""
    return [
        target is not None
        and backward_graph.is_inside(target, first_node)
        and backward_graph.is_built_in(target)
        for target, _ in node.next_functions
    ]


@contextmanager
def _under(recorder: _core.Recorder) -> Iterator[None]:
    is_pushed = compat.innermost_mode() is not recorder
    if is_pushed:
        compat.push_mode(recorder)
    try:
        yield
    finally:
        if is_pushed:
            compat.pop_mode()
