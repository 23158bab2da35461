"""A fitted step's budget in bytes, which for some kinds is known only once the step is seen."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lowwater import _core
from lowwater.errors import BudgetError
from lowwater.plan import show_bytes
from lowwater.torch.kernels import costs
from lowwater.torch.planning import budget as budgets
from lowwater.torch.planning.budget import Budget
from lowwater.torch.running.places import Offload

_WORTH_A_WORD = 0.97


class Limit:
    def __init__(
        self,
        budget: Budget,
        offload: Offload | None = None,
        restate: Callable[[BudgetError], BudgetError] | None = None,
    ) -> None:
        """`restate` turns a refusal into that of the job which the step is a part of."""
        self.offload, self._restate = offload, restate
        self.bytes = int(budget.amount) if budget.kind == "bytes" else None
        """The budget, if it does not depend on the graph."""
        self.granted = 0
        """The largest budget that a step has run under."""
        self.library_bytes: int | None = None
        """What a device's libraries took for good at the first step, which every step counts."""
        self.share = budget.amount / 100 if budget.kind == "percent" else 0.0
        self.is_automatic = budget.kind == "auto"
        self.is_least = budget.kind == "min"
        self.is_lowest = budget.kind in ("min", "one forward")

    def observe(self, device: torch.device, trained: Iterable[Tensor], held: int = 0) -> None:
        """Settle an automatic budget, the first time that the weights are known.

        `held` is what the step has taken of the free memory by now.
        """
        if self.is_automatic and self.bytes is None:
            self.bytes = max(budgets.automatic_bytes(device, trained, held), held)

    def for_peak(self, plain_peak: int) -> int:
        share = max(int(plain_peak * self.share), budgets.CALLERS_SCALARS)
        return share if self.bytes is None else self.bytes

    def grant(self, budget: int) -> int:
        self.granted = max(self.granted, budget)
        return budget

    def far(self, device: torch.device, most_bytes: int) -> dict[str, Any] | None:
        """The far place of a graph whose tensors have `most_bytes` in all."""
        return self.offload.far(device, most_bytes) if self.offload else None

    def advice(
        self,
        lower: Callable[[dict[str, Any]], _core.Graph],
        device: torch.device,
        budget: int,
        least: int,
    ) -> str:
        """What a far place would allow, or a larger one. `lower` gives the step's graph with it."""
        if self._restate and not self.offload:  # The job gives its own.
            return ""
        graph = lower(costs.link(device, is_disk=False))
        order = list(range(len(graph)))
        peak = _core.check(graph, order, budget)
        if peak >= least * _WORTH_A_WORD:
            return ""
        if self.offload is None:
            return f" With offload=, about {show_bytes(peak)} would do."
        place = self.offload.place(device)
        needed = _core.plan(graph, budget=peak, known=order, reuse=True)["offloaded_bytes"]
        return (
            f" {show_bytes(peak)} would do if {place.name} had {needed} bytes free, and it has"
            f" {place.free_bytes()}."
        ) * (needed > place.free_bytes())

    def refusal(
        self, budget: int, least: int, culprit: str, is_proved: bool, advice: str = ""
    ) -> BudgetError:
        verdict = "The step cannot fit in" if is_proved else "No plan was found within"
        rounded = f" ({show_bytes(least)})" if least >= 2**20 else ""
        message = (
            f"{verdict} {show_bytes(budget)}. The least budget that works is {least} bytes"
            f"{rounded}, set by {culprit}.{advice}"
        )
        refusal = BudgetError(message, least)
        return self._restate(refusal) if self._restate else refusal
