"""A step that does not fit whole defers its wide results, which still read as eager's."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from meter import peak_bytes
from test_splitting import ARRANGEMENTS, LAYERS, LOSSES, SCALINGS, WORDS, assert_near
from torch import nn
from training import assert_same, gradients, measured_peak

import lowwater


def least_budget(loss, model, *inputs, **options):
    with pytest.raises(lowwater.BudgetError) as caught:
        lowwater.fit(loss, 1, **options)(model, *inputs)
    return caught.value.least_bytes


def assert_trains(loss, model, inputs, budget, tolerance=1e-4):
    """Returns whether it took slices."""
    step, eager = lowwater.fit(loss, budget), copy.deepcopy(model)
    for number in range(3):
        peaks, states = [], []
        for run, trained in ((step, model), (loss, eager)):
            torch.manual_seed(number)
            peaks.append(measured_peak(run, trained, *inputs))
            states.append(torch.get_rng_state())
        assert peaks[0] <= budget
        assert_same(states[:1], states[1:])
    scale = max(gradient.nan_to_num().norm() for gradient in gradients(eager)) / 10
    for ours, theirs in zip(gradients(model), gradients(eager), strict=True):
        assert_near(ours, theirs, tolerance, scale)
    return lowwater.plan_of(step).split


def assert_goes_below_the_exact_least(loss, model, *inputs, share=0.6, tolerance=1e-4):
    budget = int(share * least_budget(loss, model, *inputs, exact=True))
    assert assert_trains(loss, model, inputs, budget, tolerance)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_a_head_and_its_loss(arrangement):
    choose = random.Random(arrangement).choice
    scaling, smoothing, reduction = (
        choose(SCALINGS),
        choose([0.0, 0.1]),
        choose(["mean", "sum", "none"]),
    )

    def loss(model, x, y):
        scores, targets = ARRANGEMENTS[arrangement](scaling(model(x)), y)
        return F.cross_entropy(
            scores, targets, reduction=reduction, label_smoothing=smoothing
        ).sum()

    torch.manual_seed(0)
    x, y = torch.randn(4, 256, 3), torch.randint(WORDS, (4, 256))
    assert_goes_below_the_exact_least(loss, nn.Linear(3, WORDS), x, y)


@pytest.mark.parametrize("name", LOSSES)
def test_other_losses(name):
    torch.manual_seed(0)
    x, y = torch.randn(4, 256, 3), torch.randint(WORDS, (4, 256))
    assert_goes_below_the_exact_least(
        lambda m, x, y: LOSSES[name](m(x), y), nn.Linear(3, WORDS), x, y
    )


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(8, 128), nn.Linear(8, 128), nn.Linear(128, 8)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Attention(nn.Linear):
    def forward(self, x):
        q = super().forward(x).view(8, 2, -1, 4)
        return x + ((q @ q.mT / 2).softmax(-1) @ q).view(x.shape)


def wide(*middle):
    return nn.Sequential(nn.Linear(8, 128), *middle, nn.Linear(128, 8))


def convolutions():
    layers = nn.Conv2d(2, 32, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(32, 8, 1)
    return nn.Sequential(
        nn.Flatten(0),
        nn.Unflatten(0, (16, 2, 16, 16)),
        *layers,
        nn.Flatten(),
        nn.Unflatten(1, (-1, 8)),
    )


BLOCKS = {
    "gated": Gated,
    "dropout": lambda: wide(nn.GELU(), nn.Dropout(0.2)),
    "norm": lambda: wide(nn.ReLU(True), nn.LayerNorm(128)),
    "attention": lambda: Attention(8, 8),
    "convolutions": convolutions,
}


def mean_square(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize("share", [0.6, 0.9])
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name, share):
    torch.manual_seed(0)
    model, x = nn.Sequential(BLOCKS[name](), BLOCKS[name]()), torch.randn(1024, 8)
    budget = int(share * least_budget(mean_square, model, x, exact=True))
    # A deferred dropout keeps its mask in a quarter of the bytes, which may be enough.
    assert assert_trains(mean_square, model, [x], budget) or (name, share) == ("dropout", 0.9)


@pytest.mark.parametrize("name", BLOCKS)
def test_what_fits_whole_is_bitwise_eagers(name):
    torch.manual_seed(0)
    model, x = nn.Sequential(BLOCKS[name](), BLOCKS[name]()), torch.randn(1024, 8)
    budget = int(1.1 * least_budget(mean_square, model, x, exact=True))
    assert not assert_trains(mean_square, model, [x], budget, tolerance=0)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_trains_in_the_least_budget_of_its_refusal(seed):
    rng = random.Random(seed)
    layers = [(rng.choice(LAYERS), rng.random() < 0.3) for _ in range(rng.randint(1, 4))]

    def loss(model, x):
        x = model[0](x)
        for layer, is_residual in layers:
            x = layer(x, model[1].weight) + x if is_residual else layer(x, model[1].weight)
        return model[2](x).square().mean()

    torch.manual_seed(seed)
    model = nn.ModuleList([nn.Linear(2, 32), nn.Linear(32, 32), nn.Linear(32, 2)]).double()
    x = torch.randn(rng.choice([1, 4, 16]), 64, 2, dtype=torch.float64)
    assert_trains(loss, model, [x], least_budget(loss, model, x), 1e-9)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 1000)

    def forward(self, x, y):
        logits = self.head(self.body(x).tanh())
        return F.cross_entropy(logits, y), logits


BATCH = torch.randn(512, 8, generator=torch.Generator().manual_seed(0)), torch.arange(512)
LOGITS_BYTES = 512 * 1000 * 4


def test_logits_that_the_caller_keeps_and_never_reads_never_exist():
    model, kept = lowwater.fit(Classifier(), LOGITS_BYTES // 4), []

    def step():
        kept.append(model(*BATCH))
        kept[-1][0].backward()

    step()
    assert peak_bytes(step) <= LOGITS_BYTES // 4


def fused_adam(model):
    torch.optim.AdamW(model.parameters(), 1, fused=True).step()


def through_data(model):
    for weight in model.parameters():
        weight.data.add_(1)


READINGS = [
    lambda logits: logits + 0,
    lambda logits: logits.argmax(1),
    torch.inference_mode()(lambda logits: logits[:, -1].clone()),
    lambda logits: logits[3:7, ::2].t().clone(),
    lambda logits: torch.from_numpy(logits.detach().numpy()),
    lambda logits: torch.tensor(logits[:2].tolist()),
    lambda logits: pickle.loads(pickle.dumps(logits.detach())),
    lambda logits: logits.detach().mul_(2).sort().values,
]


@pytest.mark.parametrize("update", [fused_adam, through_data])
@pytest.mark.parametrize("reading", range(len(READINGS)))
def test_deferred_logits_read_as_the_forwards_after_the_weights_change(update, reading):
    model, read = lowwater.fit(Classifier(), LOGITS_BYTES // 4), READINGS[reading]
    loss, logits = model(*BATCH)
    loss.backward()
    update(model)
    torch.testing.assert_close(read(logits), read(Classifier()(*BATCH)[1]))


def test_an_optimizer_stepped_in_hooks_leaves_deferred_gradients_alone():
    def descend(weight):
        weight.data.sub_(weight.grad, alpha=10)

    torch.manual_seed(0)
    model, x = nn.Sequential(Gated(), Gated()), torch.randn(1024, 8)
    eager = copy.deepcopy(model)
    step = lowwater.fit(mean_square, least_budget(mean_square, model, x, exact=True) // 2)
    for run, trained in ((step, model), (mean_square, eager)):
        for weight in trained.parameters():
            weight.register_post_accumulate_grad_hook(descend)
        run(trained, x).backward()
    torch.testing.assert_close(gradients(model), gradients(eager))


def test_hooks_and_grad_get_real_tensors():
    def loss(model, x, y):
        value, logits = model(x, y)
        logits.register_hook(lambda gradient: seen.append(gradient))
        logits.retain_grad()
        return value, logits

    seen, model = [], Classifier()
    for step in (lowwater.fit(loss, 5 * LOGITS_BYTES // 2), loss):
        value, logits = step(model, *BATCH)
        value.backward()
        seen.append(logits.grad)
    assert {type(tensor) for tensor in (*seen, *gradients(model))} == {torch.Tensor}
    torch.testing.assert_close(seen[:2], seen[2:])


def test_an_assignment_to_data_to_or_from_a_stand_in():
    def loss(model, x, y):
        logits, shadow = model.head(x), torch.empty(0)
        logits.data = logits.data.tanh()
        shadow.data = logits[:2].detach()
        return F.cross_entropy(logits, y) * shadow.abs().mean()

    assert_trains(loss, Classifier(), BATCH, 5 * LOGITS_BYTES // 2)


def test_deferred_logits_outlive_a_change_to_a_frozen_weight():
    model = lowwater.fit(Classifier(), LOGITS_BYTES // 4)
    model.head.requires_grad_(False)
    loss, logits = model(*BATCH)
    loss.backward()
    through_data(model)
    torch.testing.assert_close(logits + 0, Classifier()(*BATCH)[1])


@pytest.mark.parametrize("validates", [False, True])
def test_the_least_budget_allows_for_the_results_that_it_would_not_defer(validates):
    def loss(model, x, _):
        logits = model.head(model.body(x))
        choices = torch.distributions.Categorical(logits=logits, validate_args=validates)
        del logits
        return -choices.log_prob(choices.sample()).mean() - choices.entropy().mean()

    model = Classifier()
    assert_trains(loss, model, BATCH, least_budget(loss, model, *BATCH))


def test_a_loss_computed_after_the_step_fits_the_least_budget():
    model, (x, y) = Classifier().head, BATCH
    eager, budget = copy.deepcopy(model), least_budget(nn.Linear.forward, model, x)
    for trained in (lowwater.fit(model, budget), eager):
        for _ in range(3):
            F.cross_entropy(trained(x), y).backward()
    torch.testing.assert_close(gradients(model), gradients(eager))


def distillation(model, logits, x, y):
    with torch.no_grad():
        taught = (model.head(x) / 2).softmax(-1)
    return F.kl_div(logits.log_softmax(-1), taught, reduction="batchmean") + F.cross_entropy(
        logits, y
    )


def many_labels(model, logits, x, y):
    labels = (torch.arange(1000) % 5 == 0).float().expand_as(logits)
    return F.binary_cross_entropy_with_logits(logits, labels)


def top_five(model, logits, x, y):
    return F.cross_entropy(logits, y) * (1 + (logits.topk(5).indices == y[:, None]).sum())


def refilled_offsets(model, logits, x, y):
    offsets = np.ones(1000, np.float32)
    logits = logits * torch.from_numpy(offsets)
    offsets[:] = 7
    return F.cross_entropy(logits, y)


@pytest.mark.parametrize("loss", [distillation, many_labels, top_five, refilled_offsets])
def test_other_uses_of_logits(loss):
    def step(model, x, y):
        return loss(model, model.head(model.body(x)), x, y)

    assert assert_trains(step, Classifier(), BATCH, LOGITS_BYTES // 2)


def test_a_teachers_logits_outlive_its_update_before_the_backward():
    def step(model, x, y):
        with torch.no_grad():
            taught = teacher(x)
        return model(x, y)[0], taught

    teacher = nn.Linear(8, 1000).requires_grad_(False)
    expected = teacher(BATCH[0])
    loss, taught = lowwater.fit(step, LOGITS_BYTES // 2)(Classifier(), *BATCH)
    teacher.weight.mul_(2)
    loss.backward()
    torch.testing.assert_close(taught + 0, expected)


def test_a_look_at_two_rows_makes_no_more():
    def step():
        with lowwater.within(LOGITS_BYTES // 2) as run:
            loss, logits = model(*BATCH)
            loss.backward()
            torch.optim.SGD(model.parameters(), 1).step()
            seen.extend([run, logits[:2] + 0, logits[0, :2]])

    seen, model = [], Classifier()
    assert peak_bytes(step) <= LOGITS_BYTES // 2
    assert lowwater.plan_of(seen[0]).split
    torch.testing.assert_close(seen[1], Classifier()(*BATCH)[1][:2])
    assert "grad_fn=<SliceBackward0>" in repr(seen[2])
