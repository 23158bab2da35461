"""`compile=True` needs no more memory than the default route."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from training import assert_trains_as_eager, measured_peak

import lowwater

pytestmark = pytest.mark.usefixtures("uncompiled")


def graphs_of_no_larger_calls(loss, model, x, budget="min"):
    """Each compiled call is checked against the same call on the default route."""
    default, compiled = (lowwater.fit(loss, budget, compile=c) for c in (False, True))
    graphs = []
    for _ in range(2):
        assert measured_peak(compiled, model, x) <= measured_peak(default, model, x) * 1.01
        graphs.append(lowwater.plan_of(compiled).graphs)
    return graphs


def test_a_long_context_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, use_cache=False, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(32, (1, 1024))
    assert graphs_of_no_larger_calls(
        lambda model, ids: model(ids, labels=ids).loss, model, ids
    ) == [0, 0]


def attend(layer, x, has_mask):
    hidden, tokens = layer(x), x.shape[2]
    mask = torch.full((tokens, tokens), -torch.inf).triu(1) if has_mask else None
    return F.scaled_dot_product_attention(
        hidden, hidden, hidden, mask, is_causal=not has_mask
    ).sum()


def masked_if_traced(layer, x):
    return attend(layer, x, torch.compiler.is_compiling())


def broken(layer, x):
    torch._dynamo.graph_break()
    return masked_if_traced(layer, x)


TOKENS = torch.randn(1, 1, 1024, 8)


@pytest.mark.parametrize("budget", [None, "200%"])
def test_a_mask_that_only_a_trace_builds(budget):
    assert graphs_of_no_larger_calls(masked_if_traced, nn.Linear(8, 8), TOKENS, budget) == [0, 0]


def test_a_mask_that_eager_builds_too_costs_one_recorded_call():
    graphs = graphs_of_no_larger_calls(
        lambda layer, x: attend(layer, x, True), nn.Linear(8, 8), TOKENS
    )
    assert graphs == [0, 1]


def test_a_broken_step_builds_no_mask():
    step = lowwater.fit(broken, "min", compile=True)
    assert measured_peak(step, nn.Linear(8, 8), TOKENS) < 4 * 1024 * 1024  # The mask's bytes.
    assert lowwater.plan_of(step).graphs > 0


def test_a_convolution_makes_its_weights_gradient_first():
    model = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3)))
    x = torch.randn(8, 16, 32, 32)

    def loss(model, x):
        return model(x).sum()

    assert graphs_of_no_larger_calls(loss, model, x) == [1, 1]
    assert_trains_as_eager(loss, model, [(x,)], compile=True)
