"""Outputs are replaced whole and together, or not at all."""

import contextlib
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from command_line import command
from onnx import numpy_helper, parser

MODEL = """<ir_version: 10, opset_import: ["": 18]>
    g (float[1024] x) => (float[1] small, float[1024] y) { small = ReduceSum(x)  y = Add(x, w) }"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Has a model whose weights are in y.npy, and its input."""
    monkeypatch.chdir(tmp_path)
    model = parser.parse_model(MODEL)
    model.graph.initializer.append(numpy_helper.from_array(np.ones(1024, np.float32), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="y.npy")
    np.save("x.npy", np.ones(1024, np.float32))
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_run_replaces_no_weights(folder):
    before = contents(folder)
    answer = command("run", "m.onnx", "--input", "x=x.npy", "-o", ".", status=2)
    assert "y.npy: is also an input" in answer["error"]
    assert contents(folder) == before


def test_a_run_that_cannot_write_its_last_output_keeps_all_the_old_ones(folder):
    def allow_only_small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    (out := folder / "out").mkdir()
    for name in ("small.npy", "y.npy"):
        (out / name).write_text("old")
    line = [
        sys.executable,
        "-B",
        "-m",
        "lowwater",
        "run",
        "m.onnx",
        "--input",
        "x=x.npy",
        "-o",
        out,
    ]
    result = subprocess.run(
        line, preexec_fn=allow_only_small_files, capture_output=True, check=False
    )
    assert result.returncode == 2 and b"y.npy: cannot write" in result.stderr
    assert contents(out) == {"small.npy": b"old", "y.npy": b"old"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_draft(tmp_path, number):
    np.save(source := tmp_path / "p.npy", np.random.default_rng(0).random(300_000))
    (folder := tmp_path / "out").mkdir()
    line = [sys.executable, "-m", "lowwater", "mst", source, "-o", folder / "edges.csv"]

    def is_writing():
        with contextlib.suppress(FileNotFoundError):
            return any(path.stat().st_size for path in folder.iterdir())

    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None and not is_writing():
            time.sleep(0.001)
        child.send_signal(number)
    assert {path.name for path in folder.iterdir()} <= {"edges.csv"}
