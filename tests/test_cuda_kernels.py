"""CUDA's fused attention and dropout, repeated and sliced.

Attention gets kernels for the CPU here, under torch's own schemas, layouts and derivatives.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from test_splitting import checked_variants, trace_of, weights
from torch import nn
from training import assert_keeps_budget, assert_trains_as_eager, measured_peak

import lowwater
from lowwater.torch.kernels import operators
from lowwater.torch.planning.lowered import Lowered, Part, Surroundings
from lowwater.torch.rewriting import splitting
from lowwater.torch.trace import Value
from lowwater.torch.tracing import planner
from lowwater.torch.tracing.program import Program

aten = torch.ops.aten
KERNELS = {
    "flash": lambda q, k, v, bias, p: aten._scaled_dot_product_flash_attention(q, k, v, p, True),
    "efficient": lambda *args: aten._scaled_dot_product_efficient_attention(
        *args[:4], True, args[4]
    ),
    "cudnn": lambda *args: aten._scaled_dot_product_cudnn_attention(*args[:4], True, args[4]),
}


def on_the_cpu(op, *args, **kwargs):
    """Its dropout depends on the place in the batch, and its backward uses the saved sums."""
    given = operators.named_arguments(op, args, kwargs)
    sized = op(*(a.to("meta") if isinstance(a, torch.Tensor) else a for a in args), **kwargs)
    made = [
        torch.empty_like(t, device="cpu").zero_() if isinstance(t, torch.Tensor) else t
        for t in sized
    ]
    q, k, v, bias = (given.get(name) for name in ("query", "key", "value", "attn_bias"))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if bias is None else bias)
    if given["is_causal"]:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    is_forward, rows, kept = "out" not in given, q.shape[2], 1.0
    if given["dropout_p"]:
        seed = given.get("philox_seed", made[-2 if len(made) == 4 else -3])
        if is_forward:
            seed.fill_(int(torch.randint(1 << 30, ())))
        generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
        kept = torch.rand(scores.shape, generator=generator) > given["dropout_p"]
    if is_forward:
        made[0].copy_(scores.softmax(-1) * kept @ v)
        made[1].flatten(2)[..., :rows] = scores.logsumexp(-1)
        return tuple(made)
    gradient = args[0]
    shares = (scores - given["logsumexp"].flatten(2)[..., :rows, None]).exp()
    of_scores = shares * (gradient @ v.mT * kept - (gradient * given["out"]).sum(-1, keepdim=True))
    scaled = of_scores / q.shape[-1] ** 0.5
    parts = scaled @ k, scaled.mT @ q, (shares * kept).mT @ gradient, of_scores
    for result, part in zip(made, parts, strict=False):
        if result is not None:
            result.copy_(part)
    return tuple(made)


@pytest.fixture(scope="module", autouse=True)
def attention_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in (f"_scaled_dot_product_{kind}_attention" for kind in KERNELS):
            for op in (getattr(aten, name).default, getattr(aten, f"{name}_backward").default):
                library.impl(op, partial(on_the_cpu, op), "CPU")
        yield


def attend(kind, dropout, x, projection, bias):
    q, k, v = (F.linear(x, w).unflatten(-1, (2, -1)).transpose(1, 2) for w in projection.chunk(3))
    return KERNELS[kind](q, k, v, bias.expand(len(x), 2, -1, -1), dropout)[0].transpose(1, 2)


def block(kind, dropout=0.0):
    return lambda *tensors: (attend(kind, dropout, *tensors).square().sum(),)


def tensors(batch=4):
    torch.manual_seed(0)
    return [*weights((batch, 8, 4), (48, 4)), torch.randn(batch, 1, 8, 8)]


def attention_calls(calls):
    return sum("attention" in call.kind for call in calls)


@pytest.mark.parametrize("kind", KERNELS)
def test_attention_is_cut_by_batch(kind):
    variant = checked_variants(block(kind), tensors())[0]
    assert attention_calls(variant.forward) == attention_calls(variant.backward) == 4


@pytest.mark.parametrize("kind", KERNELS)
def test_attention_with_dropout_stays_whole(kind):
    def step(*given):  # The head gives the rewrite something to cut.
        mixed = attend(kind, 0.3, *given[:3]).flatten(2)
        return (F.linear(mixed, given[3]).tanh().sum(),)

    variants = checked_variants(step, [*tensors(), *weights((256, 16))])
    assert variants
    assert {attention_calls(v.forward + v.backward) for v in variants} == {2}


def test_a_learned_bias_keeps_its_backward_whole():
    given = tensors()
    given[2].requires_grad_()
    assert all(
        attention_calls(v.backward) == 1 for v in checked_variants(block("efficient"), given)
    )


@pytest.mark.parametrize("kind", KERNELS)
def test_slices_of_attention_are_planned_on_a_card(kind):
    trace, card = trace_of(block(kind), tensors(1024)), torch.device("cuda", 0)
    trace = replace(trace, values=tuple(Value(value.layout, card) for value in trace.values))
    whole, cut = (
        Lowered(t, Part.WHOLE, Surroundings(True), None)
        for t in (trace, next(splitting.variants(trace)))
    )
    outcome = planner.Planner().within(cut, whole.floor * 3 // 4)
    assert outcome["fits"]
    assert Program(cut, outcome["schedule"]).source.count("attention_backward(") == 4


class Layers(nn.ModuleList):
    def __init__(self, kind, dropout):
        super().__init__(nn.Linear(16, 48) for _ in range(4))
        self.attend = partial(attend, kind, dropout)

    def forward(self, x):
        for layer in self:
            x = self.attend(x, layer.weight, torch.zeros(4, 4)).flatten(2)
        return x.square().mean()


@pytest.mark.parametrize("kind", KERNELS)
def test_a_repeat_of_attention_has_its_first_dropout(kind):
    model, x = Layers(kind, 0.3), torch.randn(256, 4, 16)
    step = assert_trains_as_eager(Layers.forward, model, [(x,)] * 2)
    assert "attention" in lowwater.plan_of(step).source()


@pytest.mark.parametrize("kind", KERNELS)
def test_the_recorder_cuts_a_forward_too(kind):
    def loss(layer, x):
        return layer(attend(kind, 0.0, x, frozen, torch.zeros(4, 4)).sum(1)).square().mean()

    model, frozen, x = nn.Linear(64, 1), torch.randn(384, 8) / 4, torch.randn(256, 4, 8)
    budget = measured_peak(loss, model, x) // 2
    step = assert_trains_as_eager(loss, model, [(x,)] * 2, budget, 1e-4)
    assert f"slices of mm, _scaled_dot_product_{kind}" in lowwater.plan_of(step).graph_json
    assert_keeps_budget(step, model, x)


def dropped(layers, x):
    for layer in layers:
        x = torch.native_dropout(layer(x).tanh(), 0.3, True)[0]
    return x.square().mean()


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("compile", [False, True])
def test_a_repeat_of_fused_dropout_has_its_first_mask(compile):
    model, x = nn.ModuleList(nn.Linear(64, 64) for _ in range(8)), torch.randn(512, 64)
    step = assert_trains_as_eager(
        dropped, model, [(x,)] * 2, "min", 1e-5 * compile, compile=compile
    )
    assert assert_keeps_budget(step, model, x) < measured_peak(dropped, model, x) / 2
    assert ("run.draws[" if compile else "native_dropout") in lowwater.plan_of(step).source()


def test_fused_dropout_draws_whole_and_its_backward_is_cut():
    def step(x, up, down):
        hidden = torch.native_dropout(F.gelu(F.linear(x, up)), 0.3, True)[0]
        return (F.linear(hidden, down).square().mean(),)

    variant = checked_variants(step, weights((52, 4), (24, 4), (4, 24)))[0]
    assert sum("native_dropout" in call.kind for call in variant.forward) == 1
    assert sum("native_dropout" in call.kind for call in variant.backward) == 4
