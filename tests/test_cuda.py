"""The budget and eager's results on a CUDA device."""

import pytest
import torch
from training import assert_trains_as_eager, mean_square, mlp

import lowwater
from lowwater.torch.kernels import devices


def test_requests_round_up_as_the_caching_allocator_does():
    cuda = torch.device("cuda", 0)
    sizes = [devices.allocated_bytes(n, cuda) for n in (0, 1, 512, 513, 1 << 20, (1 << 20) + 1)]
    assert sizes == [0, 512, 512, 1024, 1 << 20, (2 << 20) + 512]


def test_a_device_that_cannot_be_measured_is_refused():
    with pytest.raises(lowwater.CaptureError, match="uses meta"):
        lowwater.fit(mean_square, "min")(mlp().to("meta"), torch.empty(8, 64, device="meta"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("budget", ["50%", "min", "auto"])
def test_the_allocator_stays_within_the_prediction(budget):
    model, x = mlp(depth=12, width=512, dropout=0.2).cuda(), torch.randn(8192, 512, device="cuda")
    step = assert_trains_as_eager(mean_square, model, [(x,)] * 3, budget, exact=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(model, x).backward()
    assert torch.cuda.max_memory_allocated() - before <= lowwater.plan_of(step).peak_bytes
