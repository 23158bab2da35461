"""New sizes keep the budget and eager's results, without a search or a trace for each."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training import assert_keeps_budget, assert_trains_as_eager, mean_square, measured_peak, mlp

import lowwater
from lowwater.torch.recording.rehearsal import Rehearsal
from lowwater.torch.tracing import region


@pytest.fixture
def traces(monkeypatch, uncompiled):
    made, real = [], region.Template
    monkeypatch.setattr(region, "Template", lambda *args: made.append(args) or real(*args))
    return made


@pytest.fixture
def rehearsals(monkeypatch):
    made, real = [], Rehearsal.run
    monkeypatch.setattr(Rehearsal, "run", lambda *args: made.append(None) or real(*args))
    return made


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(100, 32), nn.Embedding(256, 32)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 2, 128, batch_first=True) for _ in range(3)
        )

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        for layer in self.layers:
            x = layer(x / ids.shape[1] ** 0.1)
        return F.linear(x, self.words.weight)


def next_word(model, ids):
    return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def assert_trains_at_random_lengths(**options):
    rng, model = random.Random(0), Decoder()
    data = [(torch.randint(100, (4, rng.randint(20, 128))),) for _ in range(14)]
    budget = measured_peak(next_word, model, torch.randint(100, (4, 128))) // 2
    step = assert_trains_as_eager(next_word, model, data, budget, exact=True, **options)
    for (ids,) in data[::3]:
        assert_keeps_budget(step, model, ids)


def test_few_of_many_random_lengths_are_rehearsed(rehearsals):
    assert_trains_at_random_lengths()
    assert 1 <= len(rehearsals) <= 4


def test_compiled_random_lengths_share_one_trace(traces):
    assert_trains_at_random_lengths(tolerance=1e-3, compile=True)
    assert 1 <= len(traces) <= 2


@pytest.mark.parametrize("budget", ["60%", "min"])
def test_short_batches_and_other_image_sizes(budget):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1))
    for mode in ("nearest", "bilinear", "nearest"):
        model += nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout(0.3))
        model += nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode=mode), nn.SiLU())
    sizes = [(8, 32), (5, 32), (3, 32), (1, 32), (8, 24), (6, 20), (7, 28), (4, 16), (8, 32)]
    data = [(torch.randn(batch, 3, side, side),) for batch, side in sizes]
    step = assert_trains_as_eager(mean_square, model, data, budget, exact=True)
    peaks = [assert_keeps_budget(step, model, *batch) for batch in data]
    # A first step also copies the buffers, and under "min" a new size may use that room.
    copies = sum(buffer.nbytes for buffer in model.buffers()) * (budget == "min")
    assert max(peaks) <= lowwater.plan_of(step).budget_bytes + copies


def test_numbers_that_change_every_step_share_one_trace(traces):
    def annealed(model, x, weight, number):
        return (model(x) * weight + number).square().mean() / (1 + weight) + 0.5 * weight

    data = [(torch.randn(256, 64), 0.1 * number, number - 2) for number in range(8)]
    assert_trains_as_eager(annealed, mlp(dropout=0.1), data, tolerance=1e-4, compile=True)
    assert 1 <= len(traces) <= 3


def test_a_batch_too_large_is_refused_and_the_next_one_runs():
    model, step = Decoder(), lowwater.fit(next_word, "2MiB", exact=True)
    small = torch.randint(100, (4, 40))
    step(model, small).backward()
    with pytest.raises(lowwater.BudgetError):
        step(model, torch.randint(100, (4, 256)))
    assert_keeps_budget(step, model, small)
