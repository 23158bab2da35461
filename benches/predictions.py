"""What plans predict for two Llamas on an H100 with its host's memory. Nothing runs.

A step is traced on fake tensors with the CPU's kernels, and costed as on the card, so the card's
workspaces are missing. Usage: predictions.py [lora|full]...
"""

import sys
from dataclasses import replace
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import Tensor, fx, nn

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.job.division import Division, Wants
from lowwater.torch.job.holdings import Holding, Kind
from lowwater.torch.kernels import costs, devices
from lowwater.torch.planning.lowered import Lowered, Part, Surroundings
from lowwater.torch.rewriting import splitting
from lowwater.torch.trace import Trace, Value
from lowwater.torch.tracing import planner
from lowwater.torch.tracing.capture.template import Template

CARD, GIB = torch.device("cuda", 0), 1 << 30
EIGHT = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
THREE = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}


class Loss(nn.Module):
    """The layers are called directly, since the model would make a mask under fake tensors."""

    def __init__(self, **sizes: Any) -> None:
        super().__init__()
        heads = {"num_attention_heads": sizes["hidden_size"] // 128, "num_key_value_heads": 8}
        config = transformers.LlamaConfig(vocab_size=128256, **heads, **sizes)
        with torch.device("meta"):
            self.llama = transformers.LlamaForCausalLM(config).bfloat16()

    def forward(self, ids: Tensor) -> tuple[Tensor]:
        body = self.llama.model
        x = body.embed_tokens(ids)
        angles = body.rotary_emb(x, torch.arange(ids.shape[1])[None])
        for layer in body.layers:
            x = layer(x, position_embeddings=angles)
        logits = self.llama.lm_head(body.norm(x)).float()
        return (nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()),)


def traced(model: Loss, batch: int, tokens: int) -> Trace:
    named = dict(model.named_parameters()) | dict(model.named_buffers())
    with compat.FakeTensorMode():
        state = [
            torch.empty(t.shape, dtype=t.dtype).requires_grad_(t.requires_grad)
            for t in named.values()
        ]
        tensors = [torch.zeros(batch, tokens, dtype=torch.long), *state]

    def step(ids: Tensor, *state: Tensor) -> Any:
        return torch.func.functional_call(model, dict(zip(named, state, strict=True)), ids)

    graph = fx.Graph()
    inputs = tuple(graph.placeholder(f"t{i}") for i in range(len(tensors)))
    graph.output(graph.call_function(step, inputs))
    return Template(fx.GraphModule(nn.Module(), graph), tensors, None).trace(frozenset([0]), ())


def predict(trace: Trace, budget: int) -> int:
    """Prints the plan for `budget`, or else the least, and returns its peak."""

    def on_card(variant: Trace) -> Lowered:
        values = tuple(Value(value.layout, CARD) for value in variant.values)
        return Lowered(replace(variant, values=values), Part.WHOLE, Surroundings(True), None)

    def attempt(lowered: Lowered) -> tuple[Any, int]:
        found = _core.plan(lowered.graph_with(costs.link(CARD, is_disk=False)), budget=budget)
        return (lowered, found), found["peak_bytes"]

    whole = on_card(trace)
    variants = (whole if v is trace else on_card(v) for v in (trace, *splitting.variants(trace)))
    lowered, found = planner.quickest_that_fits(variants, budget, attempt)
    peak = found["peak_bytes"]
    flops = (1 + found["added_flops"]) * lowered.flops / whole.flops - 1
    cost = (1 + found["added_cost"]) * lowered.cost / whole.cost - 1
    print(f"  peak {peak / GIB:.2f} GiB, for {flops:.0%} more FLOPs and {cost:.0%} more time")
    print(f"  offloads {found['traffic']}")
    return peak


def lora() -> None:
    model = Loss(**EIGHT)
    with torch.device("meta"):
        config = peft.LoraConfig(r=32, target_modules="all-linear")
        peft.inject_adapter_in_model(config, model.llama).bfloat16()
    for tokens in (16_384, 65_536):
        print(f"Llama 8B with LoRA, {tokens:,} tokens, in 55 kB a token")
        peak = predict(traced(model, 1, tokens), 55_000 * tokens)
        print(f"  {peak / tokens / 1000:.1f} kB a token")


def full() -> None:
    model, total = Loss(**THREE, tie_word_embeddings=True), 11 * GIB
    copies = {Kind.STATE: 2, Kind.GRADIENT: 1, Kind.TRAINED: 1}
    held = [
        Holding(k, w, n * w.nbytes, True) for k, n in copies.items() for w in model.parameters()
    ]
    # With all of its gradients and state far, and its weights near.
    division = Division(total, held).meeting(Wants(0, total), capacity=2**62)
    print(f"Llama 3.2 3B with AdamW, 2 x 4,096 tokens\n  {division}")
    predict(traced(model, 2, 4096), division.step_bytes)


if __name__ == "__main__":
    with mock.patch.object(devices, "name", return_value="NVIDIA H100"):
        for chosen in sys.argv[1:] or ("lora", "full"):
            {"lora": lora, "full": full}[chosen]()
