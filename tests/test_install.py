"""Each way to install runs the main job, outside the checkout. `make test-install` runs these."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
GRAPH = ROOT / "crates/lowwater/tests/fixtures/graph-v1.json"
TOOLS = Path(sys.executable).parent

WITHOUT_EXTRAS = """
import importlib.util, pathlib, sys
import lowwater

assert pathlib.Path(lowwater.__file__).is_relative_to(sys.prefix), lowwater.__file__
assert lowwater.__version__.count(".") == 2
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("sklearn")
assert lowwater.cluster.mst([[0, 0], [3, 4]])[1].tolist() == [5.0]
for module, name, extra in [(lowwater, "fit", "torch"), (lowwater.cluster, "HDBSCAN", "sklearn")]:
    try:
        getattr(module, name)
    except ImportError as error:
        assert f"lowwater[{extra}]" in str(error), error
    else:
        raise AssertionError(extra)
"""

TRAINING = """
import pathlib, sys
import torch
import lowwater

assert pathlib.Path(lowwater.__file__).is_relative_to(sys.prefix), lowwater.__file__
layers = [layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.GELU())]
model, x = torch.nn.Sequential(*layers), torch.randn(512, 64)
expected = torch.autograd.grad(model(x).sum(), model.parameters())
step = lowwater.fit(lambda x: model(x).sum(), budget="60%")
step(x).backward()
assert all(torch.equal(p.grad, grad) for p, grad in zip(model.parameters(), expected))
plan = lowwater.plan_of(step)
assert plan.extra_cost > 0
plan.report("training.html")
"""

pytestmark = pytest.mark.install


def run(*command, folder, path=os.environ["PATH"]):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = path
    line = [str(part) for part in command]
    result = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    # Built as `make setup` builds, so that Cargo has nothing left to compile.
    build = ["wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder, ROOT]
    path = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"
    run(sys.executable, "-m", "pip", *build, folder=folder, path=path)
    (built,) = folder.glob("lowwater-*-abi3-*.whl")
    assert {"lowwater/py.typed", "lowwater/_core.pyi"} <= set(zipfile.ZipFile(built).namelist())
    return built


def sdist(folder):
    run(TOOLS / "maturin", "sdist", "--out", folder, folder=ROOT)
    (built,) = folder.glob("lowwater-*.tar.gz")
    return built


def git(_folder):
    return f"git+{ROOT.as_uri()}"


def assert_plans(command, folder):
    run(command, "plan", GRAPH, "-o", "plan.json", "--report", "plan.html", folder=folder)
    checked = json.loads(
        run(command, "check", GRAPH, "--plan", "plan.json", "--json", folder=folder)
    )
    assert checked["ranks"][0]["peak_bytes"] > 0
    assert "<html" in (folder / "plan.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("route", [wheel, sdist, git])
def test_pip_gives_the_package_and_the_command(route, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", route(tmp_path), folder=tmp_path
    )
    assert_plans(home / "bin" / "lowwater", tmp_path)
    run(python, "-c", WITHOUT_EXTRAS, folder=tmp_path)

    # Borrowing torch saves gigabytes. The lender's own link to the checkout is not followed.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    run(python, "-c", TRAINING, folder=tmp_path)
    assert "<html" in (tmp_path / "training.html").read_text(encoding="utf-8")


def test_cargo_gives_the_command(tmp_path):
    crate = ROOT / "crates/lowwater-cli"
    run("cargo", "install", "--locked", "--path", crate, "--root", tmp_path, folder=tmp_path)
    assert_plans(tmp_path / "bin" / "lowwater", tmp_path)
