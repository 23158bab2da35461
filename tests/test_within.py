"""`within` gives one budget to several forwards and backwards."""

import pytest
import torch
import torch.nn.functional as F
from meter import peak_bytes
from torch import nn
from training import assert_same, gradients, mean_square, mlp

import lowwater

X = torch.randn(2048, 64, generator=torch.Generator().manual_seed(0))


def preference(models, _optimizers):
    policy, reference = models
    with torch.no_grad():
        baseline = reference(X).mean(1) - reference(-X).mean(1)
    F.softplus(policy(X).mean(1) - policy(-X).mean(1) - baseline).mean().backward()


def adversaries(models, optimizers):
    (maker, judge), (make, judging) = models, optimizers
    fake = maker(X)
    loss = judge(fake.detach()).mean() - judge(X).mean()
    loss.backward()
    judging.step()
    (-judge(fake).mean()).backward()
    make.step()


def accumulation(models, optimizers):
    for part in (X, -X, X[:1500]):
        mean_square(models[0], part).backward()
    optimizers[0].step()


def closure(models, optimizers):
    optimizers[0].step(lambda: mean_square(models[0], X).backward())


def train(iteration, around):
    models = nn.ModuleList([mlp(8, dropout=0.1), mlp(8)])
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    for weight in models.parameters():
        weight.grad = torch.zeros_like(weight)

    def step():
        with around():
            iteration(models, optimizers)

    return max(peak_bytes(step) for _ in range(4)), [*gradients(models), *models.parameters()]


@pytest.mark.parametrize("iteration", [preference, adversaries, accumulation, closure])
def test_it_is_bitwise_eagers_and_within_one_budget(iteration):
    eager, expected = train(iteration, torch.enable_grad)
    runs = []

    def around():
        runs.append(lowwater.within(eager // 3))
        return runs[-1]

    peak, found = train(iteration, around)
    assert_same(found, expected)
    plan = lowwater.plan_of(runs[-1])
    assert plan.measured_bytes <= peak <= plan.budget_bytes == eager // 3
    assert plan.extra_flops > 0


def test_it_refuses_before_any_gradient_is_written():
    model = mlp()
    with (
        pytest.raises(lowwater.BudgetError, match=r"\.py:\d+") as caught,
        lowwater.within("1.6MiB"),
    ):
        mean_square(model, X).backward()
    assert all(gradient is None for gradient in gradients(model))
    with lowwater.within(caught.value.least_bytes):
        mean_square(model, X).backward()


def test_the_backward_may_follow_the_block():
    def step():
        with lowwater.within("3MiB"):
            loss = mean_square(model, X)
        loss.backward()

    model, eager = mlp(), mlp()
    step()
    assert peak_bytes(step) <= 3 << 20
    for _ in range(2):
        mean_square(eager, X).backward()
    assert_same(gradients(model), gradients(eager))


def test_an_optimizers_state_is_outside_it():
    model = mlp(depth=8, width=256)
    optimizer = torch.optim.Adam(model.parameters())
    with lowwater.within("1MiB") as run:
        for _ in range(3):
            optimizer.zero_grad()
            mean_square(model, torch.ones(16, 256)).backward()
            optimizer.step()
    assert lowwater.plan_of(run).measured_bytes < 1 << 20


def test_a_fitted_module_that_is_bypassed_says_so_once():
    model = lowwater.fit(mlp(), "1KiB")
    with pytest.warns(UserWarning, match=r"fit\(trainer.*within") as caught:
        for _ in range(2):
            model[:6](X).sum().backward()
    assert len(caught) == 1


def test_a_smaller_batch_in_a_block_gets_the_larger_ones_share():
    model, x = mlp(depth=8), torch.randn(2048, 64)
    with lowwater.within("40%", exact=True) as run:
        for batch in (x, x[:500]):
            mean_square(model, batch).backward()
    plan = lowwater.plan_of(run)
    assert plan.measured_bytes <= plan.budget_bytes <= 0.41 * plan.plain_peak_bytes


def test_a_backward_after_the_block_counts_from_its_first_node():
    def step():
        with lowwater.within("min") as run:
            loss = model(X)[:, ::2].sum()  # No node saves anything until a wide gradient is made.
        loss.backward()
        runs.append(run)

    model, runs = mlp(), []
    step()
    assert abs(peak_bytes(step) - lowwater.plan_of(runs[-1]).measured_bytes) < 1024
