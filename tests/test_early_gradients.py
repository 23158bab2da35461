"""A sliced head makes its gradients in its loss's pass, and a backward takes them if they match."""

import copy

import pytest
import torch
import torch.nn.functional as F
from test_splitting import assert_near
from torch import nn
from training import gradients

import lowwater

ROWS, WIDTH, WORDS = 512, 16, 1000
BUDGET = ROWS * WORDS * 4 // 2
X = torch.randn(2, ROWS // 2, WIDTH, generator=torch.Generator().manual_seed(0))
Y = torch.arange(ROWS).masked_fill(torch.arange(ROWS) % 7 == 0, -100)


def network(bias=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WORDS, bias))


def entropy(logits, y, **options):
    return F.cross_entropy(logits.view(-1, WORDS), y, **options)


def plain(model, x, y):
    return entropy(model(x), y)


def scaled_sum(model, x, y):
    return entropy(model(x), y, reduction="sum") / 37


def weighted(model, x, y):
    return 3 * entropy(model(x), y, weight=torch.linspace(1, 2, WORDS))


def capped(model, x, y):
    return entropy(torch.tanh(model(x) / 3) * 3, y)


def widened(model, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(x)
    return entropy(logits.float(), y)


def by_columns(model, x, y):
    return entropy(model[:2](x) @ model[2].weight.t().contiguous(), y)


def two_heads(model, x, y):
    return plain(model, x, y) - 0.25 * plain(model, x.flip(1), y)


def added_flops(loss, model, steps, tolerance=1e-5):
    """Those of each step, once its gradients are found to be eager's."""
    step, eager, added = lowwater.fit(loss, BUDGET), copy.deepcopy(model), []
    for _ in range(steps):
        values = step(model, X, Y), loss(eager, X, Y)
        for value in values:
            value.backward()
        for pair in (values, *zip(gradients(model), gradients(eager), strict=True)):
            assert_near(*pair, tolerance)
        plan = lowwater.plan_of(step)
        assert plan.split
        assert plan.measured_bytes <= BUDGET
        added.append(plan.extra_flops)
    return added


@pytest.mark.parametrize("loss", [plain, scaled_sum, weighted, capped, by_columns, two_heads])
def test_the_logits_are_made_once(loss):
    assert max(added_flops(loss, network(), 2)) < 0.02


def test_the_same_with_a_bias_and_under_autocast():
    assert max(added_flops(widened, network(bias=True), 2, 1e-2)) < 0.02


def smoothed(model, x, y):
    return entropy(model(x), y, label_smoothing=0.1)


def with_a_second_loss(model, x, y):
    logits = model(x)
    return entropy(logits, y) + logits.logsumexp(-1).square().mean()


def with_two_targets(model, x, y):
    scores = model(x).view(-1, WORDS).log_softmax(-1)
    return F.nll_loss(scores, y) + 2 * F.nll_loss(scores, y.flip(0))


def only_the_first_of_two(model, x, y):
    scores = model(x).view(-1, WORDS).log_softmax(-1)
    return [F.nll_loss(scores, y), F.nll_loss(scores, y.flip(0))][0]


def with_a_hook_on_its_node(model, x, y):
    logits = model(x)
    logits.grad_fn.register_prehook(lambda given: (given[0] * 2,))
    return entropy(logits, y)


@pytest.mark.parametrize(
    "loss",
    [
        smoothed,
        with_a_second_loss,
        with_two_targets,
        only_the_first_of_two,
        with_a_hook_on_its_node,
    ],
)
def test_another_backward_gets_its_own_gradients_and_ends_the_guessing(loss):
    first, second = added_flops(loss, network(), 2)
    assert second < first


def test_scores_that_outlive_the_backward_do_not_keep_the_gradients():
    def loss(model, x, y):
        kept.append(model(x).view(-1, WORDS).log_softmax(-1))
        return F.nll_loss(kept[-1], y)

    kept = []
    added_flops(loss, network(), 1)
    assert kept[0].cell.recorder.saved == 0


def test_a_frozen_head_has_only_its_inputs_gradient():
    model, eager, step = network(), network(), lowwater.fit(plain, BUDGET)
    model[2].requires_grad_(False)
    for run, trained in ((step, model), (plain, eager)):
        run(trained, X, Y).backward()
    assert_near(model[0].weight.grad, eager[0].weight.grad, 1e-5)
    assert lowwater.plan_of(step).extra_flops < 0.02


def test_each_backward_has_its_own_seed():
    ours = network(bias=True)
    theirs = copy.deepcopy(ours)
    for step, model in ((lowwater.fit(plain, BUDGET), ours), (plain, theirs)):
        for _ in range(3):
            loss = step(model, X, Y)
            loss.backward(torch.tensor(5.0), retain_graph=True, inputs=[model[0].weight])
            (-3 * loss).backward()
    for pair in zip(gradients(ours), gradients(theirs), strict=True):
        assert_near(*pair, 1e-5)
