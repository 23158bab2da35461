"""A fitted step gives eager's loss, gradients, buffers and generator state, bit for bit."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import assert_keeps_budget, assert_same, assert_trains_as_eager, mean_square, mlp

import lowwater


def batches(*shape, steps=3):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(*shape, generator=generator),) for _ in range(steps)]


def check(model, shape, loss=mean_square, graphs=1):
    data = batches(*shape)
    step = assert_trains_as_eager(loss, model, data)
    assert_keeps_budget(step, model, *data[0])
    assert lowwater.plan_of(step).graphs == graphs
    assert lowwater.plan_of(step).extra_cost > 0


def convolutions(depth=4):
    torch.manual_seed(0)
    blocks = (
        (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        for _ in range(depth)
    )
    return nn.Sequential(*(layer for block in blocks for layer in block))


class Around(nn.Module):
    """Layers with `between(self, x)` after each, and some state for it to use."""

    def __init__(self, between, depth=4, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.norm = nn.BatchNorm1d(width)
        self.register_buffer("scale", torch.rand(width) + 0.5)
        self.between = between

    def forward(self, x):
        for layer in self.layers:
            x = self.between(self, layer(x).tanh())
        return x


def test_recomputed_dropout():
    check(mlp(dropout=0.3), (512, 64))


def test_recomputed_batch_norm_updates_its_statistics_once():
    model = convolutions()
    check(model, (8, 8, 16, 16))
    assert model[1].num_batches_tracked == 4


def test_channels_last():
    model = convolutions().to(memory_format=torch.channels_last)
    check(model, (8, 8, 16, 16))


def test_tied_and_frozen_layers():
    model = mlp()
    model[6].weight = model[12].weight = model[3].weight
    model[0].requires_grad_(False)
    model[9].weight.requires_grad_(False)
    check(model, (512, 64))


def test_bf16_autocast_with_dropout_and_a_tied_weight():
    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().square().mean()

    model = mlp(dropout=0.1)
    model[6].weight = model[3].weight
    check(model, (512, 64), loss)


def test_autocast_around_the_fitted_step():
    model, data = convolutions(), batches(8, 8, 16, 16, steps=1)
    with torch.autocast("cpu", torch.bfloat16):
        assert_trains_as_eager(mean_square, model, data)
    assert_trains_as_eager(mean_square, model, data)


def buffer_read_then_changed(self, x):
    y = (x + self.scale).sin()
    self.scale.mul_(0.9).add_(x.detach().mean(0))
    return y


def shared_norm_whose_statistics_are_read(self, x):
    return (self.norm(x + self.norm.running_mean) - self.norm.running_var).sin()


def writes_through_views(self, x):
    y = x * 2
    y[:, :8] = x[:, 8:16].exp()
    y.t()[20:30].mul_(3)
    y[::2].add_(1)
    return y.relu_()


def reads_before_and_after_a_write(self, x):
    y = x + 1
    z = y + x
    y.sigmoid_()
    return y * z.cos()


def weight_clamped_in_the_forward(self, x):
    with torch.no_grad():
        self.norm.weight.mul_(0.99)
    return (x + self.norm.weight).sin()


def several_kinds_of_randomness(self, x):
    torch.rand(3)
    order = torch.randperm(x.shape[0])
    return F.rrelu(x[order] + torch.randn_like(x), training=True) * torch.rand(())


def literals_and_other_types(self, x):
    pairs = torch.view_as_complex(x.view(-1, 32, 2))
    return x * torch.tensor(1.5) + pairs.real.sum(1, keepdim=True) + (x.view(torch.int32) & 1)


def complex_rotation(self, x):
    pairs = torch.view_as_complex(x.view(-1, 32, 2))
    turned = pairs * torch.polar(torch.ones(32), self.scale[:32]) * pairs.conj()
    return torch.view_as_real(turned).flatten(1) + turned.conj().imag.sum(1, keepdim=True)


@torch.library.custom_op("lowwater_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda _, gradient: gradient)


def custom_operator_that_draws(self, x):
    return noisy(x).sin()


def users_own_checkpoint(self, x):
    return checkpoint(lambda t: F.dropout(t.sin(), 0.2).exp(), x, use_reentrant=False)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.sign())
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0]


def users_own_function(self, x):
    return Reversed.apply(x).sin()


@pytest.mark.parametrize(
    "between",
    [
        buffer_read_then_changed,
        shared_norm_whose_statistics_are_read,
        writes_through_views,
        reads_before_and_after_a_write,
        weight_clamped_in_the_forward,
        several_kinds_of_randomness,
        literals_and_other_types,
        complex_rotation,
        custom_operator_that_draws,
        users_own_checkpoint,
        users_own_function,
    ],
)
def test_awkward_layers(between):
    check(Around(between), (512, 64))


def test_assigning_to_data():
    def loss(model, x):
        teacher, student = model[0].weight, model[3].weight
        before = model(x)
        teacher.data = teacher.data * 0.9 + student.data * 0.1
        return (before.detach() - model(x)).square().mean() + model(x).mean()

    for depth in (2, 3):  # The second trace finds what torch cached during the first.
        assert_trains_as_eager(loss, mlp(depth), batches(512, 64))


def test_cond_under_autocast_leaves_no_cast_of_a_weight_behind():
    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.cond(x.sum() > 0, model, model, (x,)).float().square().mean()

    model, (x,) = mlp(), batches(512, 64)[0]
    step = lowwater.fit(loss, "1GiB")
    before = step(model, x)
    with torch.no_grad():
        model[-3].weight.mul_(10)
    assert step(model, x) > 2 * before
    assert torch.autocast_increment_nesting() == 1
    torch.autocast_decrement_nesting()


def test_a_numpy_argument_and_a_lazy_layer():
    def loss(model, x, weights):
        return (model(x) * torch.from_numpy(weights)).mean()

    model, (x,) = nn.Sequential(mlp(), nn.LazyLinear(4)), batches(512, 64)[0]
    weights = torch.rand(4).numpy()
    assert lowwater.fit(loss, "1GiB")(model, x, weights) == loss(model, x, weights)


class Residual(nn.Module):
    def __init__(self, inner, in_place):
        super().__init__()
        self.inner, self.in_place = inner, in_place

    def forward(self, x):
        y = self.inner(x)
        return (y * 0.5).add_(x) if self.in_place else x + y


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.both = nn.Conv2d(width, 2 * width, 1)

    def forward(self, x):
        gate, value = self.both(x).chunk(2, 1)
        return torch.cat([F.silu(gate) * value, x], 1)[:, ::2]


class Attention(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.dropout = dropout

    def forward(self, x):
        tokens = self.qkv(self.norm(x.flatten(2).transpose(1, 2)))
        q, k, v = tokens.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return y.transpose(2, 3).reshape(x.shape)


def random_layer(rng, width, depth=0):
    activation = rng.choice([nn.ReLU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Hardswish, nn.Mish])
    mode = rng.choice(["nearest", "bilinear", "bicubic"])
    makers = [
        lambda: nn.Conv2d(width, width, 3, padding=1, groups=rng.choice([1, width])),
        lambda: nn.Sequential(nn.BatchNorm2d(width), activation(inplace=rng.random() < 0.5)),
        lambda: nn.Sequential(nn.GroupNorm(2, width), rng.choice([nn.GELU, nn.Softplus])()),
        lambda: nn.InstanceNorm2d(width, affine=True, track_running_stats=True),
        lambda: rng.choice([nn.Dropout, nn.Dropout2d, nn.AlphaDropout])(rng.uniform(0.05, 0.5)),
        lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode=mode)),
        lambda: Gated(width),
        lambda: Attention(width, rng.choice([0.0, 0.1])),
        lambda: Residual(random_layer(rng, width, depth + 1), rng.random() < 0.5),
    ]
    return rng.choice(makers[: -1 if depth > 1 else None])()


def random_model(rng, width=8):
    layers = [random_layer(rng, width) for _ in range(rng.randint(4, 7))]
    layers.insert(rng.randrange(len(layers)), rng.choice(layers))
    rng.choice(layers).requires_grad_(False)
    return nn.Sequential(nn.Conv2d(3, width, 1), *layers)


def mean_square_in_bf16(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float().square().mean()


@pytest.mark.parametrize("seed", range(16))
def test_random_models_at_random_budgets(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, data = random_model(rng), batches(4, 3, 12, 12, steps=2)
    loss = mean_square_in_bf16 if seed % 4 == 0 else mean_square
    lowest = lowwater.plan_of(assert_trains_as_eager(loss, model, data, "min"))
    budget = rng.randint(lowest.peak_bytes, lowest.plain_peak_bytes)
    step = assert_trains_as_eager(loss, model, data, budget, exact=True)
    assert assert_keeps_budget(step, model, *data[0]) <= budget


def test_every_kind_of_draw_is_eagers():
    def loss(model, x):
        y = model(x)
        y = y * torch.rand(y.shape) + torch.randn_like(y) * torch.randint(3, y.shape)
        y = nn.functional.rrelu(y[torch.randperm(len(y))], training=True) * torch.randn(y.shape)
        y = y * torch.poisson(torch.rand_like(y)) * torch.empty_like(y).exponential_()
        y = torch.native_dropout(y, 0.2, True)[0] * torch.bernoulli(y.detach().sigmoid())
        return y.gather(1, torch.multinomial(y.detach().softmax(1), 4)).square().mean()

    step = assert_trains_as_eager(loss, nn.Linear(16, 16), [(torch.randn(512, 16),)] * 2)
    assert lowwater.plan_of(step).extra_cost > 0


def test_numpy_draws_its_own_numbers():
    def loss(model, x):
        noise = torch.from_numpy(np.random.randn(16)).float()
        return model(x * np.random.rand() + noise).sum()

    model, x, seen = nn.Linear(16, 16), torch.randn(8, 16), []
    for step in (lowwater.fit(loss), loss):
        np.random.seed(0)
        seen.append([step(model, x), step(model, x)])
    assert_same(*seen)


def test_moving_averages_round_as_eagers():
    def loss(model, x):
        with torch.no_grad():
            torch._foreach_lerp_([model.average], [model.weight], 0.3)
            model.average.addcmul_(model.weight, model.weight, value=0.7)
            model.average.addcdiv_(model.weight, model.weight.abs() + 1, value=0.7)
        return torch.addcdiv(x, model(x) @ model.average, x.abs() + 1, value=0.7).sum()

    model = nn.Linear(32, 32)
    model.register_buffer("average", torch.randn(32, 32))
    assert_trains_as_eager(loss, model, [(torch.randn(8, 32),)] * 2)
