"""`lowwater explain`, on the dumps that PyTorch itself writes."""

import json
import os
import subprocess
import sys

from command_line import command

JOB = """
import json, sys, time
from pathlib import Path
import torch, torch.distributed as dist
from torch._C import _distributed_c10d as c10d

rank = int(sys.argv[1])
store = Path("store").absolute().as_uri()
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
for _ in range(3):
    dist.all_reduce(torch.ones(4))
sent = torch.ones([3, 5][rank])
dist.all_to_all_single(torch.ones(4), sent, [[1, 3], [2, 2]][rank], [[1, 2], [3, 2]][rank])
# The same bytes, so the call finishes.
dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))
dist.barrier()
# Gloo marks a record on another thread, and the verdict needs that on one rank.
for _ in range(100 * rank):
    if json.loads(c10d._dump_fr_trace_json())["entries"][4]["retired"]:
        break
    time.sleep(0.1)
Path(f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
Path(f"trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
dist.destroy_process_group()
"""


def test_real_pickles_give_the_verdict_of_their_json(tmp_path):
    line, local = [sys.executable, "-c", JOB], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*line, rank], cwd=tmp_path, env=local) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    for ending in ("", ".json"):
        answer = command("explain", *(tmp_path / f"trace_{n}{ending}" for n in "01"), status=1)
        [cause] = answer["causes"]
        assert "wrong data, after a mismatch of type in collective #5" in cause["message"]
        assert not answer["hang"]
        assert answer["calls"] == 2 * len(
            json.loads((tmp_path / "trace_0.json").read_text())["entries"]
        )
