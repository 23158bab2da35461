"""CPU time and peak memory of each command, at a usual size and at ten times that."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import scale_inputs as inputs
from process import Run, run

# TFLite models are built as the tests build them.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

CPU_LIMIT_SECONDS = 600


@dataclass
class Case:
    line: str
    make: Callable[[Path, int, str], inputs.Arguments]
    usual: int
    unit: str
    status: int = 0


CASES = {
    "plan": Case("plan", inputs.training_step, 2000, "operators"),
    "budget": Case("plan --budget 25%", inputs.training_step, 2000, "operators"),
    "sweep": Case("plan --sweep", inputs.training_step, 500, "operators"),
    "report": Case("plan --budget 100% --report", inputs.training_step, 2000, "operators"),
    "fan": Case("plan", inputs.fan, 10_000, "readers"),
    "ranks": Case("plan --budget 50%", inputs.ranks, 64, "ranks"),
    "onnx": Case("plan", inputs.onnx_model, 1000, "ONNX nodes"),
    "check": Case("check", inputs.planned_step, 2000, "operators"),
    "pack": Case("pack", inputs.buffers, 10_000, "buffers"),
    "shrink": Case("shrink", inputs.tflite_model, 500, "operators"),
    "run": Case("run --threads 1", inputs.onnx_run, 1000, "ONNX nodes"),
    "explain": Case("explain", inputs.dumps, 16, "dumps", status=1),
    "mst": Case("mst", inputs.points, 100_000, "points"),
    "cluster": Case("cluster", inputs.points, 100_000, "points"),
}


def measure(lowwater: str, case: Case, size: int) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder, line = Path(name), case.line.split()
        # Another process makes the input, since this one's size would count in the peak.
        with ProcessPoolExecutor(1) as maker:
            arguments = maker.submit(case.make, folder, size, lowwater).result()
        if line[-1] == "--report":
            line.append(str(folder / "report.html"))
        if line[0] not in ("check", "explain"):
            arguments += ["-o", folder / "output"]
        result = run(lowwater, *line, *arguments, cpu_seconds=CPU_LIMIT_SECONDS)
    if result.status != case.status:
        sys.exit(f"{case.line} ended with status {result.status}: {result.stderr}")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    installed = Path(sys.executable).with_name("lowwater")
    parser.add_argument("cases", nargs="*", help=f"by default, all of: {' '.join(CASES)}")
    parser.add_argument("--lowwater", default=str(installed), help="the command to measure")
    parser.add_argument("--times", type=int, default=10, help="the factor on the usual size")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    larger = f"at {arguments.times}x"
    seconds, rss = f"CPU s | CPU s {larger}", f"Peak RSS, MiB | MiB {larger}"
    print(f"| Command | Usual size | {seconds} | Ratio of times | {rss} | Ratio of RSS |")
    print("|---" * 8 + "|")
    for case in (CASES[name] for name in arguments.cases or CASES):
        sizes = case.usual, case.usual * arguments.times
        usual, large = (measure(arguments.lowwater, case, size) for size in sizes)
        print(
            f"| `{case.line}` | {case.usual:,} {case.unit} "
            f"| {usual.cpu_seconds:.2f} | {large.cpu_seconds:.2f} "
            f"| {large.cpu_seconds / usual.cpu_seconds:.1f} "
            f"| {usual.peak_mib:.0f} | {large.peak_mib:.0f} "
            f"| {large.peak_mib / usual.peak_mib:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
