"""The manual's examples run, its options exist, and its links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from needs import cpp_compiler

from lowwater import _core

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
MODELS = {
    "model.onnx": "crates/lowwater-onnx/tests/fixtures/doubled.onnx",
    "model.tflite": "crates/lowwater-tflite/tests/fixtures/branches.tflite",
    "graph.json": "crates/lowwater/tests/fixtures/branches.json",
}


def blocks(page, language):
    return [text for kind, text in FENCE.findall(PAGES[page]) if kind == language]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def finished_dump():
    entry = {"collective_seq_id": 1, "p2p_seq_id": 0, "record_id": 0, "op_id": 0, "pg_id": 0}
    entry |= {"process_group": ["0", "default_pg"], "profiling_name": "gloo:barrier"}
    entry |= {f"{side}_{fact}": [] for side in ("input", "output") for fact in ("sizes", "dtypes")}
    return {
        "version": "2.10",
        "pg_config": {},
        "pg_status": {},
        "entries": [entry | {"is_p2p": False, "retired": True, "state": "completed"}],
    }


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The files that the examples name, as one rank of a job would see them."""
    monkeypatch.chdir(tmp_path)
    job = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    for name, source in MODELS.items():
        shutil.copy(ROOT / source, name)
    points = np.random.default_rng(0).normal(size=(300, 2))
    np.save("points.npy", points)
    np.savetxt("points.csv", points, delimiter=",")
    np.save("x.npy", np.ones((1, 4), np.float32))
    Path("buffers.csv").write_text("id,lower,upper,size\na,0,2,64\nb,1,3,32\n")
    Path("backends.toml").write_text(blocks("docs/segmenting.md", "toml")[0])
    for rank in range(2):
        Path(f"rank{rank}.json").write_text(blocks("docs/formats.md", "json")[0])
        dump = finished_dump()
        dump["entries"][0] |= {"thread_id": str(rank), "time_created_ns": 1000 + rank}
        Path(f"trace_{rank}.json").write_text(json.dumps(dump))


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, users_folder):
    names = {"__name__": __name__}
    for block in blocks(page, "python"):
        if "compile=True" in block:
            cpp_compiler()
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_succeed(page, users_folder):
    lines = [shlex.split(line, comments=True) for line in "".join(blocks(page, "sh")).splitlines()]
    commands = [line for line in lines if line[:1] == ["lowwater"]]
    assert commands
    for line in commands:
        assert _core.main(line) == 0, line


def test_the_example_plan_is_of_the_example_graph(users_folder):
    plan = json.loads(blocks("docs/formats.md", "json")[1])
    Path("plan.json").write_text(json.dumps(plan | {"ranks": plan["ranks"] * 2}))
    assert _core.main(["lowwater", "check", "rank0.json", "rank1.json", "--plan", "plan.json"]) == 0


def test_the_manual_and_the_help_have_the_same_options(capfd):
    def help_of(*subcommand):
        _core.main(["lowwater", *subcommand, "--help"])
        return capfd.readouterr().out

    subcommands = set(re.findall(r"^  ([a-z]+) ", help_of(), re.MULTILINE)) - {"help"}
    option = re.compile(r"(?<![\w-])--[a-z][a-z-]+")
    offered = {name for each in subcommands for name in option.findall(help_of(each))} - {"--help"}
    assert offered <= set(option.findall("".join(PAGES.values())))
    for synopsis in "".join(text for page in PAGES for text in blocks(page, "")).split("lowwater ")[
        1:
    ]:
        assert set(option.findall(synopsis)) <= set(option.findall(help_of(synopsis.split()[0])))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", PAGES[page])
    ):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
