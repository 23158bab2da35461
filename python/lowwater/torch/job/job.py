"""Keeps a job within its total: gives each step a budget, and takes over the optimizers' steps."""

import errno
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowwater.errors import BudgetError
from lowwater.plan import Plan, show_bytes
from lowwater.torch import compat
from lowwater.torch.job import pieces
from lowwater.torch.job.division import Division, Wants
from lowwater.torch.job.holdings import Kind, bytes_of, holdings_of
from lowwater.torch.job.pieces import TEMPORARIES, Share
from lowwater.torch.job.residence import Residence
from lowwater.torch.job.trial import Habits, habits_of
from lowwater.torch.planning.budget import Budget
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.outcome import Outcome
from lowwater.torch.planning.settings import Settings
from lowwater.torch.running.far_tensor import FarTensor
from lowwater.torch.running.heap import heap
from lowwater.torch.running.places import BLOCK_BYTES, Offload
from lowwater.torch.running.stream import Stream
from lowwater.torch.trace import CPU

# A step gets this many times its floor if it must, and that many if it can.
_LEAST_FLOORS, _AMPLE_FLOORS = 1.25, 2
# Or this share of the total, if that is more, since state is cheaper to move than to repeat a step.
_AMPLE_SHARE = 8
# The smallest slice has a block of elements, in some eight tensors of float32.
_LEAST_SLICE_ROOM = 32 * BLOCK_BYTES

_owners: "weakref.WeakKeyDictionary[Optimizer, weakref.ref[Job]]" = weakref.WeakKeyDictionary()


class Job:
    def __init__(self, settings: Settings, offload: Offload | None) -> None:
        assert settings.total is not None
        self._settings, self._offload, self._total = settings, offload, settings.total
        self._optimizers: dict[Optimizer, Habits] = {}
        self._models: dict[nn.Module, None] = {}
        self._device = CPU
        self._residence: Residence | None = None
        self._division: Division | None = None
        self._limit: Limit | None = None
        self._wants: Wants | None = None
        self._learnt_from = self._inputs = self._outliving = 0
        """Bytes of the inputs that `_wants` is for, of the largest, and of what outlives a step."""
        self._latest: tuple[Outcome, Callable[[], Plan | None]] | None = None

    def adopt(self, optimizers: Sequence[Optimizer]) -> None:
        """These are its optimizers from now on."""
        self._optimizers, self._division = {}, None
        for optimizer in optimizers:
            device = optimizer.param_groups[0]["params"][0].device
            self._optimizers[optimizer] = habits_of(optimizer, device)
            if (owner := optimizer in _owners and _owners[optimizer]()) and owner is not self:
                owner.release()
            _owners[optimizer] = weakref.ref(self)
            compat.replace_step(optimizer, _step)
            optimizer.register_load_state_dict_post_hook(_after_loading)

    def release(self) -> None:
        if self._residence is not None:
            self._residence.release()

    @property
    def streams_weights(self) -> bool:
        return self._division is not None and any(h.is_weight for h in self._division.far)

    def limit_for(self, models: Sequence[nn.Module], inputs: Sequence[Tensor]) -> Limit:
        """Makes room for a call. The limit is the same object for as long as its budget is."""
        if not self._optimizers:
            raise RuntimeError("a copy of a step with total= has no optimizer: fit it again")
        count = sum(bytes_of(tensor, tensor.device) for tensor in inputs)
        self._inputs = max(self._inputs, count)
        is_new = self._division is None or not self._models.keys() >= set(models)
        if is_new:
            self._models |= dict.fromkeys(models)
            weights = [w for o in self._optimizers for g in o.param_groups for w in g["params"]]
            self._device = next((t.device for t in (*inputs, *weights) if not t.is_cpu), CPU)
        if is_new or self._is_outgrown():
            self._arrange()
        assert self._limit is not None
        return self._limit

    def observe(
        self, outcome: Outcome, plan: Callable[[], Plan | None]
    ) -> Callable[[], Plan | None]:
        """Takes what a call came to, and gives its plan with the job's figures."""
        self._latest, division = (outcome, plan), self._division
        assert division is not None

        def with_job() -> Plan | None:
            own = plan()
            far = own and own.offloaded_bytes + division.far_bytes
            return own and replace(own, offloaded_bytes=far or 0, job=str(division))

        return with_job

    # Dividing the total

    def _scaled_wants(self, division: Division) -> Wants:
        if self._settings.budget.kind == "bytes":
            least = max(int(self._settings.budget.amount), self._optimizer_bytes())
            return Wants(least, least)
        if self._wants is None:
            return division.first_wants(self._optimizer_bytes())
        growth = max(self._inputs / max(self._learnt_from, 1), 1)
        least = max(int(self._wants.least * growth), self._optimizer_bytes())
        return Wants(least, int(self._wants.ample * growth))

    def _is_outgrown(self) -> bool:
        division = self._division
        assert division is not None
        if self._inputs + self._outliving > division.beside:
            return True
        is_larger = self._wants is not None and self._inputs > self._learnt_from
        return is_larger and len(self._divided(division).far) > len(division.far)

    def _capacity(self) -> int:
        if self._offload is None:
            return 0
        stowed = self._residence.stream.by_name.values() if self._residence else ()
        return self._offload.place(self._device).free_bytes() + sum(it.count for it in stowed)

    def _divided(self, division: Division) -> Division:
        return division.meeting(self._scaled_wants(division), self._capacity())

    def _arrange(self) -> None:
        # Inputs may grow a little before the budget has to change.
        beside = self._inputs + min(self._inputs, self._total // 64) + self._outliving
        holdings = holdings_of(self._models, self._optimizers, self._device)
        self._division, earlier = Division(self._total, holdings, beside), self._division
        division = self._divided(self._division)
        try:
            self._refuse_if_crowded(division)
        except BaseException:
            self._division = earlier
            raise
        self._division = division
        if self._offload is not None:
            if self._residence is None or self._residence.stream.device != self._device:
                self.release()
                self._residence = Residence(Stream(self._offload.place(self._device), self._device))
            if division.far and self._device == CPU:
                heap.map_large_blocks()
            self._residence.arrange(division, self._models, self._optimizers)
        budget = self._settings.budget
        budget = budget if budget.kind == "bytes" else Budget("bytes", max(division.step_bytes, 0))
        is_same = earlier is not None and len(earlier.far) == len(division.far)
        if self._limit is None or self._limit.bytes != budget.amount or not is_same:
            self._limit = Limit(budget, self._offload, self._restate)

    def _refuse_if_crowded(self, division: Division) -> None:
        """What is known to be too little before the step has run."""
        least = self._optimizer_bytes()
        if self._settings.budget.kind == "bytes":
            least = max(least, int(self._settings.budget.amount))
        if division.step_bytes >= least:
            return
        unlimited = division.meeting(Wants(least, least), 2**63)
        if self._offload is not None and unlimited.step_bytes >= least:
            raise OSError(
                errno.ENOSPC,
                f"{self._offload.place(self._device).name} has {self._capacity()} bytes free, and"
                f" total={self._total} needs {unlimited.far_bytes} there at the least",
            )
        # With only the step's own need unknown, a refusal of the step will give the whole figure.
        if self._settings.budget.kind == "bytes" or least > self._total:
            raise self._restate(BudgetError(f"It needs {least} bytes beside what it holds.", least))

    def _restate(self, refusal: BudgetError) -> BudgetError:
        """A step's refusal as the job's. The next call gets the room, if offloading can make it."""
        division = self._division
        assert division is not None
        step = max(refusal.least_bytes, self._optimizer_bytes())
        least = division.least_total(step, self._capacity())
        hint = ""
        if self._offload is None and (far := division.least_total(step, 2**63)) < least:
            hint = f" With offload=, a total of about {show_bytes(far)} would do."
        if self._wants is not None:
            self._wants, self._learnt_from = Wants(step, step), self._inputs - 1
        return BudgetError(
            f"The job cannot fit in {division}. The least total that works is {least} bytes"
            f" ({show_bytes(least)}).{hint} {refusal}",
            least,
        )

    def _learn(self) -> None:
        """After an optimizer's step no graph is of use any more, so weights are safe to move."""
        if self._latest is None or self._division is None:
            return
        (outcome, plan), self._latest = self._latest, None
        self._outliving = max(self._outliving, outcome.account.live // BLOCK_BYTES * BLOCK_BYTES)
        is_first, wants = self._wants is None, self._wants or Wants(0, 0)
        if outcome.known is not None:
            floor, plain = outcome.known.needs.floor, outcome.known.plain_bytes
        elif is_first and (traced := plan()) is not None:
            floor, plain = traced.peak_bytes, traced.plain_peak_bytes
        else:
            return
        ample = min(plain, max(_AMPLE_FLOORS * floor, self._total // _AMPLE_SHARE))
        least = int(_LEAST_FLOORS * floor)
        if is_first or (outcome.input_bytes or 0) >= self._inputs > self._learnt_from:
            self._wants = Wants(max(least, wants.least), max(ample, wants.ample))
            self._learnt_from = outcome.input_bytes or 0
        if (is_first and self._division.far) or self._is_outgrown():
            self._arrange()

    # The optimizers

    def _optimizer_bytes(self) -> int:
        """The least room in which every weight can be clipped and stepped, were all of it far."""
        assert self._division is not None
        most = 0
        taken: dict[int, int] = {}
        for holding in self._division.holdings:
            if holding.kind is not Kind.FROZEN and holding.weight.requires_grad:
                is_fetched = holding.can_leave and self._offload is not None
                own = TEMPORARIES * holding.bytes * holding.is_weight + holding.bytes * is_fetched
                taken[id(holding.weight)] = taken.get(id(holding.weight), 0) + own
                most = max(most, holding.bytes * holding.is_weight)
        may_slice = not self._settings.exact and all(
            habits.is_elementwise for habits in self._optimizers.values()
        )
        whole = max(taken.values(), default=0)
        return min(whole, max(most, _LEAST_SLICE_ROOM)) if may_slice else whole

    def step(self, optimizer: Optimizer, run: Callable[[], object]) -> None:
        residence, division = self._residence, self._division
        if division is None or optimizer not in self._optimizers:
            run()
            return
        shares = self._shares(optimizer, division)
        may_slice = self._optimizers[optimizer].is_elementwise and not self._settings.exact
        if residence is not None:
            self._check_place(residence, optimizer, division)
        with compat.without_dispatch_modes():
            for piece in pieces.divide(optimizer, shares, division.step_bytes, may_slice):
                pieces.step_piece(optimizer, piece, run)
                if residence is not None:
                    residence.stream.settle()
            if residence is not None:
                residence.stream.flush()
        if optimizer is next(reversed(self._optimizers)):
            self._learn()

    def _shares(self, optimizer: Optimizer, division: Division) -> list[tuple[Share, int]]:
        """Each weight that has a gradient, with the bytes that stepping it takes."""
        fetched: dict[int, int] = {}
        for holding in division.far:
            fetched[id(holding.weight)] = fetched.get(id(holding.weight), 0) + holding.bytes
        shares, residence = [], self._residence
        for number, group in enumerate(optimizer.param_groups):
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                is_far = residence is not None and residence.is_far(Kind.STATE, weight)
                share = Share(
                    number, weight, None, residence.stream if residence and is_far else None
                )
                own = TEMPORARIES * bytes_of(weight, self._device) + fetched.get(id(weight), 0)
                shares.append((share, own))
        return shares

    @staticmethod
    def _check_place(residence: Residence, optimizer: Optimizer, division: Division) -> None:
        """What can be foreseen is raised before any weight has changed."""
        stream = residence.stream
        stream.flush()
        stream.place.verify()
        new = [h for h in division.far if h.kind is Kind.STATE and h.weight.grad is not None]
        held = (optimizer.state.get(h.weight, {}).values() for h in new)
        is_far = (any(isinstance(t, FarTensor) for t in tensors) for tensors in held)
        # A file keeps the space that it has once had.
        [stream.place.reserve(h.bytes) for h, has in zip(new, is_far, strict=True) if not has]

    def after_loading(self, optimizer: Optimizer) -> None:
        if self._residence is not None:
            self._residence.place_state(optimizer)


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
    job, step = _owners[optimizer](), compat.unhooked_step(optimizer)
    with torch.enable_grad():
        loss = closure() if closure else None
    run = partial(step, optimizer, **options)
    job.step(optimizer, run) if job else run()
    return loss


def _after_loading(optimizer: Optimizer) -> None:
    if job := _owners[optimizer]():
        job.after_loading(optimizer)
