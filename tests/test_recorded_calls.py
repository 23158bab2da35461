"""The recorder reads tensors from memory and takes calls from the dispatcher. Nobody can tell."""

import contextlib
import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from training import assert_keeps_budget, assert_trains_as_eager, mean_square, mlp

import lowwater
from lowwater.torch import compat
from lowwater.torch.recording import scope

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


@pytest.mark.parametrize("fail", [lambda h: h.view(7), lambda h: h @ h, lambda h: h.add_(h.t())])
def test_a_kernel_that_fails_raises_as_in_eager_and_recording_goes_on(fail):
    errors = set()

    def loss(model, x):
        hidden = model[:6](x) * 2
        with pytest.raises(RuntimeError) as raised:
            fail(hidden)
        errors.add(str(raised.value))
        return model[6:](hidden).square().mean()

    plan = lowwater.plan_of(assert_trains_as_eager(loss, mlp(), [(X,)] * 3))
    assert plan.extra_flops > 0 and len(errors) == 1


def lazily_copied(h):
    twin = torch._lazy_clone(h)
    return h.mul_(3).sin() * twin.cos()


def rank_into(out, matrix):
    torch.linalg.matrix_rank(matrix, out=out)
    return out


CALLS = {
    "keywords": lambda h: torch.add(h, h.sin(), alpha=3).addmm(h, h[:64], beta=0.5, alpha=-2),
    "numbers": lambda h: (h * 2 + 0.1).clamp(-1, 2.5).pow(3),
    "a type": lambda h: h.cumsum(1, dtype=torch.float64).sin().float(),
    "lists": lambda h: torch.cat([h.flip([0, 1]), h.roll([1], [0])]).sum(0, keepdim=True) * h,
    "optional tensors": lambda h: nn.functional.layer_norm(h[:, torch.arange(64)], [64]),
    "a string": lambda h: nn.functional.gelu(h, approximate="tanh"),
    "a lazy copy": lambda h: lazily_copied(h * 2),
    "a result that is given": lambda h: h * rank_into(torch.tensor(0), h[:4].detach()),
    "several results": lambda h: h.sort(1, descending=True)[0] * h.max(1, keepdim=True)[0],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_arguments_of_any_kind_are_repeated_as_given(call):
    def loss(model, x):
        for layer in model:
            x = call(layer(x).tanh()).sin()
        return x.mean()

    model = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))
    plan = lowwater.plan_of(assert_trains_as_eager(loss, model, [(X,)] * 3))
    assert plan.peak_bytes < plan.plain_peak_bytes * 0.7


def test_an_interrupt_after_a_kernel_is_not_lost(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    model = mlp()
    lowwater.fit(lambda x: mean_square(model, x.sin()), "min")(X).backward()
    monkeypatch.setattr("lowwater.torch.recording.step.Step.locate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lowwater.fit(lambda x: x.sin(), "1GiB")(X.clone().requires_grad_())
    with pytest.raises(KeyboardInterrupt):
        lowwater.fit(mean_square, "min")(model, X)


def test_a_gradient_may_be_zeros_with_no_memory():
    weight = X.clone().requires_grad_()
    lowwater.fit(lambda: weight.sgn().sum(), "min")().backward()
    assert torch.equal(weight.grad, torch.zeros_like(X))


def test_a_deep_copy_counts_in_the_budget():
    def loss(model, x):
        hidden = model(x)
        return hidden.square().mean() + copy.deepcopy([x * 2, x * 3])[0].mean()

    model, step = mlp(), lowwater.fit(loss, "60%", exact=True)
    for _ in range(3):
        assert_keeps_budget(step, model, X)


@pytest.mark.parametrize("is_block", [False, True])
def test_ctrl_c_at_any_call_while_a_step_opens_or_closes_leaves_nothing_behind(is_block):
    model, x = mlp(depth=1), X[:4]
    step, engine = lowwater.fit(mean_square, "min"), torch.autograd._engine_run_backward

    def run():
        if not is_block:
            return step(model, x)
        with lowwater.within("min"):
            return mean_square(model, x)

    def interrupt(frame, event, _):
        nonlocal left
        is_ours = Path(frame.f_code.co_filename).name in ("scope.py", "patches.py", "step.py")
        if event in ("call", "return") and is_ours and (left := left - 1) == -1:
            raise KeyboardInterrupt

    run().backward()
    for calls in itertools.count():
        left = calls
        sys.setprofile(interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            run()
        sys.setprofile(None)
        assert not (scope.is_open() or compat.mode_count() or compat.innermost_packer()), calls
        assert torch.autograd._engine_run_backward is engine
        if left >= 0:
            break
    assert calls > 20
