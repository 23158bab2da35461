"""The budget and eager's results on a CUDA device."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from caching_allocator import Allocator
from test_splitting import trace_of
from torch._inductor.analysis import device_info
from training import assert_same, assert_trains_as_eager, mean_square, measured_peak, mlp

import lowwater
from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.kernels import costs, devices
from lowwater.torch.planning.budget import Budget
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.lowered import Lowered, Part, Surroundings
from lowwater.torch.recording.decisions import Decisions
from lowwater.torch.recording.gauges import Gauge
from lowwater.torch.trace import Value
from lowwater.torch.tracing import planner
from lowwater.torch.tracing.program import Program

MIB = 1 << 20


@pytest.mark.parametrize(
    ("settings", "requested", "charged"),
    [
        ("", 0, 0),
        ("", 1, 512),
        ("", 513, 1024),
        ("", MIB, MIB),
        ("", MIB + 1, 2 * MIB + 512),
        # The example in torch's manual: 1200 goes to 1280.
        ("roundup_power2_divisions:4", 1200 * MIB, 1281 * MIB),
        ("roundup_power2_divisions:4", 1200, 1536),
        ("roundup_power2_divisions:[256:1,>:8]", 130 * MIB, 193 * MIB),
        ("max_split_size_mb:128", 127 * MIB, 128 * MIB),
        ("expandable_segments:False, max_split_size_mb:128", 128 * MIB, 148 * MIB),
    ],
)
def test_requests_round_up_as_the_caching_allocator_does(monkeypatch, settings, requested, charged):
    monkeypatch.setattr(compat, "allocator_settings", lambda: settings)
    assert devices.allocated_bytes(requested, torch.device("cuda", 0)) == charged


def test_rates_follow_the_card_and_the_type():
    hopper, turing = (costs.rates_of_card(n, False) for n in ("NVIDIA H100 80GB HBM3", "Tesla T4"))
    assert (hopper.byte, hopper.wide_flop, turing.byte) == (295, 15, 203)
    assert costs.rates_of_card("NVIDIA H100 PCIe", True).wide_flop == 2
    assert costs.rates_of_card("NVIDIA L40S", False) != costs.rates_of_card("NVIDIA L4", False)


@pytest.mark.parametrize("card", ["GB300", "B200", "H100", "A100"])
def test_rates_agree_with_the_data_sheets_that_torch_lists(card):
    sheet = device_info.lookup_device_info(f"NVIDIA {card}")
    if not hasattr(sheet, "tops_sparsity_factor"):
        pytest.skip("this torch does not tell sparse rates from dense ones")
    half = sheet.tops[torch.bfloat16] / sheet.tops_sparsity_factor
    rates = costs.rates_of_card(f"NVIDIA {card}", False)
    assert rates.byte == pytest.approx(half / sheet.dram_bw_gbs * 1000, rel=0.025)
    assert rates.wide_flop == round(half / sheet.tops[torch.float32])


def test_auto_respects_a_cap_on_the_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (900, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 50)
    monkeypatch.setattr(devices, "allocator_counters", lambda _: (30, 30))
    for fraction, free in ((1.0, 920), (0.25, 220)):
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _, f=fraction: f)
        assert devices.free_bytes(torch.device("cuda", 0)) == free


@pytest.mark.parametrize(
    ("before", "free", "after"),
    [
        ("", 150, "expandable_segments:True"),
        ("max_split_size_mb:64", 150, "max_split_size_mb:64,expandable_segments:True"),
        ("", 250, ""),
        ("expandable_segments:False", 150, "expandable_segments:False"),
    ],
)
def test_segments_become_expandable_when_room_is_short(monkeypatch, before, free, after):
    settings = [before]
    monkeypatch.setattr(compat, "allocator_settings", lambda: settings[-1])
    monkeypatch.setattr(compat, "set_allocator_settings", settings.append)
    monkeypatch.setattr(devices, "free_bytes", lambda _: free)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    for _ in range(2):
        Gauge(torch.device("cuda", 0), Limit(Budget.parse(100)))
    assert settings == [*dict.fromkeys([before, after])]


def test_torch_keeps_the_settings_that_it_is_given():
    before = compat.allocator_settings()
    try:
        compat.set_allocator_settings("max_split_size_mb:64")
        assert devices.allocated_bytes(64 * MIB, torch.device("cuda", 0)) == 84 * MIB
    finally:
        compat.set_allocator_settings(before)


@pytest.mark.parametrize("is_expandable", [False, True])
def test_in_the_model_only_an_expandable_segment_gives_back_part_of_itself(is_expandable):
    allocator = Allocator(cap=420 * MIB, is_expandable=is_expandable)
    allocator.free(allocator.allocate(200 * MIB))
    allocator.allocate(20 * MIB)
    assert allocator.reserved == 200 * MIB
    with nullcontext() if is_expandable else pytest.raises(MemoryError):
        allocator.allocate(400 * MIB)


def test_a_trace_on_a_card_is_lowered_planned_and_written_out():
    """Autograd needs a real device, so the trace is made on the CPU and moved."""

    def loss(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return (x.sum(),)

    weights = [torch.randn(300, 300, requires_grad=True) for _ in range(8)]
    trace, card = trace_of(loss, [torch.randn(4099, 300), *weights]), torch.device("cuda", 0)
    moved = replace(trace, values=tuple(Value(value.layout, card) for value in trace.values))
    on_cpu, on_card = (Lowered(t, Part.WHOLE, Surroundings(True), None) for t in (trace, moved))
    assert all(size % 512 == 0 for size in on_card.bytes.values())
    assert planner.plain_peak(on_card) > planner.plain_peak(on_cpu) + 8 * MIB
    outcome = planner.Planner().within(on_card, planner.plain_peak(on_card) * 2 // 3)
    assert outcome["fits"]
    source = Program(on_card, outcome["schedule"]).source
    assert source.count("aten_mm(") > 8 + 15


def test_a_device_that_cannot_be_measured_is_refused():
    with pytest.raises(lowwater.CaptureError, match="uses meta"):
        lowwater.fit(mean_square, "min")(mlp().to("meta"), torch.empty(8, 64, device="meta"))


@pytest.mark.parametrize(
    ("budget", "offloads"), [("4MiB", False), ("50%", False), ("4MiB", True), ("1GiB", False)]
)
def test_reading_counters_between_calls_keeps_a_budget(monkeypatch, tmp_path, budget, offloads):
    """The CPU stands for a device, whose allocator can only be read."""
    model, x = mlp(depth=12, dropout=0.2), torch.randn(2048, 64)
    assert_trains_as_eager(mean_square, model, [(x,)])
    allocator, start = _core.Account(), Decisions.start

    def start_with_a_gauge(decisions, models):
        decisions._step.move_to(torch.device("cpu"))
        start(decisions, models)

    def read(_device):
        readings[-1] += 1
        return allocator.live, allocator.total

    readings, options = [0], {"exact": True, "offload": tmp_path if offloads else None}
    monkeypatch.setattr(devices, "allocator_counters", read)
    monkeypatch.setattr(Decisions, "start", start_with_a_gauge)
    allocator.enter(True)
    try:
        assert_trains_as_eager(mean_square, model, [(x,)] * 3, budget, **options)
        step = lowwater.fit(mean_square, budget, **options)
        for _ in range(3):
            readings.append(0)
            assert measured_peak(step, model, x) <= lowwater.plan_of(step).budget_bytes
        assert (lowwater.plan_of(step).extra_cost > 0) == (budget != "1GiB")
        assert bool(lowwater.plan_of(step).offloaded_bytes) == offloads
        assert readings[-1] < readings[-3] / 2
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("is_folder", [False, True])
def test_a_job_that_starts_on_the_host_keeps_its_total(tmp_path, is_folder):
    x, total = torch.randn(1024, 2048, device="cuda"), 256 * MIB
    peaks, ends = [], []
    for is_fitted in (False, True):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model = mlp(16, 2048) if is_fitted else mlp(16, 2048).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"optimizer": optimizer, "offload": tmp_path if is_folder else True}
        step = lowwater.fit(mean_square, total=total, **options) if is_fitted else mean_square
        for _ in range(3):
            step(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated() - before)
        ends.append([weight.detach().cpu() for weight in model.parameters()])
        del model, optimizer, options, step
    assert peaks[1] <= total < peaks[0] / 4
    assert_same(*ends, tolerance=1e-6)
