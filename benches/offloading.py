"""Offloading to a folder, on the CPU: a deep stack, two whole jobs, and the time to plan.

Usage: offloading.py [stack|weights|gpt2|planning]...
"""

import copy
import hashlib
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pydoc_data.topics import topics

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import psutil
import torch
import zoo
from meter import peak_bytes
from torch import nn

import lowwater
from lowwater import _core
from lowwater.torch.kernels import costs
from lowwater.torch.trace import CPU

MIB = 1 << 20
STEPS = 3


def mean_square(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return model(x).square().mean()


def deep_stack() -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()) for _ in range(48)]
    for convolution, _ in blocks:
        nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(
        2, 64, 48, 48
    )


def stack(folder: str) -> None:
    model, x = deep_stack()
    alone = lowwater.fit(mean_square, "min")
    alone(model, x).backward()
    budget = lowwater.plan_of(alone).peak_bytes
    steps = {
        "eager": mean_square,
        "recomputing": lowwater.fit(mean_square, budget, exact=True),
        "offloading": lowwater.fit(mean_square, budget, exact=True, offload=folder),
    }
    model.zero_grad()
    models = {name: copy.deepcopy(model) for name in steps}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(6):
        for name, step in steps.items():
            start = time.perf_counter()
            step(models[name], x).backward()
            seconds[name].append(time.perf_counter() - start)
    print(f"48 convolutions in {budget / MIB:.1f} MiB, on {torch.get_num_threads()} threads")
    for name, step in steps.items():
        peak = peak_bytes(lambda: step(models[name], x).backward())  # noqa: B023
        pairs = zip(models[name].parameters(), models["eager"].parameters(), strict=True)
        is_same = all(torch.equal(ours.grad, theirs.grad) for ours, theirs in pairs)
        added = 0 if name == "eager" else lowwater.plan_of(step).extra_flops
        print(
            f"  {name:12} {peak / MIB:6.1f} MiB {added:5.0%} more FLOPs;"
            f" first {seconds[name][0]:.2f} s,"
            f" then {statistics.median(seconds[name][2:]):.2f} s; bitwise: {is_same}"
        )


def job(name: str, total: int, cap: int, folder: str) -> None:
    """Runs in a process of its own. With no total it is the peer."""
    if name == "gpt2":
        from transformers import AutoTokenizer, GPT2LMHeadModel, logging

        logging.disable_progress_bar()
        logging.set_verbosity_error()

        text = "\n".join(text for text in topics.values() if len(text) > 3000)[:40_000]
        ids = AutoTokenizer.from_pretrained("openai-community/gpt2")(text, verbose=False).input_ids
        batches = torch.tensor(ids[: STEPS * 1024]).view(STEPS, 2, 512)
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])  # It imports much.
    _ = lowwater.fit
    before = psutil.Process().memory_info()
    if cap:
        resource.setrlimit(resource.RLIMIT_AS, (before.vms + cap, before.vms + cap))

    torch.manual_seed(0)
    if name == "gpt2":
        model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2", use_cache=False).train()
        if not total:
            model.gradient_checkpointing_enable()

        def loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
            return model(ids, labels=ids).loss
    else:
        layers = ((nn.Linear(2048, 2048, bias=False), nn.LayerNorm(2048)) for _ in range(32))
        model = nn.Sequential(*(layer for pair in layers for layer in (*pair, nn.GELU())))
        batches, loss = torch.randn(STEPS, 256, 2048), mean_square
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    step = lowwater.fit(loss, total=total, optimizer=optimizer, offload=folder) if total else loss
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        value = step(model, batch)
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
        seconds.append(time.perf_counter() - start)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before.rss
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().clone().numpy())
    plan = str(lowwater.plan_of(step)) if total else ""
    print(json.dumps([grown, seconds, losses, digest.hexdigest()[:12], plan]))


def apart(label: str, *arguments: object) -> int:
    line = [sys.executable, __file__, "--job", json.dumps(arguments)]
    output = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
    grown, seconds, losses, digest, plan = json.loads(output)
    print(
        f"  {label:14} RSS grows {grown / MIB:5.0f} MiB; steps take"
        f" {', '.join(f'{s:.1f}' for s in seconds)} s; losses"
        f" {' '.join(f'{loss:.5f}' for loss in losses)}; weights {digest}"
    )
    print(
        *(f"    {line}" for line in plan.splitlines()), sep="\n", end="\n" * bool(plan), flush=True
    )
    return int(grown)


def weights(folder: str) -> None:
    print("512 MiB of weights, with AdamW and clipping")
    apart("eager", "weights", 0, 0, folder)
    apart("total=640MiB", "weights", 640 * MIB, 0, folder)


def gpt2(folder: str) -> None:
    print("GPT-2, fully fine-tuned on 2 x 512 tokens")
    cap = apart("checkpointing", "gpt2", 0, 0, folder) // 2
    print(f"  under a cap of {cap / MIB:.0f} MiB on address space, with a total of three quarters")
    apart("lowwater", "gpt2", cap * 3 // 4, cap, folder)


def planning(folder: str) -> None:
    print("CPU seconds and added cost: alone, with a folder, and with a link 20 times slower")
    for name in ("resnet50", "densenet121", "unet", "vit_small"):
        case = zoo.ZOO[name]()
        step = lowwater.fit(case.loss, "50%", exact=True, offload=folder)
        step(case.model, *case.inputs).backward()
        course, link = step._courses.recent[0].course, costs.link(CPU, is_disk=True)
        slow = link | {"link_cost_per_mib": 20 * link["link_cost_per_mib"]}
        budgets = course.needs().plain // 2, int(1.2 * course.needs().floor)
        # The command's effort, and that of `fit`.
        for budget, effort in itertools.product(budgets, (1, 10)):
            cells = []
            for far in (None, link, slow):
                start = time.process_time()
                found = _core.plan(course.lower(256, far).graph, budget=budget, effort=effort)
                assert found["fits"]
                cells.append(f"{time.process_time() - start:5.2f} s, {found['added_cost']:5.1%}")
            print(f"  {name:12} {budget / MIB:4.0f} MiB, effort {effort:2}: {'; '.join(cells)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job(*json.loads(sys.argv[2]))
    else:
        parts = {part.__name__: part for part in (stack, weights, gpt2, planning)}
        with tempfile.TemporaryDirectory() as scratch:
            for chosen in sys.argv[1:] or parts:
                parts[chosen](scratch)
