"""Time on tensors so small that all of it is the host's, and RSS over many steps."""

import copy
import time
from collections.abc import Callable
from statistics import median

import psutil
import torch
import transformers
from against_checkpointing import checkpoint_blocks
from library_models import own_loss
from meter import peak_bytes
from zoo import Case

import lowwater

ROUNDS, STEPS = 60, 2000
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def qwen3(layers: int = 8) -> Case:
    config = transformers.Qwen3Config(
        vocab_size=64,
        num_key_value_heads=2,
        head_dim=8,
        use_cache=False,
        num_hidden_layers=layers,
        **SIZES,
    )
    model, ids = transformers.Qwen3ForCausalLM(config), torch.randint(64, (2, 8))
    return Case(model, ({"input_ids": ids, "labels": ids},), own_loss, list(model.model.layers))


def vit(layers: int = 8) -> Case:
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=layers, **SIZES)
    model = transformers.ViTForImageClassification(config)
    batch = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    blocks = [m for m in model.modules() if type(m).__name__ == "ViTLayer"]
    return Case(model, (batch,), own_loss, blocks)


def stepper(case: Case, loss: Callable[..., torch.Tensor]) -> Callable[[], None]:
    return lambda: loss(case.model, *case.inputs).backward()


def seconds(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def report(case: Case, ways: dict[str, Callable[[], None]]) -> None:
    steps = [stepper(case, own_loss), *ways.values()]
    rounds = [[seconds(step) for step in steps] for _ in range(ROUNDS)]
    eager, *others = (median(times) for times in zip(*rounds, strict=True))
    ratios = (f"{name} {time / eager:.2f}" for name, time in zip(ways, others, strict=True))
    print(f"{type(case.model).__name__}: eager {eager * 1e3:.1f} ms; over that,", ", ".join(ratios))


def compare_compiled(case: Case) -> None:
    budgets = ("1GiB", "100%", "50%")
    fitted = {
        f"compiled in {b}": lowwater.fit(own_loss, b, compile=True, exact=True) for b in budgets
    }
    report(case, {name: stepper(case, step) for name, step in fitted.items()})


def compare(case: Case) -> None:
    blocks = copy.deepcopy(case)
    blocks.__post_init__()
    checkpoint_blocks(blocks)
    half = peak_bytes(stepper(case, own_loss)) // 2
    ways = {
        "checkpointing": stepper(blocks, own_loss),
        "fit in 1 GiB": stepper(case, lowwater.fit(own_loss, "1GiB")),
        "in twice eager's peak": stepper(case, lowwater.fit(own_loss, 4 * half)),
        "in half": stepper(case, lowwater.fit(own_loss, half, exact=True)),
    }
    report(case, ways)

    before = psutil.Process().memory_info().rss
    for _ in range(STEPS):
        ways["in half"]()
    growth = (psutil.Process().memory_info().rss - before) / 2**20
    print(f"  RSS grows by {growth:.1f} MiB in {STEPS} steps", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for build in (qwen3, vit):
        compare(build())
    for case in (qwen3(16), vit(12)):
        compare_compiled(case)
