"""A checked schedule runs as straight-line Python, which `plan.source()` prints."""

import ast

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from training import assert_keeps_budget, assert_trains_as_eager, mean_square, mlp

import lowwater
from lowwater.torch.kernels import operators

X, aten = torch.rand(3, 3), torch.ops.aten
ARGUMENTS = {
    "_log_softmax": (X, 1, False),
    "_scaled_dot_product_flash_attention_for_cpu": (X[None, None],) * 3,
    "_softmax": (X, 1, False),
    "add_": (X.clone(), 2),
    "addmm": (X, X, X),
    "bmm": (X[None], X[None]),
    "cat": ([X, X], 1),
    "convolution": (X[None], X[..., None], None, [1], [0], [1], False, [0], 1),
    "embedding": (X, torch.tensor([1])),
    "expand": (X, [2, 3, 3]),
    "mean": (X, [1], True),
    "native_layer_norm": (X, [3], None, None, 1e-5),
    "permute": (X, [1, 0]),
    "pow": (X, 2),
    "sum": (X, [0]),
    "transpose": (X, 0, 1),
    "unsqueeze": (X, 0),
    "view": (X, [9]),
} | dict.fromkeys(["add", "div", "mm", "mul", "sub"], (X, X))


@pytest.mark.parametrize("op", operators.BINDINGS, ids=str)
def test_a_quicker_function_makes_the_same_call(op):
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    args = ARGUMENTS.get(op.overloadpacket.__name__, (X,))
    kwargs = {"out": torch.empty(3, 3)} if str(op).endswith(".out") else {}
    with Spy():
        operators.quickest(op)(*args, **kwargs)
    assert seen == [op]


@pytest.mark.parametrize("compile", [False, True])
def test_the_source_shows_each_repeat(compile):
    model, x = mlp(dropout=0.1), torch.randn(64, 64)
    counts = []
    for budget in ("100%", "min"):
        step = assert_trains_as_eager(mean_square, model, [(x,)] * 2, budget, compile=compile)
        tree = ast.parse(lowwater.plan_of(step).source())
        assert not any(isinstance(node, ast.For | ast.While | ast.If) for node in ast.walk(tree))
        called = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
        counts.append(sum("addmm" in name for name in called))
    assert counts[0] == 6 * compile < counts[1]


def test_a_modules_name_stays_a_comment():
    model = nn.Sequential()
    model.add_module("a\nraise SystemExit", nn.Linear(4, 4))
    step = assert_trains_as_eager(mean_square, model, [(torch.randn(2, 4),)], compile=True)
    assert not any(
        isinstance(n, ast.Raise) for n in ast.walk(ast.parse(lowwater.plan_of(step).source()))
    )


def test_an_error_names_the_users_line():
    def loss(model, ids):
        return model(ids).sum()

    step = lowwater.fit(loss, "100%", compile=True)
    with pytest.raises(IndexError) as caught:
        step(nn.Embedding(4, 4), torch.tensor([9]))
    assert "aten.embedding" in caught.value.__notes__[0]
    assert "test_generated_code.py" in caught.value.__notes__[0]


def nodes_behind(tensor):
    count, node = 0, tensor.grad_fn
    while node is not None:
        count, node = count + 1, node.next_functions[0][0]
    return count


def test_gradients_leave_in_buckets_where_there_is_room():
    model, x = mlp(), torch.randn(8, 64)
    nodes = {}
    for budget in ("1GiB", "min"):
        step = assert_trains_as_eager(mean_square, model, [(x,)] * 2, budget, compile=True)
        assert_keeps_budget(step, model, x)
        nodes[budget] = nodes_behind(step(model, x))
    assert nodes["1GiB"] == 2
    assert nodes["min"] > 6

    order = []
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    lowwater.fit(mean_square, "1GiB", compile=True)(model, x).backward()
    layers = [int(name.split(".")[0]) for name in order]
    assert layers == sorted(layers, reverse=True)


def test_two_weights_in_a_bucket_do_not_share_a_gradient():
    def loss(weights, x):
        return ((weights[0] + weights[1]) * x).sum()

    weights = nn.ParameterList(torch.randn(8) for _ in range(2))
    lowwater.fit(loss, "1GiB", compile=True)(weights, torch.randn(8)).backward()
    assert weights[0].grad.data_ptr() != weights[1].grad.data_ptr()
