"""`compile=True` plans around a user's Triton kernels.

With no card, Triton's interpreter runs each kernel, and its compiler finds what each one writes.
"""

import ctypes
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from training import assert_keeps_budget, assert_same, assert_trains_as_eager, measured_peak

import lowwater
from lowwater.torch import compat

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 80, 32))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    for kernel in (sine, sine_gradient):
        monkeypatch.setattr(kernel, "run", partial(by_address, InterpretedFunction(kernel.fn).run))


def by_address(run, *args, **options):
    """The interpreter keeps its arguments until a collection, where a launch takes pointers."""

    def unowned(tensor):
        memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        return torch.frombuffer(memory, dtype=tensor.dtype)

    given = [unowned(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    with compat.without_dispatch_modes():
        run(*given, **options)


@triton.jit
def sine(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.sin(tl.load(x + at, at < count)), at < count)


@triton.jit
def sine_gradient(x, gradient, count, BLOCK: tl.constexpr):
    """It writes over `x`, as Liger's kernels do."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slope = tl.cos(tl.load(x + at, at < count))
    tl.store(x + at, slope * tl.load(gradient + at, at < count), at < count)


def launch(kernel, x, other):
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, other, x.numel(), BLOCK=16384)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        launch(sine, x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        launch(sine_gradient, x, gradient.contiguous())
        return x


@torch.library.triton_op("lowwater_tests::sine", mutates_args=())
def sine_operator(x: torch.Tensor) -> torch.Tensor:
    launch(torch.library.wrap_triton(sine), x, out := torch.empty_like(x))
    return out


sine_operator.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def layers():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(32, 32) for _ in range(5))


def through(function):
    def loss(model, x):
        for layer in model:
            x = function((layer(x) * 2).tanh() + 1)
        return x.sum()

    return loss


@pytest.mark.parametrize(
    ("function", "repeat"),
    [(Sine.apply, "triton_sine("), (sine_operator, "run.draws[")],
    ids=["launch", "operator"],
)
def test_kernels_are_repeated_and_the_rest_is_fused(function, repeat):
    loss, model, x = through(function), layers(), torch.randn(1024, 32)
    batches = [(x,), (x[:700],), (x[:601],)]
    step = assert_trains_as_eager(loss, model, batches, "min", 1e-4, compile=True)
    assert assert_keeps_budget(step, model, x) < measured_peak(loss, model, x) * 0.6
    plan = lowwater.plan_of(step)
    assert plan.graphs == 1
    assert "fused." in plan.graph_json
    assert repeat in plan.source().partition("# The backward")[2]


def test_kernels_on_both_sides_of_a_graph_break():
    def loss(model, x):
        first = Sine.apply(model[0](x).tanh() + 1)
        torch._dynamo.graph_break()
        return through(Sine.apply)(model, first)

    model, x = layers(), torch.randn(1024, 32)
    budget = measured_peak(loss, model, x) * 3 // 4
    step = assert_trains_as_eager(loss, model, [(x,)] * 3, budget, 1e-4, compile=True)
    assert lowwater.plan_of(step).graphs == 2
    assert "triton.sine" in lowwater.plan_of(step).source()  # It shows the repeats.
    assert_keeps_budget(step, model, x)


def test_an_unforeseen_backward_reads_what_the_foreseen_one_writes_over():
    def outputs(layer, x):
        waves = Sine.apply(layer(x))
        return waves.sum(), waves * 2

    layer, x = nn.Linear(32, 32), torch.randn(8, 32)
    steps = lowwater.fit(outputs, compile=True), outputs
    assert_same(*(torch.autograd.grad(s(layer, x)[1].sum(), layer.weight) for s in steps), 1e-5)
