"""Peak and time on a CUDA device: eagerly, with checkpoints, and fitted to their peak.

Usage: gpu.py [--device cpu --batch 1] [MODEL...]. The CPU gives a dry run.
"""

import argparse
import copy
import time
from collections.abc import Callable
from statistics import median

import meter
import torch
from against_checkpointing import checkpoint_blocks
from zoo import ZOO, Case

import lowwater

WARM_UP, ROUNDS = 3, 7
Step = Callable[[], None]


def on_device(case: Case, device: torch.device) -> Case:
    case = copy.deepcopy(case)
    case.model.to(device)
    return Case(case.model, tuple(x.to(device) for x in case.inputs), case.loss, case.blocks)


def stepper(case: Case, loss: Callable[..., torch.Tensor], device: torch.device) -> Step:
    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            value = loss(case.model, *case.inputs)
        value.backward()
        torch.get_device_module(device).synchronize()

    return step


def peaks(step: Step, device: torch.device) -> tuple[int, int]:
    """What one step allocates, and what the allocator reserves for that."""
    if device.type == "cpu":
        return (meter.peak_bytes(step),) * 2
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    step()
    return (
        torch.cuda.max_memory_allocated() - allocated,
        torch.cuda.max_memory_reserved() - reserved,
    )


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def compare(name: str, batch: int, device: torch.device, compiles: bool) -> None:
    plain = on_device(ZOO[name](batch), device)
    blocks = on_device(plain, device)
    checkpoint_blocks(blocks)
    ways = {"eager": stepper(plain, plain.loss, device)}
    ways["checkpointing"] = stepper(blocks, blocks.loss, device)
    ways["checkpointing"]()
    budget = peaks(ways["checkpointing"], device)[0]
    ways["fit"] = stepper(plain, lowwater.fit(plain.loss, budget), device)
    if compiles:
        ways["compiled checkpointing"] = stepper(blocks, torch.compile(blocks.loss), device)
        ways["fit, compiled"] = stepper(
            plain, lowwater.fit(plain.loss, budget, compile=True), device
        )
    rounds = [[seconds(step) for step in ways.values()] for _ in range(WARM_UP + ROUNDS)]
    for (label, step), times in zip(ways.items(), zip(*rounds[WARM_UP:], strict=True), strict=True):
        sizes = " ".join(f"{size / 2**20:9.1f}" for size in peaks(step, device))
        print(f"{name:12} {label:23} {sizes} {median(times) * 1e3:9.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ZOO))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--compile", action="store_true", help="also compiled, which takes minutes")
    given = parser.parse_args()
    if given.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("there is no CUDA device")
        print(torch.cuda.get_device_name())
    print(f"{'':36} {'MiB':>9} {'reserved':>9} {'ms':>9}")
    for model in given.models:
        compare(model, given.batch, given.device, given.compile)
