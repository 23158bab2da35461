"""One recorded step: a forward, and the backwards that follow from it."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lowwater import _core
from lowwater.errors import BudgetError
from lowwater.torch import compat
from lowwater.torch.kernels import costs
from lowwater.torch.planning.courses import Courses
from lowwater.torch.planning.outcome import Outcome
from lowwater.torch.recording import backward_graph, gauges, sparse
from lowwater.torch.recording.decisions import Decisions
from lowwater.torch.recording.deferring.slicer import Slicer
from lowwater.torch.recording.deferring.stand_in import SavedStandIn, StandIn
from lowwater.torch.recording.descriptions import Description
from lowwater.torch.recording.journal import Journal
from lowwater.torch.recording.origins import ModuleNames
from lowwater.torch.recording.packing import SavedSubclass
from lowwater.torch.recording.rehearsal import Gradients, Seed
from lowwater.torch.running import heap
from lowwater.torch.running.far_tensor import FarTensor, SavedFar
from lowwater.torch.running.lines import running_line
from lowwater.torch.trace import CPU, main_device

_waiting: "weakref.WeakSet[Step]" = weakref.WeakSet()
"""The steps whose forward is over, and whose backward is not."""


class Context(Protocol):
    """What the steps of one scope share."""

    account: _core.Account
    courses: Courses
    models: Sequence[nn.Module]
    outcome: Outcome
    gauge: gauges.Gauge | None


class Step(_core.Recorder, compat.TorchDispatchMode):
    """Only what autograd saved holds it after its forward, so it goes when its graph does."""

    supports_higher_order_operators = True

    def __new__(cls, context: Context, _device: torch.device) -> "Step":
        return super().__new__(cls, context.account, context.courses.sightings, costs.rates_on(CPU))

    def __init__(self, context: Context, device: torch.device) -> None:
        compat.TorchDispatchMode.__init__(self)
        self._context, self._account = context, context.account
        self._names = ModuleNames(context.models)
        self._journal: Journal | None = Journal()
        self._first_node = compat.next_sequence_number()
        self._tolerance = self._modes_below = 0
        self.slicer = Slicer(self, context.courses.settings)
        self.decisions = Decisions(
            self, self.slicer, context.courses, context.outcome, self._first_node
        )
        if device != CPU:
            self.move_to(device)
        else:
            self._offer_place(device)
        self.decisions.start(context.models)
        self.slicer.expect()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    # The recorder calls these.

    def before_change(self, tensor: Tensor) -> None:
        if self._journal is not None:
            self._journal.before_change(tensor, self.decisions.is_following)

    def locate(self) -> tuple[str, str]:
        return self._names.running(), running_line()

    def recognize(self) -> None:
        self.decisions.recognize()

    def wake(self) -> None:
        """It holds more than earlier steps did. Another mode would pop ours in its own place."""
        if self.is_recording and compat.mode_count() == self._modes_below:
            self.waking_bytes = 0
            compat.push_mode(self)

    def defer(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
        return self.slicer.begin_chain(op, args, kwargs or {})

    def multiply_sparse(self, op: Any, args: Any, kwargs: dict[str, Any] | None, at: int) -> Any:
        return sparse.multiply(self, op, args, kwargs, at)

    def lift(self, saved: _core.Saved) -> Tensor | None:
        return self.slicer.lift(saved)

    def estimate(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> int:
        return gauges.estimate(op, args, kwargs)

    def move_to(self, device: torch.device) -> None:
        """The step uses an accelerator, so the budget is about that."""
        context = self._context
        if context.gauge is None:
            self._account.count_only_readings()
            context.courses.is_gauged = True
            context.gauge = gauges.Gauge(main_device([device]), context.courses.limit)
        self.decisions.device = main_device([device, context.gauge.device])
        self.set_device(None if device == CPU else device, context.gauge, costs.rates_on(device))
        self._offer_place(device)
        if self._journal is not None:
            self._journal.add_device(device)

    def _offer_place(self, device: torch.device) -> None:
        offload = self._context.courses.limit.offload
        if offload is not None and offload.serves(device):
            self.set_place(offload.place(device), offload.far(device))

    def load(self, fetch: Callable[[], Tensor]) -> Any:
        """Runs `fetch`, which gives a far tensor's bytes, as a call that can be repeated."""
        return self.call(fetch, (), None, Description("lowwater.load", fetch, is_load=True))

    def pack_subclass(self, tensor: Tensor) -> Any:
        if isinstance(tensor, StandIn):
            return SavedStandIn(self, tensor)
        if isinstance(tensor, FarTensor):
            return SavedFar(self, tensor)
        if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            with compat.without_dispatch_modes():
                return self.save(compat.make_subclass(Tensor, tensor))
        if not compat.is_traceable_wrapper_subclass(tensor):
            self.decisions.can_rehearse = False
            return self.save(tensor)
        # Its nodes may communicate, and ranks need not agree on when to rehearse.
        self.decisions.can_rehearse = False
        return SavedSubclass(self, tensor)

    def begin_backward(self, gradients: Gradients | None = None) -> None:
        """A backward has reached the step from outside. `gradients` are for the running node."""
        node = compat.running_node()
        if node is None or self.is_in_backward or self.is_recording:
            return
        self.start_counting(is_scope=False)
        ending = _Ending(self.end_backward, self._abandon_backward)
        compat.after_backward(partial(_core.untraced, ending))
        self._tolerance = 0
        seeds: list[Seed] = [(node, i, g) for i, g in enumerate(gradients or ()) if g is not None]
        for gradient in (g for _, _, g in seeds if type(g) is Tensor and compat.has_storage(g)):
            # It may be the caller's own, and then outlives its use.
            storage = gradient.untyped_storage()
            if gradient.is_cpu:
                _core.count(storage)
            self._tolerance += storage.nbytes()
        try:
            self.decisions.resume(seeds)
        except BudgetError:
            self.roll_back()
            raise
        self._journal = None
        self._enter_backward(self._first_node)

    # The scope calls these.

    def meet_inputs(self) -> None:
        """Their size may show how the step will go."""
        if not self.decisions.meet_inputs() and self._journal is not None:
            self._journal.watch(self._context.models)

    def start_counting(self, is_scope: bool) -> None:
        self._account.enter(is_scope)
        if self._context.gauge is not None:
            self._context.gauge.resume()

    def stop_counting(self) -> None:
        self._account.leave()
        if self._context.gauge is not None:
            self._context.gauge.pause()

    def push_mode(self) -> None:
        self._modes_below = compat.mode_count()
        if not self.waking_bytes:
            compat.push_mode(self)

    def end_forward(self, result: Any) -> None:
        """Prove that the backward will fit, or raise. `result` is what the step returned."""
        self.is_recording = False
        self.seal()
        returned = backward_graph.differentiable_in(result)
        scalars = [scalar for ref in self.scalars() if (scalar := ref()) is not None]

        def seeds() -> list[Seed]:
            roots = backward_graph.likely_roots(returned, scalars, self._first_node)
            return [(root.grad_fn, root.output_nr, None) for root in roots]

        self.slicer.end_forward()
        real = (tensor for tensor in returned if type(tensor) is Tensor and not tensor.is_nested)
        self.decisions.settle(seeds, sum(tensor.numel() * tensor.itemsize for tensor in real))
        if not self.decisions.is_waiting:
            self._journal = None
        hook = partial(_core.untraced, _begin_backward, weakref.ref(self))
        for node in {tensor.grad_fn for tensor in (*returned, *scalars)}:
            if node is not None and backward_graph.is_inside(node, self._first_node):
                node.register_prehook(hook)
        _waiting.add(self)
        if not self.saved:
            self.close()

    def begin_own_backward(self, seeds: Sequence[Seed]) -> None:
        """The step's own code starts a backward, inside the scope."""
        self.decisions.settle(lambda: seeds, outputs_bytes=0)
        self._journal = None
        self._enter_backward(None)

    def end_backward(self) -> None:
        self.slicer.preserve()
        self.leave_backward()
        if self.saved == self.slicer.outliving:
            _waiting.discard(self)
        heap.rest()
        gauge = self._context.gauge
        self.decisions.conclude(self._tolerance + (gauge.margin if gauge else 0))

    def roll_back(self) -> None:
        if self._journal is not None:
            self._journal.roll_back()

    def _enter_backward(self, first_node: int | None) -> None:
        sharded = []
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            weights = (weight for model in self._context.models for weight in model.parameters())
            sharded = [w for w in weights if w.requires_grad and type(w) is not nn.Parameter]
        makes_grads = self.enter_backward(first_node, sharded)
        # Gradients that `grad` returns, or that wait for another call's, are outside the budget.
        if self.waking_bytes:
            self._tolerance += self.waking_bytes  # Its weights took no more than this.
        elif makes_grads or any(other is not self for other in _waiting):
            self._tolerance += self.trained_bytes()[0] + sum(weight.nbytes for weight in sharded)

    def _abandon_backward(self) -> None:
        """The backward is over, whether or not it finished."""
        self.slicer.is_in_node = False
        self.leave_backward()
        self.stop_counting()
        if not self.saved:
            self.close()


def _begin_backward(step: "weakref.ref[Step]", gradients: Gradients) -> None:
    if (alive := step()) is not None:
        alive.begin_backward(gradients)


class _Ending:
    """Autograd calls it after a backward that succeeds, and destroys it after any."""

    def __init__(self, on_success: Callable[[], None], always: Callable[[], None]) -> None:
        self._on_success, self._always = on_success, [always]

    def __call__(self) -> None:
        try:
            self._on_success()
        finally:
            self.__del__()

    def __del__(self) -> None:
        while self._always:
            self._always.pop()()
