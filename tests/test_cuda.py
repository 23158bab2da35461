"""The budget and eager's results on a CUDA device."""

import pytest
import torch
from training import assert_trains_as_eager, mean_square, measured_peak, mlp

import lowwater
from lowwater import _core
from lowwater.torch.kernels import devices
from lowwater.torch.recording.decisions import Decisions


def test_requests_round_up_as_the_caching_allocator_does():
    cuda = torch.device("cuda", 0)
    sizes = [devices.allocated_bytes(n, cuda) for n in (0, 1, 512, 513, 1 << 20, (1 << 20) + 1)]
    assert sizes == [0, 512, 512, 1024, 1 << 20, (2 << 20) + 512]


def test_a_device_that_cannot_be_measured_is_refused():
    with pytest.raises(lowwater.CaptureError, match="uses meta"):
        lowwater.fit(mean_square, "min")(mlp().to("meta"), torch.empty(8, 64, device="meta"))


@pytest.mark.parametrize("budget", ["4MiB", "50%"])
def test_reading_counters_between_calls_keeps_a_budget(monkeypatch, budget):
    """The CPU stands for a device, whose allocator can only be read."""
    model, x = mlp(depth=12, dropout=0.2), torch.randn(2048, 64)
    assert_trains_as_eager(mean_square, model, [(x,)])
    allocator, start = _core.Account(), Decisions.start

    def start_with_a_gauge(decisions, models):
        decisions._step.move_to(torch.device("cpu"))
        start(decisions, models)

    monkeypatch.setattr(devices, "allocator_counters", lambda _: (allocator.live, allocator.total))
    monkeypatch.setattr(Decisions, "start", start_with_a_gauge)
    allocator.enter(True)
    try:
        assert_trains_as_eager(mean_square, model, [(x,)] * 3, budget, exact=True)
        step = lowwater.fit(mean_square, budget, exact=True)
        for _ in range(3):
            assert measured_peak(step, model, x) <= lowwater.plan_of(step).budget_bytes
        assert lowwater.plan_of(step).extra_cost > 0
    finally:
        allocator.leave()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("budget", ["50%", "min", "auto"])
def test_the_allocator_stays_within_the_prediction(budget):
    model, x = mlp(depth=12, width=512, dropout=0.2).cuda(), torch.randn(8192, 512, device="cuda")
    step = assert_trains_as_eager(mean_square, model, [(x,)] * 3, budget, exact=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(model, x).backward()
    assert torch.cuda.max_memory_allocated() - before <= lowwater.plan_of(step).peak_bytes
