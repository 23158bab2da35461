"""CPU seconds to order a job's collectives, and to plan and check the job from its files."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from process import run

ROOT = Path(__file__).resolve().parents[1]
FAMILIES = ("free", "mesh", "cycle")
REPEATS = 3
SIZES = ((128, 1000), (256, 1000), (512, 1000), (1024, 250), (1024, 500), (1024, 1000))


def build_example() -> str:
    command = ["cargo", "build", "--release", "-p", "lowwater", "--example", "order_ranks"]
    messages = subprocess.check_output([*command, "--message-format=json"], cwd=ROOT, text=True)
    built = (json.loads(line).get("executable") for line in messages.splitlines())
    return next(path for path in built if path)


def ordering_seconds(example: str, family: str, ranks: int, keys: int) -> float:
    """Less the time that it takes to make the graphs."""
    made, ordered = (run(example, family, ranks, keys, times) for times in (0, REPEATS))
    if not ordered.succeeded:
        sys.exit(f"ordering {family} failed")
    return (ordered.cpu_seconds - made.cpu_seconds) / REPEATS


def command_seconds(*arguments: object) -> float:
    result = run(sys.executable, "-m", "lowwater", *arguments, "--json")
    if not result.succeeded:
        sys.exit(json.loads(result.stdout)["error"])
    return result.cpu_seconds


def unordered_graph(keys: int) -> str:
    tensors = [{"name": f"t{key}", "bytes": 4} for key in range(keys)]
    ops = [
        {"name": f"sum{key}", "reads": [], "writes": [f"t{key}"], "collective": {"key": key}}
        for key in range(keys)
    ]
    return json.dumps({"format": "lowwater-graph", "version": 1, "tensors": tensors, "ops": ops})


def main() -> None:
    example = build_example()
    print("".join(f"{title:>12}" for title in ("ranks", "collectives", *FAMILIES, "plan", "check")))
    with tempfile.TemporaryDirectory() as folder:
        graph, plan = Path(folder, "graph.json"), Path(folder, "plan.json")
        for ranks, keys in SIZES:
            graph.write_text(unordered_graph(keys))
            seconds = [ordering_seconds(example, family, ranks, keys) for family in FAMILIES]
            seconds.append(command_seconds("plan", *[graph] * ranks, "-o", plan))
            seconds.append(command_seconds("check", *[graph] * ranks, "--plan", plan))
            print(f"{ranks:>12}{keys:>12}" + "".join(f"{value:>12.2f}" for value in seconds))


if __name__ == "__main__":
    main()
