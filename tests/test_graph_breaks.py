"""One budget covers a step that no tracer could take as one graph."""

import dataclasses

import pytest
import torch
from meter import peak_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint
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

X = torch.randn(2048, 64, generator=torch.Generator().manual_seed(0))


def stages(count=4):
    torch.manual_seed(0)
    return nn.ModuleList(mlp(depth=4, dropout=0.1) for _ in range(count))


def one_break(model, x):
    x = model[1](model[0](x))
    torch._dynamo.graph_break()
    return model[3](model[2](x)).square().mean()


def break_in_a_loop(model, x):
    for stage in model:
        x = x + stage(x)
        if x.isnan().any():
            raise ValueError
    return x.square().mean()


@torch.compiler.disable
def eager_code(x):
    wide = x.repeat(1, 2).tanh()
    return nn.functional.dropout(wide[:, :64] * wide[:, 64:].sigmoid(), 0.1)


def eager_between(model, x):
    return model[3](model[2](eager_code(model[1](model[0](x))))).square().mean()


def data_dependent_shape(model, x):
    hidden = model[1](model[0](x))
    return model[3](model[2](hidden[x[:, 0] > 0])).square().mean()


def tied_across_the_break(model, x):
    x = model[1](model[0](x))
    scale = x.abs().max().item()
    return model[2](model[3](model[0](x * scale))).square().mean()


@torch.compiler.disable
def overwrite(x, y):
    return x.mul_(2).add_(y)


def input_changed_after_its_graph(model, x):
    hidden = model[1](model[0](x))
    torch._dynamo.graph_break()
    return overwrite(hidden, model[3](model[2](hidden + 1))).square().mean()


def changed_in_the_next_graph(model, x):
    hidden = model[1](model[0](x))
    torch._dynamo.graph_break()
    return model[3](model[2](hidden.relu_())).square().mean()


def read_by_one_graph_and_changed_by_the_next(model, x):
    hidden = model[1](model[0](x))
    torch._dynamo.graph_break()
    side = (hidden + 1).sin()
    torch._dynamo.graph_break()
    return model[3](model[2](hidden.relu_() + side)).square().mean()


STEPS = [
    read_by_one_graph_and_changed_by_the_next,
    one_break,
    break_in_a_loop,
    eager_between,
    data_dependent_shape,
    tied_across_the_break,
    input_changed_after_its_graph,
    changed_in_the_next_graph,
]


@pytest.mark.parametrize("loss", STEPS)
def test_the_budget_holds_from_the_first_step(loss):
    model = stages()
    budget = measured_peak(loss, model, X) * 2 // 5
    assert_trains_as_eager(loss, model, [(X,)] * 3, budget, exact=True)
    step = lowwater.fit(loss, budget, exact=True)
    for _ in range(3):
        assert_keeps_budget(step, model, X)


@pytest.mark.parametrize("loss", STEPS)
@pytest.mark.usefixtures("uncompiled")
def test_so_it_does_with_each_graph_fused(loss):
    model = stages()
    budget = measured_peak(loss, model, X) * 2 // 5
    assert_trains_as_eager(loss, model, [(X,)] * 3, budget, 1e-4, exact=True, compile=True)
    step = lowwater.fit(loss, budget, exact=True, compile=True)
    for _ in range(3):
        assert_keeps_budget(step, model, X)
    plan = lowwater.plan_of(step)
    assert plan.graphs > 1
    assert "fused." in plan.graph_json


def test_with_room_to_spare_later_steps_recompute_nothing():
    model, step = stages(), lowwater.fit(one_break, "1GiB")
    for _ in range(2):
        assert_keeps_budget(step, model, X)
    assert lowwater.plan_of(step).extra_cost == 0


@pytest.mark.parametrize("loss", [one_break, eager_between])
def test_a_budget_too_low_names_the_line_and_what_works(loss):
    model = stages()
    with pytest.raises(lowwater.BudgetError, match=r"test_graph_breaks\.py:\d+") as caught:
        lowwater.fit(loss, "1KiB")(model, X)
    step = lowwater.fit(loss, caught.value.least_bytes)
    for _ in range(2):
        assert_keeps_budget(step, model, X)


def branching(model, x):
    hidden = model[1](model[0](x))
    if x[0, 0] > 0:
        hidden = model[2](eager_code(hidden))
    return model[3](hidden).square().mean()


def test_a_step_that_takes_another_path_still_fits():
    short, long = X.clone(), X.clone()
    short[0, 0], long[0, 0] = -1, 1
    model, data = stages(), [(x,) for x in (short, short, long, long, short, long)]
    assert_trains_as_eager(branching, model, data, "9MiB", exact=True)
    step = lowwater.fit(branching, "9MiB", exact=True)
    for (x,) in data:
        assert_keeps_budget(step, model, x)


def test_sizes_may_change_too():
    model, data = stages(), [(X[:rows],) for rows in (1024, 1024, 700, 2048, 1500, 2048, 1)]
    assert_trains_as_eager(one_break, model, data, "6MiB", exact=True)
    step = lowwater.fit(one_break, "6MiB", exact=True)
    for (x,) in data:
        assert_keeps_budget(step, model, x)


@pytest.mark.usefixtures("uncompiled")
def test_more_layers_than_dynamo_would_recompile_for():
    class Layer(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index, self.inner = index, mlp(depth=2)

        def forward(self, x):
            return self.inner(x) + self.index

    def loss(model, x):
        for layer in model:
            x = layer(x)
            torch._dynamo.graph_break()
        return x.mean()

    model, step = (
        nn.ModuleList(Layer(index) for index in range(10)),
        lowwater.fit(loss, "min", compile=True),
    )
    assert_keeps_budget(step, model, X)
    assert lowwater.plan_of(step).graphs == 10


@pytest.mark.parametrize("layer", [lambda: nn.LSTM(64, 64), lambda: nn.GRU(64, 64)])
def test_recurrent_layers(layer):
    def loss(model, x):
        return model[2](model[1](model[0](x).view(8, -1, 64))[0]).square().mean()

    model = nn.ModuleList([mlp(), layer(), mlp()])
    step = assert_trains_as_eager(loss, model, [(X,)] * 2)
    assert assert_keeps_budget(step, model, X) < measured_peak(loss, model, X)


def test_a_fused_recurrent_kernel_called_directly():
    def loss(model, x):
        state = [x.new_zeros(1, 4, 8)] * 2
        settings = True, 1, 0.0, True, False, False
        return torch.lstm(x, state, list(model.parameters()), *settings)[0].square().mean()

    model, x = nn.LSTM(8, 8), torch.randn(5, 4, 8)
    assert_keeps_budget(assert_trains_as_eager(loss, model, [(x,)] * 2), model, x)


def test_a_gradient_passed_on_to_eager_code_is_not_kept():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cells, self.head = nn.LSTM(64, 64, 2), nn.Linear(64, 32)

        def forward(self, x):
            return self.head(self.cells(x)[0])

    assert_keeps_budget(lowwater.fit(mean_square, "min"), Recurrent(), X.view(64, 32, 64))


@dataclasses.dataclass
class Losses:
    total: torch.Tensor


@pytest.mark.parametrize("is_returned", [True, False])
def test_a_loss_in_an_object_or_left_on_the_model_is_counted(is_returned):
    def loss(model, ids):
        model.left = torch.compiler.disable(model.forward)(ids).square().mean()
        return Losses(model.left) if is_returned else None

    model, step = nn.Embedding(20_000, 64), lowwater.fit(loss, "min")
    step(model, torch.arange(8))
    assert lowwater.plan_of(step).peak_bytes > model.weight.nbytes


def test_a_reentrant_checkpoint_keeps_the_peak_that_it_has_alone():
    def loss(model, x):
        for stage in model:
            x = checkpoint(stage, x, use_reentrant=True)
        return x.square().mean()

    model, x = stages(), X.clone().requires_grad_()
    x.grad = torch.zeros_like(x)
    budget = int(1.02 * measured_peak(loss, model, x))
    assert_keeps_budget(assert_trains_as_eager(loss, model, [(x,)] * 3, budget), model, x)


def test_sparse_gradients_are_eagers():
    def loss(model, ids):
        return model(ids).square().mean()

    model, ids = nn.Sequential(nn.Embedding(100, 64, sparse=True), mlp()), torch.arange(50)
    loss(model, ids).backward()
    expected, model[0].weight.grad = model[0].weight.grad, None
    lowwater.fit(loss, "1GiB")(model, ids).backward()
    assert model[0].weight.grad.is_sparse
    assert torch.equal(model[0].weight.grad.to_dense(), expected.to_dense())


def test_a_backward_inside_the_step_is_within_the_budget():
    def whole_iteration(model, x):
        model(x).sum().backward()

    model, eager, step = mlp(), mlp(), lowwater.fit(whole_iteration, "3MiB")
    for _ in range(3):
        whole_iteration(eager, X)
        assert peak_bytes(lambda: step(model, X)) <= (3 << 20) + sum(
            p.nbytes for p in model.parameters()
        )
    assert_same(gradients(model), gradients(eager))
