"""Kernels whose workspace depends on their data, and not only on their shapes."""

import pytest
import torch
from torch import nn
from training import assert_keeps_budget, mean_square

import lowwater


def test_the_largest_of_each_bag():
    model, ids = nn.EmbeddingBag(50, 32, mode="max"), torch.randint(50, (256, 4))
    assert_keeps_budget(lowwater.fit(mean_square, "min"), model, ids)


def assign_rows(model, x, mask):
    y = model(x)
    y[mask] = x[0, 0]
    return y.sum()


def assign_rows_eagerly(model, x, mask):
    return torch.compiler.disable(assign_rows)(lambda x: x.clone(), x, mask) * model.bias.sum()


def scatter(model, x, mask):
    y = model(x)
    return x.masked_scatter(mask[..., None], y).sum()


def scatter_a_part(model, x, mask):
    mask = mask & (torch.arange(len(x)) > 0)[:, None]
    return x.masked_scatter(mask[..., None], model(x[1:])).sum()


@pytest.mark.parametrize("loss", [assign_rows, assign_rows_eagerly, scatter, scatter_a_part])
def test_a_later_mask_may_select_more(loss):
    model, x, step = nn.Linear(2, 2), torch.randn(128, 128, 2), lowwater.fit(loss, "1GiB")
    for share in (0.01, 1):
        assert_keeps_budget(step, model, x, torch.rand(128, 128) < share)


def test_a_fixed_number_of_nonzeros_is_taken_from_all():
    def loss(model, x):
        return torch.combinations(model(x), 3).sum()

    assert_keeps_budget(lowwater.fit(loss, "100%"), nn.Linear(2, 30), torch.randn(2))
