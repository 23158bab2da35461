"""Fitted steps beside other threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo import trace_rules
from training import assert_same, gradients, mean_square, mlp

import lowwater


def with_a_break(model, x):
    hidden = model[0](x)
    return mean_square(model[1:], hidden * (hidden.sum().item() != 0))


@pytest.mark.parametrize("loss", [mean_square, with_a_break])
@pytest.mark.parametrize("is_shared", [False, True])
def test_threads_plan_and_train_at_once_and_leave_dynamo_as_it_was(loss, is_shared):
    check, shared = trace_rules.check, lowwater.fit(loss, "1MiB")

    def train(model):
        eager = copy.deepcopy(model)
        step = shared if is_shared else lowwater.fit(loss, "1MiB")
        for rows in (100, 120, 140):
            x = torch.randn(rows, 24)
            step(model, x).backward()
            loss(eager, x).backward()
            assert_same(gradients(model), gradients(eager))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, [mlp(depth=2, width=24) for _ in range(3)]))
    assert trace_rules.check is check


@pytest.mark.parametrize("drop", [nn.Dropout(0.1), lambda x: x * (torch.rand_like(x) > 0.1)])
def test_a_repeat_draws_the_same_while_another_thread_draws(drop):
    def chain(x):
        for _ in range(8):
            x = drop(x)
        return x

    step, done = lowwater.fit(chain, "min"), threading.Event()
    x = torch.ones(100_000, requires_grad=True)
    step(x)
    assert lowwater.plan_of(step).extra_cost > 0

    def augment():
        while not done.is_set():
            torch.rand(100)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(augment)
        try:
            for _ in range(10):
                y = step(x)
                assert torch.equal(torch.autograd.grad(y.sum(), x)[0] == 0, y == 0)
        finally:
            done.set()
