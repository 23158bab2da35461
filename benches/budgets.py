"""Measures each model at each budget of `best.json`, beside the prediction and eager's results.

Usage: budgets.py [MODEL...]
"""

import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from meter import peak_bytes
from zoo import ZOO, Case

import lowwater

BEST = Path(__file__).resolve().parents[2] / "shared/data/graphs/best.json"


def run(case: Case, loss: Callable[..., torch.Tensor]) -> tuple[int, list[torch.Tensor]]:
    """The peak of one step of a copy of the model, and all that the step leaves behind."""
    model = Case(copy.deepcopy(case.model), case.inputs, case.loss, []).model
    torch.manual_seed(0)
    peak = peak_bytes(lambda: loss(model, *case.inputs).backward())
    return peak, [*(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]


def measure(name: str, budgets: list[int]) -> None:
    case = ZOO[name]()
    eager_peak, expected = run(case, case.loss)
    print(f"{name}: eager {eager_peak / 2**20:.1f} MiB")
    for budget in budgets:
        step = lowwater.fit(case.loss, budget, exact=True)
        # The first step runs online, and the second by the plan.
        (first, online), (peak, planned) = run(case, step), run(case, step)
        plan = lowwater.plan_of(step)
        is_same = all(map(torch.equal, online + planned, expected * 2))
        print(
            f"  budget {budget / 2**20:6.1f}  predicted {plan.peak_bytes / 2**20:6.1f}"
            f"  measured {first / 2**20:6.1f}, then {peak / 2**20:6.1f} MiB"
            f"  FLOPs +{plan.extra_flops:.1%}  {'bitwise equal' if is_same else 'DIFFERENT'}",
            flush=True,
        )


if __name__ == "__main__":
    if not BEST.exists():
        print(f"skipped: {BEST} is absent")
        sys.exit()
    best = json.loads(BEST.read_text())["graphs"]
    for model in sys.argv[1:] or ZOO:
        measure(model, [row["budget_bytes"] for row in best[model]])
