"""Language models below their floor: peak, time and gradient error beside eager's.

python benches/splitting.py [gpt2] [llama] [long_llama]
"""

import argparse
import copy
import time
from collections.abc import Callable
from statistics import median

import torch
from meter import peak_bytes
from torch import Tensor, nn
from zoo import Case, gpt2

import lowwater

MIB = 1 << 20


def llama(tokens: int, **sizes: int) -> Case:
    """Four layers, each of four heads."""
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss(model: nn.Module, ids: Tensor) -> Tensor:
        return model(input_ids=ids, labels=ids).loss

    config = LlamaConfig(num_hidden_layers=4, num_attention_heads=4, use_cache=False, **sizes)
    model = LlamaForCausalLM(config)
    ids = torch.randint(config.vocab_size, (1, tokens))
    return Case(model, (ids,), loss, list(model.model.layers))


def many_words() -> Case:
    return llama(2048, vocab_size=32_000, hidden_size=256, intermediate_size=688)


def many_tokens() -> Case:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2}
    return llama(8192, vocab_size=8000, **sizes)


def quarter_of_floor(case: Case) -> int:
    unsplit = lowwater.fit(case.loss, "100%")
    unsplit(case.model, *case.inputs)
    return lowwater.plan_of(unsplit).floor_bytes // 4


CASES: dict[str, tuple[Callable[[], Case], Callable[[Case], int]]] = {
    "gpt2": (gpt2, lambda _: 450 * MIB),
    "llama": (many_words, quarter_of_floor),
    "long_llama": (many_tokens, lambda _: 56 * MIB),
}


def cpu_seconds(step: Callable[[], None]) -> float:
    torch.manual_seed(0)
    start = time.process_time()
    step()
    return time.process_time() - start


def compare(name: str, repeats: int) -> None:
    torch.manual_seed(0)
    build, choose_budget = CASES[name]
    case = build()
    twin = copy.deepcopy(case)
    twin.__post_init__()
    budget = choose_budget(case)
    fitted = lowwater.fit(case.loss, budget)

    def eager_step() -> None:
        twin.loss(twin.model, *twin.inputs).backward()

    def fitted_step() -> None:
        fitted(case.model, *case.inputs).backward()

    cpu_seconds(eager_step)
    first = cpu_seconds(fitted_step)
    pairs = zip(case.model.parameters(), twin.model.parameters(), strict=True)
    error = max(float((a.grad - b.grad).norm() / b.grad.norm()) for a, b in pairs)
    times = [(cpu_seconds(eager_step), cpu_seconds(fitted_step)) for _ in range(repeats)]
    eager, ours = map(median, zip(*times, strict=True))
    plan = lowwater.plan_of(fitted)

    print(f"{name}: floor {plan.floor_bytes / MIB:.1f} MiB, budget {budget / MIB:.1f} MiB")
    print(f"  eager     {peak_bytes(eager_step) / MIB:7.1f} MiB  {eager:.2f} s")
    print(f"  lowwater  {peak_bytes(fitted_step) / MIB:7.1f} MiB  {ours:.2f} s", end="")
    print(f" ({ours / eager:.2f}x; {first:.1f} s the first time)")
    print(f"  predicted {plan.peak_bytes / MIB:7.1f} MiB, {plan.extra_flops:.0%} more FLOPs")
    print(f"  split: {plan.split}; worst relative error of a parameter's gradient: {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.models:
        compare(name, arguments.repeats)


if __name__ == "__main__":
    main()
