"""`fit`'s arguments, errors and plans, and what it does to a module."""

import copy
import inspect
import io
import json
import pickle
import subprocess
import sys
from types import MethodType

import pytest
import torch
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

X = torch.randn(2048, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(5_000_000, 5_000_000), (5e6, 5_000_000), ("4MiB", 4 << 20), (" 4.5 mb ", 4_500_000)],
)
def test_the_prediction_is_tight_and_within_the_budget(budget, expected):
    model, step = mlp(depth=12), lowwater.fit(mean_square, budget)
    measured = assert_keeps_budget(step, model, X)
    plan = lowwater.plan_of(step)
    assert plan.budget_bytes == expected
    assert plan.floor_bytes < 0.99 * plan.peak_bytes <= measured
    assert 0 < plan.extra_flops < 1 / 3


def test_a_percentage_is_of_the_peak_with_nothing_recomputed():
    model = mlp(depth=12)
    eager = measured_peak(mean_square, model, X)
    half, full = lowwater.fit(mean_square, "50%"), lowwater.fit(mean_square, "100%")
    assert assert_keeps_budget(half, model, X) <= eager / 2
    assert assert_keeps_budget(full, model, X) > eager * 0.8
    assert lowwater.plan_of(full).extra_cost == 0


def test_with_no_budget_it_stays_within_one_extra_forward():
    model = mlp(depth=12)
    default, least = lowwater.fit(mean_square), lowwater.fit(mean_square, "min")
    assert assert_keeps_budget(least, model, X) <= assert_keeps_budget(default, model, X)
    assert lowwater.plan_of(default).extra_flops <= 12 / 35 + 1e-6
    assert lowwater.plan_of(default).peak_bytes < lowwater.plan_of(default).plain_peak_bytes / 2


@pytest.mark.parametrize("exact", [True, False])
def test_a_budget_too_low_says_what_works_before_any_work(exact):
    model = nn.Sequential(nn.BatchNorm1d(64), mlp(dropout=0.5))
    state = torch.get_rng_state()
    with pytest.raises(lowwater.BudgetError, match=r"set by .* in 1\.\d+ \(.*\.py:\d+\)") as caught:
        lowwater.fit(mean_square, "1KiB", exact=exact)(model, X)
    assert model[0].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())
    least = caught.value.least_bytes
    assert str(least) in str(caught.value)
    assert_keeps_budget(lowwater.fit(mean_square, least, exact=exact), model, X)


@pytest.mark.parametrize("budget", ["", "lots", "-1GiB", "0%", "nan%", -1, 0.5, float("inf")])
def test_a_senseless_budget_is_refused_at_once(budget):
    with pytest.raises(ValueError, match="budget"):
        lowwater.fit(mean_square, budget)


def test_other_misuse_is_named():
    with pytest.raises(TypeError, match="budget is a bool"):
        lowwater.fit(mean_square, True)
    with pytest.raises(TypeError, match="not its class"):
        lowwater.fit(nn.Tanh)
    with pytest.raises(ValueError, match="strategy"):
        lowwater.fit(mean_square, strategy="best")
    with pytest.raises(TypeError, match=r"lowwater\.fit returned"):
        lowwater.plan_of(mean_square)
    with pytest.raises(ValueError, match="no plan yet"):
        lowwater.plan_of(lowwater.fit(mean_square))


def test_the_checkpoint_strategy_lists_its_tensors_and_modules():
    model = mlp(depth=12, dropout=0.1)
    step = assert_trains_as_eager(mean_square, model, [(X,)] * 2, None, strategy="checkpoints")
    assert assert_keeps_budget(step, model, X) < measured_peak(mean_square, model, X) / 2
    kept = [c for c in lowwater.plan_of(step).checkpoints if c.module and c.bytes == X.nbytes]
    assert len(kept) >= 2
    assert {c.module for c in kept} <= dict(model.named_modules()).keys()


def test_the_command_proves_a_saved_plan(tmp_path):
    step = lowwater.fit(mean_square, "50%")
    step(mlp(), X)
    plan = lowwater.plan_of(step)
    plan.save(tmp_path / "plan.json")
    plan.save_graph(tmp_path / "graph.json")
    command = [sys.executable, "-m", "lowwater", "check", "graph.json", "--plan", "plan.json"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (
        json.loads((tmp_path / "plan.json").read_text())["ranks"][0]["peak_bytes"]
        == plan.peak_bytes
    )


def test_planning_is_silent_off_a_terminal(capfd):
    lowwater.fit(mean_square, "min")(mlp(depth=5, width=48), X[:, :48]).backward()
    assert capfd.readouterr() == ("", "")


def test_a_module_keeps_its_class_keys_and_modes():
    eager = mlp(dropout=0.5)
    model = lowwater.fit(copy.deepcopy(eager), "min")
    assert type(model) is nn.Sequential
    assert list(model.state_dict()) == list(eager.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert not torch.equal(model(X), model(X))
    model.eval()
    assert torch.equal(model(X), eager.eval()(X))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not model(X).requires_grad


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_its_own_weights_and_the_same_budget(duplicate):
    model = lowwater.fit(mlp(), "4MiB")
    model(X).sum().backward()
    before = [g.clone() for g in gradients(model)]
    twin = duplicate(model)
    twin.zero_grad()
    twin(X).sum().backward()
    assert_same(gradients(twin), before)
    assert_same(gradients(model), before)
    assert lowwater.plan_of(twin).budget_bytes == 4 << 20


def doubled(module, x):
    return nn.Sequential.forward(module, x) * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_keeps_a_forward_that_was_replaced(duplicate):
    model = mlp(depth=1)
    model.forward = MethodType(doubled, model)
    assert torch.equal(model(X), duplicate(lowwater.fit(model))(X))


@lowwater.fit
def decorated(model, x):
    return mean_square(model, x)


def test_a_decorated_function_pickles():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


@pytest.mark.parametrize(
    "export",
    [
        lambda model: torch.export.export(model, (X,)).module(),
        lambda model: torch.export.export(model, (X,), strict=True).module(),
        lambda model: torch.fx.symbolic_trace(nn.Sequential(model)),
    ],
)
def test_a_fitted_module_exports_as_its_plain_self(export):
    exported = export(lowwater.fit(mlp(depth=1), "1KiB"))
    assert torch.equal(exported(X), mlp(depth=1)(X))


def under_a_hook_that_breaks(model):
    with model[1].register_forward_hook(lambda *_: print(end="")):
        model(X)


def under_vmap(model):
    assert torch.equal(torch.vmap(model)(X[None]), torch.vmap(mlp(depth=3))(X[None]))


@pytest.mark.parametrize("call", [under_a_hook_that_breaks, under_vmap])
def test_a_call_that_cannot_be_one_graph_leaves_later_plans_alone(call):
    model = lowwater.fit(mlp(depth=3), "1GiB")
    model(X)
    before = lowwater.plan_of(model)
    call(model)
    for later in (model, lowwater.fit(mlp(depth=3), "1GiB")):
        later(X)
        assert lowwater.plan_of(later).graph_json == before.graph_json


def test_an_error_in_a_model_of_torchs_own_layers_names_the_callers_line():
    with pytest.raises(lowwater.BudgetError, match=r"test_fit\.py:\d+"):
        lowwater.fit(nn.Sequential(mlp(depth=2), nn.Linear(64, 1)), 1, exact=True)(X)


def test_without_torch_the_error_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import lowwater; lowwater.fit"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "lowwater[torch]" in ended.stderr


def test_plan_of_looks_inside_a_wrapper():
    model = lowwater.fit(mlp(), "4MiB")
    model(X)
    assert lowwater.plan_of(nn.Sequential(nn.Sequential(model))) is lowwater.plan_of(model)
    with pytest.raises(TypeError, match="holds 2"):
        lowwater.plan_of(nn.Sequential(model, lowwater.fit(mlp())))


def test_a_compiled_loop_around_the_step_leaves_it_alone():
    model, eager, traced = lowwater.fit(mlp(), "4MiB"), mlp(), []

    def backend(graph, _examples):
        traced.extend(node.stack_trace or "" for node in graph.graph.nodes)
        return graph

    torch.compile(lambda: mean_square(model, X).backward(), backend=backend)()
    mean_square(eager, X).backward()
    assert_same(gradients(model), gradients(eager))
    assert traced
    assert lowwater.plan_of(model).measured_bytes <= 4 << 20
    assert not any("run.py" in stack or "staged.py" in stack for stack in traced)


def test_fitting_again_replaces_the_budget():
    model = lowwater.fit(lowwater.fit(mlp(), "1KiB"), "4MiB")
    model(X)
    assert lowwater.plan_of(model).budget_bytes == 4 << 20


def test_the_outer_of_two_budgets_holds():
    model = lowwater.fit(mlp(), "1GiB")
    step = lowwater.fit(mean_square, "4MiB")
    assert assert_keeps_budget(step, model, X) <= 4 << 20


def test_fit_decorates_a_method():
    class Task:
        model = mlp()

        @lowwater.fit
        def loss(self, x):
            return mean_square(self.model, x)

    assert Task().loss(X) == mean_square(Task.model, X)
    assert lowwater.plan_of(Task().loss).extra_flops > 0


def test_changes_to_the_model_between_steps_are_seen():
    model, step = mlp(), lowwater.fit(mean_square, "min")
    step(model, X)
    model[3].register_forward_hook(lambda _module, _args, output: output * 2)
    assert step(model, X) == mean_square(model, X)
    model[0].requires_grad_(False)
    step(model, X).backward()
    assert model[0].weight.grad is None


@pytest.mark.parametrize(("has_attention", "exact"), [(True, True), (False, True), (False, False)])
def test_the_least_budget_works_to_the_byte(has_attention, exact):
    def block():
        if has_attention:
            return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.SiLU())

    model = nn.Sequential(*(block() for _ in range(3)))
    x = torch.randn(4, 64, 32) if has_attention else torch.randn(2048, 32)
    with pytest.raises(lowwater.BudgetError) as caught:
        lowwater.fit(mean_square, 20_000, exact=exact)(model, x)
    least = caught.value.least_bytes
    assert least <= measured_peak(lowwater.fit(mean_square, "min"), model, x) * 1.01
    step = lowwater.fit(mean_square, least, exact=exact)
    for _ in range(3):
        assert measured_peak(step, model, x) <= least
