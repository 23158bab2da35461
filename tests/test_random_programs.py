"""Seeded random programs are bitwise eager's, and within random budgets from their first step."""

import copy
import ctypes
import random

import pytest
import torch
import torch.nn.functional as F
from meter import peak_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import assert_same, gradients

import lowwater

WIDTH = 16


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x + x**3 / 64

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * (1 + 3 * x * x / 64)


class RawHalf(torch.autograd.Function):
    """As Triton kernels do, it fills an empty tensor, and its backward overwrites a saved one."""

    @staticmethod
    def forward(ctx, x):
        half, result = (x / 2).contiguous(), torch.empty(x.shape)
        ctypes.memmove(result.data_ptr(), half.data_ptr(), half.nbytes)
        ctx.save_for_backward(half)
        return result

    @staticmethod
    def backward(ctx, gradient):
        (half,), scaled = ctx.saved_tensors, (gradient / 2).contiguous()
        ctypes.memmove(half.data_ptr(), scaled.data_ptr(), scaled.nbytes)
        return half


def branch_on_data(layer, x):
    return layer.linear(x).tanh() if x[0, 0] > 0 else layer.linear(x.sin())


def change_in_place(layer, x):
    hidden = layer.linear(x)
    hidden[:, :4].mul_(2)
    return hidden.add_(x).relu_()


def change_some_rows(layer, x):
    hidden, chosen = x.clone(), x[:, 1] > 0
    hidden[chosen] += layer.linear(x[chosen]).tanh()
    return hidden


def fill_an_empty_tensor(layer, x):
    joined = torch.empty_like(x)
    joined[:, :8], joined[:, 8:] = x[:, 8:].tanh(), layer.linear(x)[:, :8]
    return joined


def write_through_numpy(layer, x):
    hidden = layer.linear(x)
    hidden.detach().numpy()[3, 5] = 1.5
    return hidden.sin()


def change_data_after_saving(layer, x):
    hidden = layer.linear(x).tanh()
    hidden.data.clamp_(-0.5, 0.5)
    return hidden * x


def hook_a_gradient(layer, x):
    hidden = layer.linear(x).tanh()
    hidden.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return hidden


def update_a_buffer(layer, x):
    shifted = (x + layer.shift).tanh()
    layer.shift.lerp_(x.detach().mean(0), 0.1)
    return layer.linear(shifted)


def draw_from_a_generator(layer, x):
    return x * torch.rand(x.shape, generator=layer.generator) + layer.linear(x)


def take_a_slope(layer, x):
    hidden = layer.linear(x)
    (slope,) = torch.autograd.grad(hidden.tanh().sum(), hidden, create_graph=True)
    return hidden * slope


def go_through_complex_numbers(layer, x):
    waves = torch.fft.rfft(layer.linear(x))
    return torch.fft.irfft(waves.conj() * 0.5) + waves.conj().imag[:, :1]


def use_low_precision(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return layer.linear(x).sigmoid().float() + x


LAYERS = [
    lambda layer, x: F.gelu(layer.linear(x)),
    lambda layer, x: F.dropout(layer.linear(x), 0.2).tanh(),
    lambda layer, x: layer.norm(layer.linear(x)).relu(),
    lambda layer, x: F.layer_norm(x, (WIDTH,)) * layer.linear(x).softmax(1),
    lambda layer, x: Cube.apply(layer.linear(x).tanh()),
    lambda layer, x: RawHalf.apply(layer.linear(x)).cos(),
    lambda layer, x: checkpoint(lambda x: layer.linear(x).tanh() * x, x, use_reentrant=False),
    lambda layer, x: checkpoint(lambda x: RawHalf.apply(x.sin()).exp(), x, use_reentrant=False),
    lambda layer, x: checkpoint(lambda x: layer.linear(x).tanh(), x, use_reentrant=True),
    lambda layer, x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
    lambda layer, x: torch.cat([x.sort(1).values, layer.linear(x)], 1)[:, ::2],
    branch_on_data,
    change_in_place,
    change_some_rows,
    fill_an_empty_tensor,
    write_through_numpy,
    change_data_after_saving,
    hook_a_gradient,
    update_a_buffer,
    draw_from_a_generator,
    take_a_slope,
    go_through_complex_numbers,
    use_low_precision,
]


class Layer(nn.Module):
    def __init__(self, function, skip):
        super().__init__()
        self.function, self.skip, self.generator = function, skip, torch.Generator()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.shift = nn.Buffer(torch.zeros(WIDTH))


def loss(model, x):
    x = earlier = model[0].linear(x)
    for layer in model[1:]:
        x = layer.function(layer, x)
        if layer.skip:
            x = earlier = (x + earlier) / 2
    return x.square().mean()


def train(step, model, batches):
    """The peak of each step, and all that the steps leave behind."""
    peaks, found = [], []
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    for number, x in enumerate(batches):
        torch.manual_seed(number)
        model.zero_grad(set_to_none=False)
        peaks.append(peak_bytes(lambda x=x: step(model, x).backward()))
        found += [t.clone() for t in (*gradients(model), *model.buffers(), torch.get_rng_state())]
        torch.optim.SGD(model.parameters(), 0.01).step()
    return peaks, found


@pytest.mark.parametrize("seed", range(14))
def test_a_random_program(seed, tmp_path):
    offload = tmp_path if seed >= 10 else None
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers = (Layer(rng.choice(LAYERS), rng.random() < 0.3) for _ in range(rng.randint(6, 16)))
    model = nn.ModuleList(layers)
    first, second = torch.randn(512, WIDTH), torch.randn(rng.randint(256, 512), WIDTH)
    batches = [first, first, first, second, -first]
    eager_peaks, expected = train(loss, copy.deepcopy(model), batches)
    least = max(train(lowwater.fit(loss, "min", offload=offload), copy.deepcopy(model), batches)[0])
    # What no rehearsal foresees needs room too, which the least peak of a plan does not leave.
    least += 4 * first.nbytes
    budget = rng.randint(least, max(least, (least + max(eager_peaks)) // 2))
    peaks, found = train(lowwater.fit(loss, budget, exact=True, offload=offload), model, batches)
    assert_same(found, expected)
    assert max(peaks) <= budget
