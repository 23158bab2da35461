"""`offload=`: eager's bits in less memory, whatever the far place does."""

import ctypes
import errno
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from command_line import command
from meter import peak_bytes
from torch import nn
from training import (
    assert_keeps_budget,
    assert_same,
    assert_trains_as_eager,
    gradients,
    mean_square,
    mlp,
)

import lowwater
from lowwater.torch.running import places
from lowwater.torch.trace import CPU

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
MIB = 1 << 20


def stack(depth=16):
    torch.manual_seed(0)
    blocks = ((nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()) for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def images(count=4):
    return torch.randn(count, 32, 32, 32)


def open_files(folder, process="self"):
    links = Path(f"/proc/{process}/fd").iterdir()
    return [link for link in links if link.exists() and str(folder) in os.readlink(link)]


@contextmanager
def files_of_at_most(count):
    """To a writer, this is a disk that is full."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Late:
    """A parcel whose transfers begin after a random time, with garbage in the buffer until then."""

    def __init__(self, parcel, rng):
        self._parcel, self._rng = parcel, rng

    def write(self, storage, start=0):
        return self._later(self._parcel.write, storage, start)

    def read(self, storage, start=0):
        ctypes.memset(storage.data_ptr(), 0xFF, len(storage))
        return self._later(self._parcel.read, storage, start)

    def _later(self, transfer, storage, start):
        lent = [storage]
        delay = self._rng.choice([0, 0, 0.001, 0.01])
        timer = threading.Timer(delay, lambda: transfer(lent.pop(), start).wait())
        timer.start()
        return places._Pending(timer.join, storage)


@pytest.fixture
def late(monkeypatch):
    reserve, rng = places.Folder.reserve, random.Random(0)
    monkeypatch.setattr(places.Folder, "reserve", lambda *args: Late(reserve(*args), rng))


def test_it_meets_the_least_budget_of_recomputing_with_few_repeats(tmp_path):
    alone = assert_trains_as_eager(mean_square, stack(), [(images(),)] * 2)
    least, model = lowwater.plan_of(alone), stack()
    options = {"exact": True, "offload": tmp_path}
    step = assert_trains_as_eager(
        mean_square, model, [(images(),)] * 3, least.peak_bytes, **options
    )
    assert_keeps_budget(step, model, images())
    plan = lowwater.plan_of(step)
    assert (least.offloaded_bytes, plan.extra_flops < 0.1, least.extra_flops > 0.5) == (
        0,
        True,
        True,
    )
    assert plan.offloaded_bytes >= 10 * images().nbytes
    assert "offloads" in str(plan)
    assert "sets the time" in plan.report().html
    assert "reload" in plan.source()
    assert len(plan.sweep()) > 1

    plan.save(tmp_path / "plan.json")
    plan.save_graph(tmp_path / "graph.json")
    (checked,) = command("check", tmp_path / "graph.json", "--plan", tmp_path / "plan.json")[
        "ranks"
    ]
    assert checked["traffic"]["offloaded_bytes"] == plan.offloaded_bytes
    (planned,) = command("plan", tmp_path / "graph.json", "--budget", plan.budget_bytes)["ranks"]
    assert planned["traffic"]["offloaded_bytes"]


@pytest.mark.parametrize("budget", ["min", None, "50%"])
def test_each_kind_of_budget(tmp_path, budget):
    model, batches = stack(8), [(images(count),) for count in (4, 4, 4, 3, 4)]
    step = assert_trains_as_eager(mean_square, model, batches, budget, exact=True, offload=tmp_path)
    assert_keeps_budget(step, model, images())
    assert lowwater.plan_of(step).offloaded_bytes


def test_nothing_is_offloaded_where_there_is_room(tmp_path):
    step = assert_trains_as_eager(
        mean_square, stack(4), [(images(),)] * 2, "1GiB", offload=tmp_path
    )
    assert lowwater.plan_of(step).offloaded_bytes == 0


@torch.library.custom_op("offloading::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


opaque.register_fake(torch.empty_like)
opaque.register_autograd(
    lambda context, gradient: gradient * context.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def through_custom_operators(model, x):
    for layer in model:
        x = opaque(layer(opaque(x)))
    return x.square().mean()


def test_what_cannot_be_repeated_is_offloaded_and_a_refusal_says_so(tmp_path):
    model, x = mlp(12, 128)[::3], torch.randn(2048, 128)
    with pytest.raises(lowwater.BudgetError, match=r"With offload=, about \d\.\d MiB") as refusal:
        lowwater.fit(through_custom_operators, 7 * MIB, exact=True)(model, x)
    assert refusal.value.least_bytes > 12 * MIB
    options = {"exact": True, "offload": tmp_path}
    step = assert_trains_as_eager(through_custom_operators, model, [(x,)] * 3, 7 * MIB, **options)
    assert_keeps_budget(step, model, x)

    with files_of_at_most(3 * MIB), pytest.raises(lowwater.BudgetError) as refusal:
        lowwater.fit(through_custom_operators, 7 * MIB, **options)(model, x)
    refusal.match(f"if the offload folder {tmp_path} had [0-9]+ bytes free, and it has")


@pytest.mark.parametrize("compile", [False, True])
def test_transfers_that_are_delayed_at_random_give_the_same_bits(
    tmp_path, late, uncompiled, compile
):
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(True), nn.Dropout(0.1)) for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    options = {"exact": True, "offload": tmp_path, "compile": compile}
    step = assert_trains_as_eager(mean_square, model, [(images(),)] * 4, 6 * MIB, **options)
    assert_keeps_budget(step, model, images())
    plan = lowwater.plan_of(step)
    assert plan.offloaded_bytes
    assert ("start_offload" in plan.source()) == compile


def test_within_with_two_forwards_and_a_retained_graph(tmp_path):
    def block(model, x):
        loss = mean_square(model, x) - mean_square(model, x.flip(0) * 2)
        loss.backward(retain_graph=True)
        loss.backward()

    ours, theirs, x = stack(8), stack(8), images()
    for model in (ours, theirs):
        mean_square(model, x).backward()

    def fitted():
        with lowwater.within(5 * MIB, exact=True, offload=tmp_path) as run:
            block(ours, x)
        assert lowwater.plan_of(run).offloaded_bytes

    for _ in range(3):
        assert peak_bytes(fitted) <= 5 * MIB
        block(theirs, x)
    assert_same(gradients(ours), gradients(theirs))


@pytest.mark.parametrize("kind", ["host", "staged"])
def test_the_places_for_a_card_with_the_cpu_standing_in(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(places, "_PINNED_AT_ONCE", 300 * 4096)
    monkeypatch.setattr(places, "_STAGING_BYTES", places.BLOCK_BYTES)
    pinned = []
    pool = places.Pool(64 * MIB, lambda address, count: pinned.append((address, count)))
    folder = places.Folder(str(tmp_path))
    place = places.Host(pool, CPU) if kind == "host" else places.Staged(folder, CPU)
    monkeypatch.setattr(places.Offload, "place", lambda *_: place)
    options = {"exact": True, "offload": tmp_path}
    step = assert_trains_as_eager(mean_square, stack(), [(images(),)] * 3, 4 * MIB, **options)
    assert lowwater.plan_of(step).offloaded_bytes
    assert pool.extents.used_bytes() == 0
    # Each stretch is pinned once, and only when it is needed.
    assert all(a + count == b for (a, count), (b, _) in pairwise(pinned))
    assert (0 < sum(count for _, count in pinned) < 12 * MIB) == (kind == "host")


def test_pinning_that_fails_gives_the_size():
    def refuse(_address, _count):
        raise RuntimeError("out of memory")

    with pytest.raises(MemoryError, match=f"cannot pin {8 * MIB} bytes"):
        places.Pool(8 * MIB, refuse).take(100)
    with pytest.raises(MemoryError, match=r"cannot offload 9\.0 MiB more"):
        places.Pool(8 * MIB, refuse).take(9 * MIB)


def test_a_place_that_will_not_do_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileNotFoundError, match=f"offload folder {tmp_path}/absent: No such"):
        lowwater.fit(mean_square, "1MiB", offload=tmp_path / "absent")
    with pytest.raises(NotADirectoryError):
        lowwater.within("1MiB", offload=str(tmp_path / "file"))
    with pytest.raises(TypeError, match="offload is True"):
        lowwater.fit(mean_square, "1MiB", offload=3)
    with pytest.raises(ValueError, match="give a folder"):
        lowwater.fit(mean_square, "1MiB", offload=True)(stack(1), images())


@on_linux
def test_a_folder_that_cannot_be_written_is_refused():
    with pytest.raises(OSError, match="cannot use the offload folder /proc"):
        lowwater.fit(mean_square, "1MiB", offload="/proc")


@on_linux
def test_a_disk_that_fills_or_is_cut_short_raises_and_the_next_step_is_right(tmp_path):
    model, x = stack(), images()
    expected = torch.autograd.grad(mean_square(model, x), [*model.parameters()])
    step = lowwater.fit(mean_square, 4 * MIB, exact=True, offload=tmp_path)

    def fill(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))

    with (
        model[8].register_forward_hook(fill),
        files_of_at_most(resource.RLIM_INFINITY),
        pytest.raises(OSError, match="offload folder") as failure,
    ):
        step(model, x)
    assert failure.value.errno == errno.EFBIG

    loss = step(model, x)
    os.truncate(*open_files(tmp_path), 0)
    with pytest.raises(OSError, match=f"cannot read from the offload folder {tmp_path}"):
        loss.backward()
    model.zero_grad()
    step(model, x).backward()
    assert_same(gradients(model), expected)


WAITING = """
import sys, lowwater._core
disk = lowwater._core.Disk(sys.argv[1])
parcel = disk.reserve(1 << 20)
print(flush=True)
input()
"""


@on_linux
def test_the_file_is_private_and_does_not_outlive_a_kill(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WAITING, tmp_path], **pipes) as child:
        child.stdout.readline()
        (status,) = (file.stat() for file in open_files(tmp_path, child.pid))
        assert (status.st_mode & 0o777, status.st_nlink, status.st_size) == (0o600, 0, MIB)
        child.send_signal(signal.SIGKILL)
    assert not [*tmp_path.iterdir()]
