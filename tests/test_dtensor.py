"""A tensor subclass trains as in eager: DTensor, on one gloo rank."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import assert_same, mean_square, mlp

import lowwater


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_with_an_input_gradient_a_changed_buffer_and_tied_weights(mesh):
    plain = mlp(dropout=0.1)
    plain[4] = torch.nn.BatchNorm1d(64)
    styles = {"0": ColwiseParallel(), "3": RowwiseParallel(), "6": ColwiseParallel()}
    step, seen = lowwater.fit(mean_square, "min"), []
    for run in (step, mean_square):
        model = parallelize_module(copy.deepcopy(plain), mesh, styles | {"9": RowwiseParallel()})
        model[6].weight = model[0].weight
        torch.manual_seed(0)
        x = torch.randn(512, 64, requires_grad=True)
        run(model, x).backward()
        assert isinstance(model[0].weight.grad, DTensor)
        found = (p.grad for p in model.parameters())
        seen.append([x.grad, *model.buffers(), *(getattr(g, "_local_tensor", g) for g in found)])
    assert_same(*seen)
    assert lowwater.plan_of(step).extra_cost > 0
