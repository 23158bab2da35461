"""The recorder reads tensors from memory and lets views pass, and nobody can tell."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from training import assert_trains_as_eager, mlp

import lowwater

X = torch.randn(512, 64, generator=torch.Generator().manual_seed(0))

WINDOWS = {
    "seven dimensions": lambda h: h.view(2, 2, 2, 2, 2, 16, 64).transpose(1, 5).sin().cos(),
    "an offset": lambda h: h[3:, 5::2].sin()[1:].cos(),
    "a conjugate": lambda h: torch.view_as_complex(h.view(-1, 2)).conj().exp().conj().sin().imag,
    "another type": lambda h: (h * 2).double().sin().cos(),
    "no elements": lambda h: torch.cat([h[:0].sin(), h.cos()]).sin(),
}


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_any_window_is_made_again_as_it_was(window):
    def loss(model, x):
        total = 0
        for layer in model:
            x = layer(x).tanh()
            total = total + window(x).sum()
        return total

    model = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))
    plan = lowwater.plan_of(assert_trains_as_eager(loss, model, [(X,)] * 3))
    assert plan.peak_bytes < plan.plain_peak_bytes * 0.7


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.views = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.views += func is torch.ops.aten.permute.default
        return func(*args, **kwargs or {})


def test_other_modes_still_see_views():
    outer, inner, after = Spy(), Spy(), Spy()

    def loss(model, x):
        hidden = model(x).permute(1, 0)
        with inner:
            return hidden.permute(1, 0).sum()

    with outer:
        lowwater.fit(loss, "100%")(mlp(), X)
    with after:
        X.permute(1, 0)
    assert outer.views >= 2 and (inner.views, after.views) == (1, 1)


def test_a_view_that_fails_raises_as_in_eager_and_recording_goes_on():
    def loss(model, x):
        with pytest.raises(RuntimeError, match="is invalid for input"):
            x.view(7)
        return model(x).square().mean()

    plan = lowwater.plan_of(assert_trains_as_eager(loss, mlp(), [(X,)] * 2))
    assert plan.extra_flops > 0
