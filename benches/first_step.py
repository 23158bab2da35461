"""How far the first step, with its rehearsal and planning, raises a fresh process's peak RSS.

Usage: first_step.py [MODEL...]   (Linux only)
"""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from zoo import ZOO

import lowwater

BUDGETS_MIB = {"resnet50": 123, "densenet121": 111, "gpt2": 590, "vit_small": 53, "unet": 90}


def status_mib(field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) / 1024


def growth(name: str, budget_mib: int | None) -> float:
    case = ZOO[name]()
    step = case.loss if budget_mib is None else lowwater.fit(case.loss, budget_mib << 20)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status_mib("VmRSS")
    step(case.model, *case.inputs).backward()
    return status_mib("VmHWM") - before


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for model in sys.argv[1:] or ZOO:
            budget = BUDGETS_MIB[model]
            eager, ours = (fresh.submit(growth, model, b).result() for b in (None, budget))
            print(
                f"{model:12} eager +{eager:.0f} MiB, at a budget of {budget} MiB +{ours:.0f} MiB",
                flush=True,
            )
