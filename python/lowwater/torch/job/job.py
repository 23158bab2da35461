"""Keeps a job within its total: divides it, gives each call a budget, and divides it anew."""

import errno
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowwater.errors import BudgetError
from lowwater.plan import Plan, show_bytes
from lowwater.torch import compat
from lowwater.torch.job import stepping
from lowwater.torch.job.division import Division, Wants
from lowwater.torch.job.experience import Experience
from lowwater.torch.job.holdings import held_bytes, holdings_of
from lowwater.torch.job.residence import Residence
from lowwater.torch.job.trial import Habits, habits_of
from lowwater.torch.planning.budget import Budget
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.outcome import Outcome
from lowwater.torch.planning.settings import Settings
from lowwater.torch.running import heap
from lowwater.torch.running.places import Offload
from lowwater.torch.running.stream import Stream
from lowwater.torch.trace import CPU

_UNLIMITED = 2**63


class Job:
    def __init__(self, settings: Settings, offload: Offload | None) -> None:
        assert settings.total is not None
        self._settings, self._offload = settings, offload
        self._given = int(settings.budget.amount) if settings.budget.kind == "bytes" else None
        self._experience = Experience(settings.total)
        self._optimizers: dict[Optimizer, Habits] = {}
        self._stepped: set[Optimizer] = set()
        self._models: Sequence[nn.Module] = ()
        self._weights: object = None
        """Their signature when it last arranged them."""
        self._device = CPU
        self._residence: Residence | None = None
        self._division = Division(settings.total, ())
        self._limit: Limit | None = None

    def adopt(self, optimizers: Sequence[Optimizer]) -> None:
        """These are its optimizers from now on."""
        self._optimizers, self._weights = {it: habits_of(it) for it in optimizers}, None
        for optimizer in optimizers:
            stepping.take_over(optimizer, self)

    def release(self) -> None:
        if self._residence is not None:
            self._residence.release()

    @property
    def streams_weights(self) -> bool:
        return any(holding.is_weight for holding in self._division.far)

    def limit_for(self, models: Sequence[nn.Module], inputs: Sequence[Tensor]) -> Limit:
        """Makes room for a call. The limit is the same object for as long as its budget is."""
        if not self._optimizers:
            raise RuntimeError("total= has no optimizer yet: let the trainer make its own first")
        experience, self._models = self._experience, [*dict.fromkeys([*self._models, *models])]
        experience.inputs = max(experience.inputs, sum(held_bytes(t, t.device) for t in inputs))
        if self._residence is not None:
            self._residence.stream.exposed.clear()
        is_changed = self._signature() != self._weights
        if is_changed:
            self._optimizers = {it: habits_of(it, self._optimizers[it]) for it in self._optimizers}
            self._device = next(
                (t.device for t in (*inputs, *self._trained()) if not t.is_cpu), CPU
            )
        if is_changed or self._is_outgrown():
            self._arrange()
        assert self._limit is not None
        return self._limit

    def observe(
        self, outcome: Outcome, plan: Callable[[], Plan | None]
    ) -> Callable[[], Plan | None]:
        """Takes what a call came to, and gives its plan with the job's figures."""
        self._experience.latest, division = (outcome, plan), self._division

        def with_job() -> Plan | None:
            if (own := plan()) is None:
                return None
            far = own.offloaded_bytes + division.far_bytes
            return replace(own, offloaded_bytes=far, job=str(division))

        return with_job

    def step(self, optimizer: Optimizer, run: Callable[[], object]) -> None:
        if self._weights is None or optimizer not in self._optimizers:
            run()
            return
        habits = self._habits([optimizer])
        stepping.step_in_pieces(optimizer, run, self._division, self._residence, habits)
        # Once all have stepped no graph is of any more use, so weights are safe to move.
        self._stepped.add(optimizer)
        if self._stepped >= self._optimizers.keys() and compat.running_node() is None:
            self._stepped.clear()
            if (self._experience.learn() and self._division.far) or self._is_outgrown():
                self._arrange()

    def before_loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        device = optimizer.param_groups[0]["params"][0].device
        if self._offload is not None and self._offload.serves(device):
            self._residence_on(device, self._offload).stow_saved(optimizer, saved)

    def _trained(self) -> list[Tensor]:
        return [w for it in self._optimizers for group in it.param_groups for w in group["params"]]

    def _signature(self) -> object:
        """It changes with the weights that the job has, where they are, and which are trained."""
        held = [*self._trained(), *(w for model in self._models for w in model.parameters())]
        return [(id(w), type(w), w.requires_grad, w.dtype) for w in held]

    def _residence_on(self, device: torch.device, offload: Offload) -> Residence:
        if self._residence is None or self._residence.stream.device != device:
            self.release()
            self._residence = Residence(Stream(offload.place(device), device))
        return self._residence

    def _habits(self, optimizers: Iterable[Optimizer]) -> Habits:
        """The most demanding of theirs."""
        habits = max((self._optimizers[it] for it in optimizers), key=lambda it: it.temporaries)
        return replace(habits, is_elementwise=habits.is_elementwise and not self._settings.exact)

    def _is_outgrown(self) -> bool:
        experience, division = self._experience, self._division
        if experience.inputs + experience.outliving > division.beside:
            return True
        return experience.has_larger_inputs and len(self._divided(division).far) > len(division.far)

    def _capacity(self) -> int:
        if self._offload is None:
            return 0
        stowed = self._residence.stream.by_name.values() if self._residence else ()
        return self._offload.place(self._device).free_bytes() + sum(it.count for it in stowed)

    def _least_room(self, division: Division, offloads: bool = False) -> int:
        """What is known to be needed without running the step."""
        offloads |= self._offload is not None
        room = stepping.least_room(division, offloads, self._habits(self._optimizers))
        return max(room, self._given or 0)

    def _divided(self, division: Division) -> Division:
        least = self._least_room(division)
        is_given = self._given is not None
        wants = Wants(least, least) if is_given else self._experience.wants(division, least)
        return division.meeting(wants, self._capacity())

    def _arrange(self) -> None:
        experience, total = self._experience, self._division.total
        holdings = holdings_of(self._models, self._optimizers, self._device)
        division = self._divided(Division(total, holdings, experience.inputs, experience.outliving))
        self._refuse_if_crowded(division)
        earlier, self._division = self._division, division
        if self._offload is not None:
            if division.far and self._device == CPU:
                heap.map_large_blocks()
            residence = self._residence_on(self._device, self._offload)
            residence.arrange(division, self._models, self._optimizers)
        self._weights = self._signature()
        # With no room for the optimizer the step gets none, and is refused.
        budget = division.step_bytes * (division.step_bytes >= self._least_room(division))
        budget = budget if self._given is None else self._given
        is_same = len(earlier.far) == len(division.far)
        if self._limit is None or self._limit.bytes != budget or not is_same:
            self._limit = Limit(Budget("bytes", budget), self._offload, self._restate)

    def _refuse_if_crowded(self, division: Division) -> None:
        least = self._least_room(division)
        if division.step_bytes >= least:
            return
        unlimited = division.meeting(Wants(least, least), _UNLIMITED)
        if self._offload is not None and unlimited.step_bytes >= least:
            raise OSError(
                errno.ENOSPC,
                f"{self._offload.place(self._device).name} has {self._capacity()} bytes free, and"
                f" total={division.total} needs {unlimited.far_bytes} there at the least",
            )
        # Otherwise the step runs, so that the refusal can allow for what it needs.
        if self._given is not None:
            raise self._refusal(division, self._given, "")

    def _restate(self, refusal: BudgetError) -> BudgetError:
        self._experience.note_refusal(refusal.least_bytes)
        return self._refusal(self._division, refusal.least_bytes, f" {refusal}")

    def _refusal(self, division: Division, step_bytes: int, cause: str) -> BudgetError:
        room = max(step_bytes, self._least_room(division))
        if room > step_bytes:
            cause = f" The optimizer needs {show_bytes(room)} to step the largest weight."
        least = division.least_total(room, self._capacity())
        far = division.least_total(max(room, self._least_room(division, offloads=True)), _UNLIMITED)
        if self._offload is None and far < least:
            cause += f" With offload=, a total of about {show_bytes(far)} would do."
        return BudgetError(
            f"The job cannot fit in {division}. The least total that works is {least} bytes"
            f" ({show_bytes(least)}).{cause}",
            least,
        )
