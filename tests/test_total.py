"""`total=`: a whole job within one figure, with eager's weights."""

import copy
import io
import os
from functools import partial

import pytest
import torch
from meter import peak_bytes
from safetensors.torch import save
from test_offloading import MIB, files_of_at_most, late, on_linux, open_files
from torch import nn, optim
from training import assert_same, gradients, mean_square, mlp

import lowwater
from lowwater.torch.running.far_tensor import FarTensor

__all__ = ["late"]
ADAM = partial(optim.AdamW, lr=1e-3)


def wide(depth=8):
    """Each layer has 1 MiB of weights."""
    return mlp(depth, 512, dropout=0.1)


def train(step, model, optimizer, steps=3, first=0, rows=32, accumulation=2):
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    seen = []
    for number in range(first, first + steps):
        torch.manual_seed(number)
        optimizer.zero_grad()
        for _ in range(accumulation):
            loss = step(model, torch.randn(rows, 512))
            loss.backward()
        seen += [loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.001)]
        optimizer.step()
        schedule.step()
    return seen


def everything(model, optimizer):
    state = optimizer.state_dict()["state"]
    held = (t for one in state.values() for t in one.values() if isinstance(t, torch.Tensor))
    return [*model.state_dict().values(), *gradients(model), *held]


def far_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, FarTensor))


def assert_job_as_eager(make_model, make_optimizer, total, loss=mean_square, **options):
    """The meter sees the job from before its model is made."""
    eager = make_model()
    eagers = make_optimizer(eager.parameters())
    expected, made = train(loss, eager, eagers), []

    def run():
        model = make_model()
        optimizer = make_optimizer(model.parameters())
        step = lowwater.fit(loss, total=total, optimizer=optimizer, **options)
        made.extend([step, model, optimizer, train(step, model, optimizer)])

    peak = peak_bytes(run)
    step, model, optimizer, seen = made
    assert_same([*seen, *everything(model, optimizer)], [*expected, *everything(eager, eagers)])
    return step, model, optimizer, peak


def test_alone_it_leaves_the_step_what_the_rest_does_not_take():
    step, model, optimizer, peak = assert_job_as_eager(wide, ADAM, 36 * MIB)
    plan = lowwater.plan_of(step)
    assert 3 * MIB < plan.budget_bytes < 4 * MIB
    assert peak <= 36 * MIB
    assert plan.offloaded_bytes == far_bytes(everything(model, optimizer)) == 0


@pytest.mark.parametrize(
    ("total", "weights_far", "far"), [(200, 0, 0), (31, 0, 6), (14, 0, 23), (9, 2, 26)]
)
def test_as_much_lives_far_as_is_needed(tmp_path, total, weights_far, far):
    step, model, optimizer, peak = assert_job_as_eager(wide, ADAM, total * MIB, offload=tmp_path)
    assert peak <= total * MIB
    assert far_bytes(model.parameters()) // MIB in range(weights_far, 2 * weights_far + 2)
    assert far_bytes(everything(model, optimizer)) // MIB in range(far, far + 4)
    plan = lowwater.plan_of(step)
    assert plan.offloaded_bytes == far_bytes(everything(model, optimizer))
    assert f"total {total}.0 MiB: trained weights 8.0 MiB" in str(plan)


def test_transfers_that_are_delayed_at_random_give_the_same_weights(tmp_path, late):
    assert_job_as_eager(partial(wide, 5), ADAM, 6 * MIB, offload=tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
        partial(optim.AdamW, fused=True, amsgrad=True),
        optim.Adafactor,
        optim.NAdam,
        optim.Adagrad,
    ],
)
def test_other_optimizers(tmp_path, make):
    _, model, *_ = assert_job_as_eager(partial(wide, 4), make, 9 * MIB, offload=tmp_path)
    assert far_bytes(gradients(model))


class Tied(nn.Module):
    """Its one large weight takes 8 MiB, and with its gradient and state 32."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(4096, 512)

    def forward(self, x):
        return nn.functional.linear(self.words(x.argmax(1)), self.words.weight)


def test_a_weight_that_is_too_large_to_step_whole_is_stepped_in_slices(tmp_path):
    *_, peak = assert_job_as_eager(Tied, ADAM, 36 * MIB, offload=tmp_path)
    assert peak <= 36 * MIB


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(512, 512).requires_grad_(False)
        self.down, self.up = nn.Linear(512, 4), nn.Linear(4, 512)

    def forward(self, x):
        return (self.frozen(x) + self.up(self.down(x))).tanh()


def adapted():
    torch.manual_seed(0)
    return nn.Sequential(*(Adapted() for _ in range(12)))


@pytest.mark.parametrize("compile", [False, True])
def test_frozen_weights_are_streamed_and_stay_usable(tmp_path, compile):
    options = {"offload": tmp_path, "compile": compile}
    step, model, optimizer, _ = assert_job_as_eager(adapted, ADAM, 8 * MIB, **options)
    assert 5 * MIB <= far_bytes(model.parameters()) < 12 * MIB
    near = sum(w.nbytes for w in model.parameters()) - far_bytes(model.parameters())
    assert near + peak_bytes(lambda: train(step, model, optimizer, 1)) <= 8 * MIB

    twin, x = copy.deepcopy(model), torch.randn(3, 512)
    assert not far_bytes(twin.parameters())
    with torch.inference_mode():
        assert torch.equal(model(x), twin(x))
    assert save(model.state_dict()) == save(twin.state_dict())
    for m in (model, twin):
        m[0].frozen.weight.data[:7].mul_(2)
        m[1].frozen.weight.data = m[2].frozen.weight.data * 3
        m.double()
    assert_same([*model.parameters()], [*twin.parameters()])
    assert repr(model[0].frozen.weight) == repr(twin[0].frozen.weight)


def test_saving_and_resuming(tmp_path):
    def job(total):
        model = wide(5)
        optimizer = ADAM(model.parameters())
        options = {"total": total, "optimizer": optimizer, "offload": tmp_path}
        return lowwater.fit(mean_square, **options) if total else mean_square, model, optimizer

    ends = []
    for total in (None, 6 * MIB):
        step, model, optimizer = job(total)
        train(step, model, optimizer, 2)
        file = io.BytesIO()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        # Into a fresh job, and back into one that has gone on.
        train(step, model, optimizer, 1)
        for resumed in (job(total), (step, model, optimizer)):
            weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            assert {type(tensor) for tensor in weights.values()} == {torch.Tensor}
            resumed[1].load_state_dict(weights)
            resumed[2].load_state_dict(state)
            train(*resumed, 2, first=2)
            ends.append(everything(*resumed[1:]))
    assert far_bytes(ends[2]) == far_bytes(ends[3]) > 15 * MIB
    for end in ends[1:]:
        assert_same(end, ends[0])


def test_larger_batches_get_room_as_they_come(tmp_path):
    models = [wide(), wide()]
    optimizers = [ADAM(model.parameters()) for model in models]
    lowwater.fit(models[0], total=14 * MIB, optimizer=optimizers[0], offload=tmp_path, exact=True)
    for rows in (8, 8, 600, 8):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(mean_square, model, optimizer, 1, rows=rows)
    assert far_bytes(models[0].parameters())
    assert_same(*map(everything, models, optimizers))


@pytest.mark.parametrize("offloads", [False, True])
def test_the_least_total_works(tmp_path, offloads):
    model, options = wide(), {"offload": tmp_path if offloads else None, "exact": True}
    step = lowwater.fit(mean_square, total=2 * MIB, optimizer=ADAM(model.parameters()), **options)
    with pytest.raises(lowwater.BudgetError, match="The least total that works") as refusal:
        step(model, torch.randn(32, 512))
    assert ("With offload=" in str(refusal.value)) != offloads
    least = refusal.value.least_bytes
    assert least < (8 if offloads else 36) * MIB
    assert_job_as_eager(wide, ADAM, least, **options)


class Normalised(optim.SGD):
    def step(self):
        weights = [w for group in self.param_groups for w in group["params"]]
        nn.utils.clip_grad_norm_(weights, 1.0)
        super().step()


def test_what_is_refused_at_once(tmp_path):
    weights = [*wide(1).parameters()]
    for kind in (optim.LBFGS, Normalised):
        with pytest.raises(ValueError, match=f"a few weights at a time, and {kind.__name__}"):
            lowwater.fit(mean_square, total="1GiB", optimizer=kind(weights), offload=tmp_path)
    with pytest.raises(ValueError, match="then gives other weights"):
        lowwater.fit(mean_square, total="1GiB", optimizer=Normalised(weights, lr=1e-12))
    wrapped = ADAM(weights)
    wrapped.step = partial(wrapped.step)
    with pytest.raises(ValueError, match="has had its step replaced"):
        lowwater.fit(mean_square, total="1GiB", optimizer=wrapped)
    with pytest.raises(TypeError, match="give optimizer= too"):
        lowwater.fit(mean_square, total="1GiB")
    with pytest.raises(TypeError, match="goes with total="):
        lowwater.fit(mean_square, "1GiB", optimizer=ADAM(weights))
    with pytest.raises(ValueError, match="cannot read total='50%'"):
        lowwater.fit(mean_square, total="50%", optimizer=ADAM(weights))

    model = wide()
    step = lowwater.fit(
        mean_square, total=16 * MIB, optimizer=ADAM(model.parameters()), offload=tmp_path
    )
    with files_of_at_most(4 * MIB), pytest.raises(OSError, match=r"4194304 bytes free.* needs \d+"):
        step(model, torch.randn(32, 512))


@on_linux
def test_a_disk_that_fails_leaves_weights_and_state_whole(tmp_path):
    models = [wide(4), wide(4)]
    optimizers = [ADAM(model.parameters()) for model in models]
    step = lowwater.fit(mean_square, total=16 * MIB, optimizer=optimizers[0], offload=tmp_path)
    for model, loss in zip(models, (step, mean_square), strict=True):
        torch.manual_seed(0)
        loss(model, torch.randn(32, 512)).backward()
    (file,) = open_files(tmp_path)
    with files_of_at_most(file.stat().st_size), pytest.raises(OSError, match="more bytes of"):
        optimizers[0].step()
    assert_same(*map(everything, models, optimizers))
    for optimizer in optimizers:
        optimizer.step()
    assert_same(*map(everything, models, optimizers))

    os.truncate(file, MIB)
    with pytest.raises(OSError, match="has been cut from"):
        optimizers[0].step()
    assert_same(*([*model.parameters()] for model in models))


def test_hooks_fire_once_and_a_closure_runs_once(tmp_path):
    model, calls = wide(4), []
    optimizer = ADAM(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("step"))
    model[0].weight.register_hook(lambda _: calls.append("gradient"))
    step = lowwater.fit(mean_square, total=5 * MIB, optimizer=optimizer, offload=tmp_path)

    def closure():
        optimizer.zero_grad()
        (loss := step(model, torch.randn(32, 512))).backward()
        return loss

    assert all(optimizer.step(closure).dim() == 0 for _ in range(3))
    assert calls == ["step", "gradient"] * 3


def test_weights_that_begin_to_train_later_are_counted(tmp_path):
    models = [wide(), wide()]
    optimizers = [ADAM(model[:3].parameters()) for model in models]
    for model in models:
        model[3:].requires_grad_(False)
    lowwater.fit(models[0], total=16 * MIB, optimizer=optimizers[0], offload=tmp_path)
    for model, optimizer in zip(models, optimizers, strict=True):
        train(mean_square, model, optimizer, 2)
        optimizer.add_param_group({"params": model[3:].requires_grad_().parameters()})
        train(mean_square, model, optimizer, 2)
    assert far_bytes(everything(models[0], optimizers[0])) > 18 * MIB
    assert_same(*map(everything, models, optimizers))


def side_by_side(script, folder, total=7 * MIB, make_model=wide, make_optimizer=ADAM):
    """Runs `script` on a model, its optimizer and a function that fits them, and then eagerly."""
    ends = []
    for is_fitted in (True, False):
        model = make_model()
        optimizer = make_optimizer(model.parameters())
        options = {"total": total, "optimizer": optimizer, "offload": folder}
        fit = partial(lowwater.fit, model, **options) if is_fitted else lambda: None
        fit()
        script(model, optimizer, fit)
        ends.append(everything(model, optimizer))
    assert far_bytes(ends[0])
    assert_same(*ends)


def test_swapping_in_averaged_weights_and_back_loses_nothing(tmp_path):
    def script(model, optimizer, _fit):
        train(mean_square, model, optimizer, 2)
        backups = [weight.data for weight in model.parameters()]
        for weight in model.parameters():
            weight.data = torch.zeros(weight.shape)
        for weight, backup in zip(model.parameters(), backups, strict=True):
            weight.data = backup
        train(mean_square, model, optimizer, 1)

    side_by_side(script, tmp_path)


def test_weights_may_move_under_a_graph_that_is_still_to_run(tmp_path):
    def script(model, optimizer, _fit):
        for rows in (8, 400):
            torch.manual_seed(rows)
            optimizer.zero_grad()
            early = model[-3](torch.randn(4, 512, requires_grad=True)).sum()
            (mean_square(model, torch.randn(rows, 512)) + early).backward()
            optimizer.step()

    side_by_side(script, tmp_path, 11 * MIB)


def test_fitting_again_and_copying(tmp_path):
    def script(model, optimizer, fit):
        train(mean_square, model, optimizer, 2)
        fit()
        train(mean_square, model, optimizer, 2)
        far = (t for t in everything(model, optimizer) if isinstance(t, FarTensor))
        assert len({tensor.stowed.stream for tensor in far}) <= 1
        mean_square(copy.deepcopy(model), torch.randn(4, 512)).backward()

    side_by_side(script, tmp_path)


def test_weights_that_share_a_storage_stay_tied(tmp_path):
    def sharing():
        model = wide()
        model[-3].weight.data = model[-6].weight.data
        return model

    side_by_side(lambda *job: train(mean_square, *job[:2]), tmp_path, 8 * MIB, sharing)


@on_linux
def test_a_file_that_is_damaged_after_saving_is_noticed(tmp_path):
    model = adapted()
    lowwater.fit(model, total=4 * MIB, optimizer=ADAM(model.parameters()), offload=tmp_path)
    x = torch.randn(4, 512)
    model(x)
    torch.save(model.state_dict(), io.BytesIO())
    (file,) = open_files(tmp_path)
    with file.open("r+b") as damaged:
        damaged.write(bytes(file.stat().st_size))
    with pytest.raises(OSError, match="cut short or changed"):
        model(x)
