"""The extension module, on graphs that need no framework."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
from synthetic_graphs import randomly_wired, transformer

from lowwater import _core

TEXT = transformer(3)
GRAPH = _core.Graph.from_json(TEXT)


def test_a_plan_fits_and_the_checker_agrees(tmp_path: Path) -> None:
    plan = _core.plan(GRAPH, percent=50, effort=0.05)
    assert plan["fits"]
    assert (
        _core.check(GRAPH, plan["schedule"]) == plan["peak_bytes"] <= plan["plain_peak_bytes"] / 2
    )
    assert 0 < plan["added_cost_bound"] <= plan["added_cost"]
    (tmp_path / "graph.json").write_text(TEXT)
    (tmp_path / "plan.json").write_text(plan["plan_json"])
    command = ["lowwater", "check", f"{tmp_path}/graph.json", "--plan", f"{tmp_path}/plan.json"]
    assert _core.main(command) == 0


def test_a_refusal_holds_the_least_budget_that_works() -> None:
    refusal = _core.plan(GRAPH, budget=1, effort=0.05)
    assert (refusal["fits"], refusal["proved"]) == (False, True)
    assert refusal["peak_bytes"] == _core.plan(GRAPH, least=True, effort=0.05)["peak_bytes"]
    assert _core.plan(GRAPH, budget=refusal["peak_bytes"], effort=0.05)["fits"]


def test_a_known_schedule_is_reused_and_a_foreign_one_ignored() -> None:
    known = _core.plan(GRAPH, percent=50, effort=0)["schedule"]
    assert _core.plan(GRAPH, percent=60, known=known, reuse=True)["schedule"] == known
    assert _core.plan(GRAPH, percent=60, known=[-1, 1 << 40], reuse=True, effort=0)["fits"]


def test_checkpoints_are_tensor_indices() -> None:
    chosen = _core.plan(GRAPH, strategy="checkpoints")["checkpoints"]
    tensors = json.loads(TEXT)["tensors"]
    assert chosen
    assert not any(tensors[index].get("resident") for index in chosen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": -1}, "negative"),
        ({"budget": 1, "least": True}, "only one"),
        ({"percent": float("nan")}, "percentage"),
        ({"strategy": "fastest"}, "fastest"),
    ],
)
def test_bad_arguments_are_named(arguments: dict, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        _core.plan(GRAPH, **arguments)


def test_bad_graphs_schedules_and_sizes_are_value_errors() -> None:
    with pytest.raises(ValueError):
        _core.Graph.from_json("{")
    with pytest.raises(ValueError, match="op1"):
        _core.check(GRAPH, [1, 0])
    with pytest.raises(ValueError, match="no operator -1"):
        _core.check(GRAPH, [-1])
    with pytest.raises(ValueError):
        _core.parse_size("plenty")
    assert _core.parse_size("2GiB") == 2 << 30


def test_an_exception_from_progress_stops_the_search() -> None:
    def give_up(share: float) -> None:
        raise TimeoutError(share)

    with pytest.raises(TimeoutError):
        _core.plan(_core.Graph.from_json(randomly_wired(40)), effort=1e6, progress=give_up)


def test_ctrl_c_stops_a_search_that_lets_other_threads_run() -> None:
    graph = _core.Graph.from_json(randomly_wired(40))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            _core.plan(graph, effort=100)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - start < 10


def test_a_file_is_written_as_the_command_writes_it(tmp_path):
    link, target = tmp_path / "link", tmp_path / "target"
    target.touch(0o600)
    link.symlink_to(target)
    _core.write_file(link, "new")
    assert link.is_symlink() and target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="json: cannot write: its folder does not"):
        _core.write_file(tmp_path / "absent" / "plan.json", "")
    with pytest.raises(IsADirectoryError):
        _core.write_file(tmp_path, "")
