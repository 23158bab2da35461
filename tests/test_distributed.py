"""`fit` under `torchrun`, on gloo ranks with unequal budgets and batches."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

from lowwater.torch.planning.budget import Budget
from lowwater.torch.planning.settings import Settings
from lowwater.torch.rewriting import fusing, splitting
from lowwater.torch.trace import Call, Gradient, Ref, Trace
from lowwater.torch.tracing import planner

HERE = Path(__file__).parent
WRAPPERS = ["ddp_with_traced_sync_batch_norm", "fsdp", "tensor_parallel"]
OTHERS = [
    "fsdp_left_gathered",
    "ddp_inside_fit",
    "ddp_with_eager_sync_batch_norm",
    "undifferentiated_all_reduce",
]


def torchrun(ranks, scenarios):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    paths = [str(HERE.parent / "benches"), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launcher, *loopback, HERE / "ranks.py", *scenarios]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def test_two_ranks_train_as_unfitted_until_one_cannot_fit():
    scenarios = [*WRAPPERS, *OTHERS]
    run = torchrun(2, [*scenarios, "one_rank_cannot_fit"])
    assert run.stdout.count(" on rank ") == 2 * len(scenarios), run.stderr
    assert run.returncode != 0
    assert "[rank1]: lowwater.errors.BudgetError" in run.stderr


def test_a_rewrite_that_moves_a_hand_over_past_a_collective_is_not_used(monkeypatch):
    layout = Ref(0, torch.float32, (1,), (1,))
    make = Call(torch.ones, (1,), {}, (1,))
    communicate = Call(print, (), {}, (), is_effect=True)
    gradients = (Gradient(0, (layout.on(1),), (0,)),)
    trace = Trace((), 1, {}, frozenset(), (), (), (), 0, (), (make, communicate), gradients)
    moved, kept = replace(trace, backward=(communicate, make)), replace(trace, is_split=True)
    monkeypatch.setattr(splitting, "variants", lambda _: iter([moved, kept]))
    monkeypatch.setattr(fusing, "fuse", lambda trace: trace)
    settings = Settings(Budget.parse("1MiB"), compile=True)
    assert list(planner.variants(trace, settings)) == [trace, kept]


def test_four_ranks_train_as_unfitted():
    scenarios = [*WRAPPERS, "hsdp_with_accumulation", "fsdp_resharded_to_two_ranks"]
    run = torchrun(4, scenarios)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count(" on rank ") == 4 * len(scenarios)
