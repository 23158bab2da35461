"""Trains each model a few steps: eagerly, with a checkpoint on each block, and fitted to that peak.

Usage: against_checkpointing.py [MODEL...]
"""

import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from meter import peak_bytes
from torch.utils.checkpoint import checkpoint
from zoo import IRREGULAR, ZOO, Case

import lowwater

MODELS, ROUNDS = ZOO | IRREGULAR, 5


def checkpoint_blocks(case: Case) -> None:
    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # DenseNet passes a list that grows afterwards.
        frozen = [list(arg) if isinstance(arg, list) else arg for arg in args]
        return checkpoint(forward, *frozen, use_reentrant=False, **kwargs)

    for block in case.blocks:
        block.forward = partial(run, block.forward)


def train(case: Case, loss: Callable[..., torch.Tensor]) -> tuple[float, float]:
    """One optimizer step. Returns the loss, and the seconds of its forward and backward."""
    torch.manual_seed(0)
    start = time.perf_counter()
    value = loss(case.model, *case.inputs)
    value.backward()
    seconds = time.perf_counter() - start
    torch.optim.SGD(case.model.parameters(), lr=1e-3).step()
    case.model.zero_grad(set_to_none=False)
    return value.item(), seconds


def peak(case: Case, loss: Callable[..., torch.Tensor]) -> int:
    measured = peak_bytes(lambda: loss(case.model, *case.inputs).backward())
    case.model.zero_grad(set_to_none=False)
    return measured


def compare(name: str) -> None:
    torch.manual_seed(0)
    eager = MODELS[name]()
    blocks, ours = copy.deepcopy(eager), copy.deepcopy(eager)
    for case in (blocks, ours):
        case.__post_init__()
    checkpoint_blocks(blocks)
    budget = peak(blocks, blocks.loss)
    ways = {
        "eager": (eager, eager.loss),
        "checkpoint each block": (blocks, blocks.loss),
        "lowwater.fit": (ours, lowwater.fit(ours.loss, budget, exact=True)),
    }
    # Taking turns spreads the machine's changes of speed evenly. The first two rounds plan.
    rounds = [[train(*way) for way in ways.values()] for _ in range(2 + ROUNDS)]
    print(f"{name}, {torch.get_num_threads()} threads")
    print(f"  {'':22} {'peak MiB':>9} {'step s':>7} {'first s':>8}   loss, first to last")
    for (label, way), steps in zip(ways.items(), zip(*rounds, strict=True), strict=True):
        seconds = median(step[1] for step in steps[2:])
        figures = f"{peak(*way) / 2**20:9.1f} {seconds:7.3f} {steps[0][1]:8.1f}"
        print(f"  {label:22} {figures}   {steps[0][0]:.6f} to {steps[-1][0]:.6f}", flush=True)


if __name__ == "__main__":
    for model in sys.argv[1:] or MODELS:
        compare(model)
