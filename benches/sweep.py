"""How long a sweep takes, and how near its costs are to those of planning at each budget."""

import json
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def plan(model: Path, *options: object) -> tuple[dict[str, Any], float]:
    """The command's answer, and its CPU seconds."""
    line = [sys.executable, "-m", "lowwater", "plan", str(model), "--json", *map(str, options)]
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    answer = subprocess.run(line, capture_output=True, check=False).stdout
    return json.loads(answer), resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def compare(model: Path) -> None:
    answer, seconds = plan(model, "--sweep", "--budget", "1EiB")
    fresh = [plan(model, "--budget", point["budget_bytes"]) for point in answer["sweep"]]
    gaps = [
        100 * (planned["ranks"][0]["added_cost"] - point["added_cost"])
        for point, (planned, _) in zip(answer["sweep"], fresh, strict=True)
        if planned["ok"]
    ]
    print(
        f"{model.stem:<18}{len(fresh):>7}{len(gaps):>5}{min(gaps):>+10.2f}{max(gaps):>+10.2f}"
        f"{seconds:>9.1f}{sum(seconds for _, seconds in fresh):>11.1f}",
        flush=True,
    )


def main() -> None:
    graphs = [path for path in sorted(DATA.glob("graphs/*.json")) if path.stem != "best"]
    models = [Path(name) for name in sys.argv[1:]] or [*graphs, *sorted(DATA.glob("onnx/*.onnx"))]
    print("added cost when planned at the budget, less that shown, in points of percent")
    print(f"{'':<18}{'points':>7}{'fit':>5}{'least':>10}{'most':>10}{'CPU s':>9}{'afresh s':>11}")
    for model in models:
        compare(model)


if __name__ == "__main__":
    main()
