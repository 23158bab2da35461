"""A backward that writes gradients over saved values gives eager's bits, in less memory."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from training import assert_same, assert_trains_as_eager, gradients, mean_square, measured_peak

import lowwater
from lowwater.torch.recording import first_runs

ROWS, NARROW, WIDE = 1024, 8, 256
WIDE_BYTES = ROWS * WIDE * 4
ACTIVATIONS = [
    nn.ELU(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Hardsigmoid(),
    nn.Hardtanh(),
    nn.LeakyReLU(),
    nn.ReLU(),
    nn.ReLU(inplace=True),
    nn.Sigmoid(),
    nn.SiLU(),
    nn.Softplus(),
    nn.Tanh(),
    nn.Threshold(0.1, 0),
]


class Transposed(nn.Module):
    """Holds its weight as GPT-2 does."""

    def __init__(self, alpha=1):
        super().__init__()
        self.weight, self.alpha = nn.Parameter(torch.randn(WIDE, NARROW) / 16), alpha
        self.bias = nn.Parameter(torch.zeros(NARROW))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight, alpha=self.alpha)


def block(activation, down=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(NARROW, WIDE), activation, down or nn.Linear(WIDE, NARROW))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_needs_two_wide_tensors_and_not_three(activation):
    model, x = block(activation), torch.randn(ROWS, NARROW)
    step = assert_trains_as_eager(mean_square, model, [(x,)] * 3)
    assert measured_peak(step, model, x) < 2.2 * WIDE_BYTES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "down", [nn.Linear(WIDE, NARROW), nn.Linear(WIDE, NARROW, False), Transposed(), Transposed(2)]
)
def test_a_linear_layer_writes_over_its_input(down, dtype):
    model, x = block(nn.GELU(), copy.deepcopy(down)).to(dtype), torch.randn(ROWS, NARROW).to(dtype)
    step = assert_trains_as_eager(mean_square, model, [(x,)] * 3, "100%")
    if dtype == torch.float32 and getattr(down, "alpha", 1) == 1:
        assert measured_peak(step, model, x) < 2.2 * WIDE_BYTES


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_holds_less_than_in_eager(stride):
    def loss(model, x):
        return model(x).sum()

    model = nn.Sequential(nn.Conv2d(1, 32, 1), nn.Conv2d(32, 32, 3, stride, padding=1))
    x = torch.randn(4, 1, 64, 64)
    step = assert_trains_as_eager(loss, model, [(x,)] * 3, "100%")
    assert measured_peak(step, model, x) <= 0.9 * measured_peak(loss, model, x)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("groups", [1, 4, 24])
@pytest.mark.parametrize(("batch", "size", "stride"), [(1, 1, 2), (3, 3, (1, 3)), (17, 1, 2)])
def test_a_strided_convolution_gives_eagers_bits(batch, size, stride, groups, form):
    second = nn.Conv2d(24, 24, size, stride, groups=groups)
    model = nn.Sequential(nn.Conv2d(3, 24, 1), second).to(memory_format=form)
    assert_trains_as_eager(mean_square, model, [(torch.randn(batch, 3, 57, 61),)], "100%")


def test_a_plan_counts_a_gradient_and_the_value_under_it_once():
    model, x = block(nn.GELU()), torch.randn(ROWS, NARROW)
    step = assert_trains_as_eager(mean_square, model, [(x,)] * 3, "100%")
    assert lowwater.plan_of(step).plain_peak_bytes < 2.2 * WIDE_BYTES


def kept_by_the_user(model, x):
    model.seen = model[0](x)
    return model[2](model[1](model.seen)).square().mean()


def kept_by_a_hook(model, x):
    active = model[1](model[0](x))
    node = active.grad_fn
    node.register_prehook(
        lambda _: setattr(model, "seen", torch._C._current_autograd_node()._saved_self)
    )
    return model[2](active).square().mean()


def read_twice(model, x):
    model.seen, hidden = x, model[0](x)
    return (
        model[2]((hidden + 1).sin() * model[1](hidden)).sum() + (hidden.t() @ hidden.tanh()).sum()
    )


def square_factors(model, x):
    model.seen, hidden = x, model[0](x[:WIDE])
    return (hidden.sin() @ hidden.cos()).sum() + torch.addmm(hidden, hidden * 2, hidden * 3).sum()


@pytest.mark.parametrize("budget", ["min", "100%"])
@pytest.mark.parametrize("loss", [kept_by_the_user, kept_by_a_hook, read_twice, square_factors])
def test_what_is_wanted_again_is_still_there(loss, budget):
    x, results = torch.randn(ROWS, NARROW), []
    for step in (loss, lowwater.fit(loss, budget)):
        model = block(nn.GELU())
        for _ in range(3):
            value = step(model, x)
            torch.autograd.grad(value, model[0].bias, retain_graph=True)
            value.backward()
        results.append([model.seen, *gradients(model)])
    assert_same(*results)


def tangents_of_gradients(step, model, x):
    with forward_ad.dual_level():
        value = step(model, forward_ad.make_dual(x, x.flip(0)))
        return [
            forward_ad.unpack_dual(g).tangent
            for g in torch.autograd.grad(value.sum(), model[2].weight)
        ]


def batched_gradients(step, model, x):
    value, weights = step(model, x), [*model.parameters()]
    return torch.autograd.grad(value, weights, torch.eye(NARROW)[:2], is_grads_batched=True)


def mapped_gradients(step, model, x):
    value, weights = step(model, x), [*model.parameters()]
    return torch.vmap(lambda seed: torch.autograd.grad(value, weights, seed))(torch.eye(NARROW)[:2])


@pytest.mark.filterwarnings("ignore:.*(jit.script|performance drop)")
@pytest.mark.parametrize("derive", [tangents_of_gradients, batched_gradients, mapped_gradients])
@pytest.mark.parametrize("budget", ["64MiB", "min"])
def test_a_transform_may_make_a_nodes_call_twice(derive, budget):
    def sums(model, x):
        return model(x).square().sum(0)

    model, x, found = block(nn.Sequential(nn.Dropout(), nn.GELU())), torch.randn(ROWS, NARROW), []
    for step in (sums, lowwater.fit(sums, budget)):
        torch.manual_seed(0)
        found.append(derive(step, model, x))
    assert_same(*found)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((301, 37), torch.contiguous_format),
        ((5, 19, 77), torch.contiguous_format),
        ((3, 33, 17, 9), torch.contiguous_format),
        ((3, 33, 17, 9), torch.channels_last),
        ((300, 21, 1, 1), torch.channels_last),
        ((2, 7, 5, 6, 7), torch.channels_last_3d),
    ],
)
def test_a_batch_norm_is_repeated_from_its_statistics_with_the_same_bits(shape, form, affine):
    x = (torch.randn(shape) * 7 + 3).contiguous(memory_format=form)
    vectors = [torch.randn(shape[1]) if affine else None for _ in range(2)]
    args = (x, *vectors, None, None, True, 0.1, 1e-5)
    results, repeat = first_runs.start_of(torch.ops.aten.native_batch_norm.default)(args, None)
    again = repeat(*args)
    assert_same(again, results)
    assert again[0].stride() == results[0].stride()
