"""Whatever is done with a fitted step's outputs behaves as in eager."""

import copy
import gc
import weakref

import pytest
import torch
from meter import peak_bytes
from torch import nn
from training import (
    assert_keeps_budget,
    assert_same,
    assert_trains_as_eager,
    gradients,
    mean_square,
    measured_peak,
    mlp,
)

import lowwater

X = torch.randn(512, 64, generator=torch.Generator().manual_seed(0))


def broken_mean_square(model, x):
    hidden = model[:9](x)
    torch._dynamo.graph_break()
    return model[9:](hidden).square().mean()


@pytest.fixture(params=[mean_square, broken_mean_square], ids=["whole", "broken"])
def loss(request):
    return request.param


def compare(loss, scenario, model=None, budget="min"):
    """`scenario(step, model)` gives the same tensors, fitted or not. Returns the fitted step."""
    step, seen = lowwater.fit(loss, budget), []
    for run in (step, loss):
        trained = copy.deepcopy(model) if model else mlp(dropout=0.2)
        torch.manual_seed(0)
        seen.append([t for _ in range(2) for t in [*(scenario(run, trained) or ())]])
        seen[-1] += [*gradients(trained), *trained.parameters(), *trained.buffers()]
    assert_same(*seen)
    return step


def test_gradients_accumulate_and_reach_the_input(loss):
    def scenario(step, model):
        x = X.clone().requires_grad_()
        (step(model, x) / 3).backward()
        (step(model, x * 2) / 3).backward()
        return [x.grad]

    compare(loss, scenario)


def test_autograd_grad_of_some_weights_leaves_the_rest_alone(loss):
    compare(loss, lambda step, m: torch.autograd.grad(step(m, X), [m[12].weight, m[6].bias]))


def test_hooks_see_and_change_each_gradient(loss):
    def scenario(step, model):
        seen = {}
        hooks = [
            p.register_hook(lambda g, name=name: seen.setdefault(name, g.clone()) * 2)
            for name, p in model.named_parameters()
        ]
        step(model, X).backward()
        for hook in hooks:
            hook.remove()
        return [seen[name] for name in sorted(seen)]

    compare(loss, scenario)


def test_an_optimizer_stepped_in_gradient_hooks(loss):
    def descend(p):
        with torch.no_grad():
            p.sub_(p.grad, alpha=50)
        p.grad = None

    def scenario(step, model):
        hooks = [p.register_post_accumulate_grad_hook(descend) for p in model.parameters()]
        step(model, X).backward()
        for hook in hooks:
            hook.remove()

    compare(loss, scenario)


def test_weight_gradients_leave_before_the_backward_ends():
    model, x = mlp(depth=16, width=256), torch.randn(4, 256)
    step = lowwater.fit(mean_square, "min")
    step(model, x).backward()
    assert peak_bytes(lambda: step(model, x).backward()) < 2 * model[0].weight.nbytes


def test_a_tied_weights_gradients_are_added_in_place():
    def tied(model, ids):
        return nn.functional.linear(model(ids).tanh(), model.weight).square().mean()

    model, ids = nn.Embedding(4096, 256), torch.arange(4)
    budget = int(2.1 * model.weight.nbytes)
    step = assert_trains_as_eager(tied, model, [(ids,)] * 3, budget, exact=True)
    assert assert_keeps_budget(step, model, ids) < measured_peak(tied, model, ids)


def test_clipping_and_a_gradient_scaler(loss):
    def scenario(step, model):
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        scaler.scale(step(model, X)).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
        scaler.step(optimizer)
        scaler.update()
        return [norm]

    compare(loss, scenario)


def test_two_forwards_before_one_backward(loss):
    model = mlp(dropout=0.2)
    model[1] = nn.BatchNorm1d(64)
    compare(loss, lambda step, m: (step(m, X) + step(m, X + 1)).backward(), model)


def test_a_retained_graph_runs_twice(loss):
    def scenario(step, model):
        value = step(model, X)
        value.backward(retain_graph=True)
        (value * 2).backward()

    compare(loss, scenario)


def test_a_second_backward_raises_unless_retained(loss):
    value = lowwater.fit(loss, "min")(mlp(dropout=0.2), X)
    value.backward()
    with pytest.raises(RuntimeError, match="second time"):
        value.backward()


def test_a_second_derivative(loss):
    def scenario(step, model):
        (slope,) = torch.autograd.grad(step(model, X), model[0].weight, create_graph=True)
        slope.square().sum().backward()
        return [slope]

    compare(loss, scenario)


@pytest.mark.usefixtures("uncompiled")
def test_a_second_derivative_of_a_compiled_step_names_the_line():
    model, step = mlp(dropout=0.2), lowwater.fit(mean_square, "min", compile=True)
    with pytest.raises(lowwater.CaptureError, match=r"test_autograd\.py:\d+.*second derivative"):
        torch.autograd.grad(step(model, X), model[0].weight, create_graph=True)


@pytest.mark.parametrize("budget", ["min", "100%"])
@pytest.mark.parametrize("victim", ["weight", "input"])
def test_a_change_before_the_backward_raises(loss, victim, budget):
    for step in (loss, lowwater.fit(loss, budget)):
        model, x = mlp(dropout=0.2), X.clone()
        value = step(model, x)
        with torch.no_grad():
            (model[6].weight if victim == "weight" else x).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.backward()


def test_a_buffer_that_eager_does_not_save_may_change_before_the_backward():
    def shifted(model, x):
        return model(x + model.shift).square().mean()

    def scenario(step, model):
        value = step(model, X)
        model.shift.add_(1)
        value.backward()

    model = mlp()
    model.register_buffer("shift", torch.ones(64))
    compare(shifted, scenario, model)


def heads(model, x):
    hidden = model[:12](x)
    left, right = model[12](hidden), model[15](hidden)
    return left.square().mean(), right, right.abs().mean(), hidden.argmax(1)


def broken_heads(model, x):
    hidden = model[:12](x)
    right = model[15](hidden)
    torch._dynamo.graph_break()
    return model[12](hidden).square().mean(), right, right.abs().mean(), hidden.argmax(1)


@pytest.mark.parametrize("outputs", [heads, broken_heads])
@pytest.mark.parametrize("chosen", [[0], [1], [0, 1], [0, 2]], ids=str)
def test_unused_outputs_give_no_gradient(outputs, chosen):
    def scenario(step, model):
        results = step(model, X)
        assert not results[3].requires_grad
        sum((results[index] * 2).sum() for index in chosen).backward()

    compare(outputs, scenario, budget="1GiB")


def test_losses_that_share_nothing_have_a_backward_each():
    def two(model, x):
        return model[:6](x).square().mean(), model[6:](x).square().mean()

    def scenario(step, model):
        for value in step(model, X):
            value.backward()

    compare(two, scenario)


def test_an_auxiliary_loss_does_not_hide_the_head():
    def outputs(model, x):
        hidden = model[:9](x)
        return model[9:](hidden), hidden.abs().mean()

    def scenario(step, model):
        logits, auxiliary = step(model, X)
        (logits.square().mean() + auxiliary).backward()

    with pytest.raises(lowwater.BudgetError) as caught:
        lowwater.fit(outputs, 1, exact=True)(mlp(dropout=0.2), X)
    compare(outputs, scenario, budget=caught.value.least_bytes)


def test_the_parts_of_a_loss_do_not_keep_the_batch():
    def parts(model, x):
        y = model(x)
        first, second = y.square().mean(), y.abs().mean()
        return first + second, first, second

    step, model = lowwater.fit(parts, "min"), mlp()
    step(model, X)[0].backward()
    x = X.clone()
    storage, losses = weakref.ref(x.untyped_storage()), step(model, x)
    del x
    losses[0].backward()
    assert storage() is None


def test_an_output_may_be_changed_in_place():
    def scenario(step, model):
        step(model, X).mul_(3).square().sum().backward()

    compare(lambda model, x: model(x), scenario)


def test_an_input_that_the_step_changes_keeps_its_history():
    def rectifying(model, x):
        return model(x.relu_()).square().mean()

    def scenario(step, model):
        leaf = X.clone().requires_grad_()
        x = leaf * 2
        (step(model, x) + x.sum()).backward()
        return [x, leaf.grad]

    compare(rectifying, scenario)


def test_weights_with_one_gradient_do_not_share_their_grad():
    model = nn.ParameterList(torch.ones(512, 64) for _ in range(3))
    step = lowwater.fit(lambda m, x: (x + m[0] + m[1] + m[2]).sin().sum(), "min")
    step(model, X).backward()
    assert len({p.grad.data_ptr() for p in model}) == 3


def test_an_exception_in_the_backward_leaves_the_next_step_right(loss):
    def fail(_):
        raise ZeroDivisionError

    def scenario(step, model):
        hook = model[9].weight.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            step(model, X).backward()
        hook.remove()
        model.zero_grad()
        step(model, X).backward()

    compare(loss, scenario)


def test_an_exception_in_the_forward_leaves_the_next_step_right():
    def classify(model, x, y):
        return nn.functional.cross_entropy(model(x), y)

    def scenario(step, model):
        with pytest.raises(IndexError):
            step(model, X, torch.full((512,), 64))
        step(model, X, torch.full((512,), 3)).backward()

    compare(classify, scenario)


@pytest.mark.parametrize("backward", [True, False])
def test_nothing_outlives_the_step_or_waits_for_the_collector(loss, backward):
    model, step = mlp(dropout=0.2), lowwater.fit(loss, "min")
    step(model, X).backward()
    gc.disable()
    try:
        x = X.clone()
        storage = weakref.ref(x.untyped_storage())
        value = step(model, x)
        del x
        if backward:
            value.backward()
        else:
            del value
        assert storage() is None
    finally:
        gc.enable()
