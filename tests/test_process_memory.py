"""The budget holds for the process too, from its first step."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")

UNDER_A_CAP = """
import resource, psutil, torch, lowwater
from torch import nn

blocks = [(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Tanh()) for _ in range(36)]
model, x = nn.Sequential(*(layer for b in blocks for layer in b)), torch.randn(16, 8, 128, 128)
loss = lambda model, x: model(x).square().mean()
steps = [lowwater.fit(loss, budget) for budget in ("96MiB", "auto")]
cap = psutil.Process().memory_info().vms + (320 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for step in steps:
    for _ in range(2):
        step(model, x).backward()
    print("fitted", lowwater.plan_of(step).peak_bytes >> 20)
try:
    loss(model, x).backward()
except RuntimeError as error:
    print("eager", error)
"""


def test_it_trains_under_an_address_space_cap_that_eager_cannot():
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    given, automatic, eager = run.stdout.splitlines()[:3]
    assert int(given.split()[1]) <= 96 < int(automatic.split()[1]) < 320
    assert eager.startswith("eager")


OVER_SEVERAL_STEPS = """
import gc, psutil, torch, lowwater
from torch import nn

layers = nn.ModuleList(nn.Sequential(nn.BatchNorm2d(8 * n), nn.ReLU()) for n in range(1, 25))
x = torch.randn(8, 8, 64, 64, requires_grad=True)

def loss(x):
    for layer in layers:
        x = torch.cat([x, layer(x)[:, -8:]], 1)
    return x.mean()

lowwater.fit(loss, "1MiB")(x[:1, :, :8, :8]).backward()
resident = lambda: psutil.Process().memory_info().rss >> 20
before, step = resident(), lowwater.fit(loss, "160MiB", exact=True)
for _ in range(5):
    step(x).backward()
    print(resident() - before)
del step
gc.collect()
print(resident() - before)
"""


def test_the_process_holds_little_beyond_the_budget_and_gives_that_back():
    run = subprocess.run([sys.executable, "-c", OVER_SEVERAL_STEPS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    first, *later, last = map(int, run.stdout.split())
    assert max(first, last) < 40
    assert 80 < min(later) <= max(later) < 160 + 50
