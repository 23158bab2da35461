"""What happens behind the recorder's back never gives a wrong result."""

import copy
import ctypes
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from needs import cpp_compiler
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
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

X = torch.randn(1024, 64, generator=torch.Generator().manual_seed(0))


def raw_copy(source, target):
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return target


class RawCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return raw_copy(x, torch.empty_like(x))

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def into_an_empty_tensor(x):
    return RawCopy.apply(x)


def into_zeros(x):
    return x + raw_copy(x.detach().sin(), torch.zeros_like(x))


def over_an_operand_that_was_read(x):
    read = x + 1
    raw_copy(x.detach().sin(), x)
    return read * x


def one_element_through_numpy(x):
    x.detach().numpy()[517, 13] = 3
    return x


@pytest.mark.parametrize(
    "write",
    [into_an_empty_tensor, into_zeros, over_an_operand_that_was_read, one_element_through_numpy],
)
def test_a_write_that_is_no_kernel_call(write):
    def loss(model, x):
        for layer in model[::3]:
            x = write(layer(x)).tanh().sin()
        return x.square().mean()

    step = assert_trains_as_eager(loss, mlp(), [(X,)] * 3)
    assert lowwater.plan_of(step).extra_cost > 0


def test_a_checkpoint_around_such_a_write_keeps_the_peak_that_it_has_alone():
    def block(layers, x):
        for layer in layers:
            x = RawCopy.apply(layer(x))
        return x

    def loss(model, x):
        for first in range(0, 36, 9):
            x = checkpoint(block, model[first : first + 9], x, use_reentrant=False)
        return x.square().mean()

    model = mlp(depth=12)
    budget = int(1.05 * measured_peak(loss, model, X))
    assert_keeps_budget(assert_trains_as_eager(loss, model, [(X,)] * 3, budget), model, X)


def test_a_selective_checkpoint():
    def loss(model, x):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts).square().mean()

    assert_trains_as_eager(loss, mlp(), [(X,)] * 3)


@pytest.mark.parametrize("make", [torch.from_numpy, torch.tensor], ids=["numpy", "data"])
def test_an_input_that_is_refilled_before_the_backward(make):
    def loss(model, x, scale):
        return model(x * (1 + scale)).square().mean()

    found = []
    for step in (lowwater.fit(loss, "min"), loss):
        model = mlp()
        for _ in range(3):
            scale = make(np.random.default_rng(0).random((1024, 64), np.float32))
            value = step(model, X, scale)
            scale.data.zero_()
            value.backward()
        found.append(gradients(model))
    assert_same(*found)


def test_a_numpy_buffer_that_is_refilled_within_the_forward():
    def loss(model, x):
        buffer = np.empty((1024, 64), np.float32)
        for index, layer in enumerate(model):
            buffer[:] = index / 10
            x = layer(x + torch.from_numpy(buffer))
        return x.square().mean()

    assert_trains_as_eager(loss, mlp(), [(X,)] * 3)


def test_one_element_of_a_large_input_changed_within_the_forward():
    def loss(model, x):
        array = np.zeros((8, 1024, 64), np.float32)
        hidden = model[:3](x + torch.from_numpy(array).sum(0))
        array[3, 517, 13] += 1
        return mean_square(model[3:], hidden + torch.from_numpy(array).sum(0))

    assert_trains_as_eager(loss, mlp(), [(X,)] * 3, "3MiB", exact=True)


def test_one_element_of_a_weight_changed_through_data_raises():
    model, step = mlp(), lowwater.fit(mean_square, "min")
    for _ in range(2):
        step(model, X).backward()
    value = step(model, X)
    model[0].weight.data[17, 29] += 1
    with pytest.raises(RuntimeError, match=r"modified by an inplace .*training\.py:\d+"):
        value.backward()


def test_a_weight_changed_within_the_step_after_its_use():
    def loss(model, x):
        value = mean_square(model, x)
        for layer in model[::3]:
            layer.bias.data.clamp_(-0.01, 0.01)
        return value

    assert_trains_as_eager(loss, mlp(), [(X,)] * 3)


def test_a_custom_operator_runs_as_often_as_in_eager():
    calls = []

    @torch.library.custom_op("lowwater_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * 2

    counted.register_autograd(lambda _, gradient: gradient * 2)
    assert_trains_as_eager(lambda m, x: m[9:](counted(m[:9](x))).sum(), mlp(), [(X,)] * 3)
    assert len(calls) == 2 * 3


def test_a_compiled_submodule_stays_compiled():
    cpp_compiler()
    compiled = torch.compile(lambda x: x.sin() * x.cos() + torch.compiler.is_compiling())

    def loss(model, x):
        return model[9:](compiled(model[:9](x))).square().mean()

    model = mlp()
    step = assert_trains_as_eager(loss, model, [(X,)] * 3)
    assert assert_keeps_budget(step, model, X) < 0.7 * measured_peak(loss, model, X)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    def loss(model, x):
        heads = x.view(4, 4, 64, 64)  # It has no backward on the CPU.
        mixed = flex_attention(heads, heads, heads, lambda score, _b, _h, q, k: score + (q - k) / 8)
        return model(mixed).square().mean()

    assert_trains_as_eager(loss, mlp(), [(X,)] * 2)


def test_forward_mode():
    def loss(model, x):
        with forward_ad.dual_level():
            value, tangent = forward_ad.unpack_dual(mean_square(model, forward_ad.make_dual(x, x)))
        return value + tangent

    assert_trains_as_eager(loss, mlp(), [(X,)] * 2)


def test_a_jagged_tensor():
    def loss(model, x):
        jagged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 100, 700, 1024]))
        return model(jagged).values().square().mean()

    model = mlp()
    budget = measured_peak(loss, model, X) // 2
    assert_keeps_budget(assert_trains_as_eager(loss, model, [(X,)] * 3, budget), model, X)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_product_is_repeated(layout):
    def loss(model, x, edges):
        for layer in model[::3]:
            x = torch.sparse.mm(edges, layer(x)).tanh()
        return x.square().mean()

    model, edges = mlp(depth=12), torch.eye(1024).roll(1, 0).to_sparse(layout=layout)
    step = assert_trains_as_eager(loss, model, [(X, edges)] * 3, "2MiB")
    assert_keeps_budget(step, model, X, edges)


class Hungry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(8, -1, -1).contiguous().mean(0)


def hungry(model, x):
    return Hungry.apply(model(x)).square().mean()


def test_room_is_made_for_a_backward_that_nothing_foresaw():
    model = mlp(depth=12)
    budget = measured_peak(hungry, model, X) // 2
    step = lowwater.fit(hungry, budget)
    for _ in range(3):
        assert_keeps_budget(step, model, X)


def test_if_there_is_no_room_the_error_comes_with_its_end():
    model, step = mlp(), lowwater.fit(hungry, "2MiB")
    with pytest.raises(lowwater.BudgetError) as caught:
        measured_peak(step, model, X)
    assert_keeps_budget(lowwater.fit(hungry, caught.value.least_bytes), model, X)


def test_a_step_that_had_room_to_spare_is_recorded_again_when_it_grows():
    def loss(model, x, copies):
        return mean_square(model, x.repeat(copies, 1))

    model, x, step = mlp(depth=12), X[:16], lowwater.fit(loss, "8MiB")
    eager = copy.deepcopy(model)
    for copies in (1, 1, 1, 128, 1):
        assert_keeps_budget(step, model, x, copies)
        loss(eager, x, copies).backward()
    assert_same(gradients(model), gradients(eager))


def test_a_refusal_names_the_tensors_that_the_code_keeps():
    def loss(model, x):
        features = [x]
        for layer in model:
            features.append(layer(features[-1]))
        return features[-1].square().mean()

    with pytest.raises(lowwater.BudgetError, match=r"still names .*unseen\.py:\d+.*compile=True"):
        lowwater.fit(loss, "2MiB")(mlp(depth=12), X)


def test_a_refusal_puts_back_what_the_step_changed():
    def loss(model, x):
        with torch.no_grad():
            model[1].weight.mul_(2)
        return F.dropout(model(x)).sum()

    model = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 512))
    before = [t.clone() for t in (*model.state_dict().values(), torch.get_rng_state())]
    with pytest.raises(lowwater.BudgetError):
        lowwater.fit(loss, "1MiB", exact=True)(model, X)
    assert_same([*model.state_dict().values(), torch.get_rng_state()], before)
    assert gradients(model) == [None] * 4


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_ctrl_c_leaves_nothing_behind(place):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, step = mlp(), lowwater.fit(mean_square, "2MiB")
    hook = getattr(
        model[9], "register_forward_hook" if place == "forward" else "register_full_backward_hook"
    )
    with hook(interrupt), pytest.raises(KeyboardInterrupt):
        step(model, X).backward()
    assert torch._C._len_torch_dispatch_stack() == 0
    model.zero_grad()
    assert_keeps_budget(step, model, X)
    eager = mlp()
    mean_square(eager, X).backward()
    assert_same(gradients(model), gradients(eager))


def test_a_refusal_undoes_assignments_to_buffers_and_to_data():
    def loss(model, x):
        model.rebound = model.rebound + 1
        model.averaged.data = 0.9 * model.averaged.data + 1
        model[0].bias.data = model[0].bias.data + 1
        return model(x).sum()

    model = mlp(depth=1)
    for name in ("rebound", "averaged"):
        model.register_buffer(name, torch.zeros(3))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(lowwater.BudgetError):
        lowwater.fit(loss, 1)(model, torch.randn(64, 64))
    assert_same(model.state_dict().values(), before.values())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_a_repeat_has_the_default_type_of_its_first_run(dtype):
    def loss(model, x):
        for layer in model:
            torch.set_default_dtype(dtype)
            thirds = torch.arange(x.numel()).view_as(x) % 7 / 3
            torch.set_default_dtype(torch.float32)
            x = layer(x * thirds.float())
        return x.sum()

    assert_trains_as_eager(loss, mlp(depth=2), [(torch.randn(256, 64),)] * 2)
