"""Forty steps from a cold start, each at a new length: CPU time and peak, over eager's."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import transformers
from library_models import Batch, own_loss
from meter import peak_bytes
from zoo import Case

import lowwater

WORDS = {"vocab_size": 2000, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
SIZES = {"hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 4}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(n_embd=128, n_layer=4, n_head=4, **WORDS),
    "llama": lambda: transformers.LlamaConfig(num_hidden_layers=4, **SIZES, **WORDS),
}


def batch_of(tokens: int) -> Batch:
    ids = torch.randint(2000, (4, tokens))
    return {"input_ids": ids, "labels": ids.clone()}


def measure(name: str, way: str) -> str:
    torch.set_num_threads(1)
    built = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())
    model = Case(built, (), own_loss, []).model
    lengths = random.Random(0).sample(range(32, 257), 40)
    batches = [batch_of(tokens) for tokens in (sorted(lengths) if "rising" in way else lengths)]

    def epoch(step: Callable[..., torch.Tensor]) -> float:
        start = time.process_time()
        for batch in batches:
            step(model, batch).backward()
        return time.process_time() - start

    longest = batch_of(max(lengths))
    most = peak_bytes(lambda: own_loss(model, longest).backward())
    eager, start = epoch(own_loss), time.process_time()
    step = lowwater.fit(own_loss, "50%" if "%" in way else most // 2)
    ours = time.process_time() - start + epoch(step)
    peak = peak_bytes(lambda: step(model, longest).backward())
    figures = f"{ours / eager:.2f} times eager's {eager:.1f} s, in {peak / most:.0%} of its peak"
    return f"{name}, {way}: {figures}"


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for model in CONFIGS:
            for way in ("half the longest's peak", "the same, lengths rising", "50% of each"):
                print(fresh.submit(measure, model, way).result(), flush=True)
