"""Arenas of ONNX models, and of TFLite models as TFLite Micro reports them, beside their peers'."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from process import run

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# A beam search of width 2,000, or the file's order with in-place reuse. Neither is packed.
PEER_PEAK = {
    "hrnet_w18_small": 4_014_080,
    "inception_v3": 8_297_856,
    "minilm": 2_031_616,
    "nasnetalarge": 25_485_680,
    "pnasnet5large": 25_042_208,
}
PRINT_ALLOCATIONS = """
import sys
from tflite_micro import runtime
runtime.Interpreter.from_file(sys.argv[1], arena_size=1 << 22).print_allocations()
"""


def lowwater(*arguments: object) -> tuple[dict, float]:
    result = run(sys.executable, "-m", "lowwater", *arguments, "--json")
    answer = json.loads(result.stdout)
    if not result.succeeded:
        sys.exit(answer["error"])
    return answer, result.cpu_seconds


def measured_arena(path: Path) -> str:
    command = [sys.executable, "-c", PRINT_ALLOCATIONS, path]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    found = re.search(r"total (\d+) bytes", report)
    return f"{int(found[1]):,}" if found else "does not run"


def row(name: str, *cells: str) -> None:
    print(f"{name:<26}" + "".join(f"{cell:>14}" for cell in cells))


def onnx_table() -> None:
    row("ONNX", "file order", "peer's peak", "our arena", "lower bound", "CPU s")
    for name, peer in PEER_PEAK.items():
        answer, seconds = lowwater("plan", DATA / "onnx" / f"{name}.onnx")
        rank = answer["ranks"][0]
        sizes = rank["plain_peak_bytes"], peer, rank["arena_bytes"], rank["order_bound_bytes"]
        row(name, *(f"{size:,}" for size in sizes), f"{seconds:.2f}")


def tflite_table(output: Path) -> None:
    row("TFLite Micro", "stock", "default", "reference", "min", "added products", "flash", "CPU s")
    for path in sorted(DATA.glob("tflite*/**/*.tflite")):
        cells = [measured_arena(path)]
        for flags in [], ["--kernels", "reference"], ["--budget", "min"]:
            answer, seconds = lowwater("shrink", path, "-o", output, "--word-size", 64, *flags)
            cells.append(measured_arena(output) if answer["changed"] else cells[0])
        added = f"{answer['added_multiplications']:.1%}", f"{answer['added_flash_bytes']:,}"
        row(path.stem[:26], *cells, *added, f"{seconds:.2f}")


if __name__ == "__main__":
    if not DATA.is_dir():
        sys.exit(f"{DATA} is absent")
    onnx_table()
    print()
    with tempfile.TemporaryDirectory() as folder:
        tflite_table(Path(folder) / "shrunk.tflite")
