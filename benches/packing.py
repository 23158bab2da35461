"""`lowwater pack` beside MiniMalloc on hard problems, and beside the load on large ones."""

import argparse
import csv
import json
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from process import CPU_LIMIT_SECONDS, Run, run

BUFFERS = Path(__file__).resolve().parents[2] / "shared" / "data" / "buffers"
CAPACITY = 1 << 20
# The best of MiniMalloc, idealloc and OmniMalloc, as a share above the load.
BEST_PEER = {"resnet50": 0, "G_1": 0, "pangu_2.6B": 0.0076, "S_1": 0.0139, "Y_1": 0.0036}

Row = tuple[str, int, int, int]


def read(path: Path) -> list[Row]:
    with path.open() as file:
        rows = csv.DictReader(file)
        return [(r["id"], int(r["lower"]), int(r["upper"]), int(r["size"])) for r in rows]


def write(path: Path, rows: Sequence[Row]) -> Path:
    with path.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows([("id", "lower", "upper", "size"), *rows])
    return path


def shuffled_and_reversed(rows: Sequence[Row]) -> list[Row]:
    end = max(upper for _, _, upper, _ in rows)
    mirrored = [(name, end - upper, end - lower, size) for name, lower, upper, size in rows]
    random.Random(0).shuffle(mirrored)
    return mirrored


def generated(count: int) -> list[Row]:
    """Mostly brief buffers and some lasting ones, with sizes over four orders of magnitude."""
    generator = random.Random(0)
    rows = []
    for index in range(count):
        lower = generator.randrange(count)
        length = generator.randint(1, count // 20 if generator.random() < 0.1 else 40)
        size = generator.randint(1, 16) << generator.randint(8, 18)
        rows.append((str(index), lower, lower + length, size))
    return rows


def hard_problems(lowwater: str, minimalloc: str | None, scratch: Path) -> None:
    print(f"CPU s to fit in {CAPACITY} bytes; * is no fit within {CPU_LIMIT_SECONDS} s")
    print(f"{'':<8}{'ours':>9}{'MiniMalloc':>12}  shuffled, reversed: ours{'MiniMalloc':>12}")
    widths, totals, output = [9, 12, 26, 12], [0.0] * 4, scratch / "out.csv"
    for path in sorted(BUFFERS.glob(f"minimalloc/*.{CAPACITY}.csv")):
        runs: list[Run | None] = []
        for table in path, write(scratch / "mirror.csv", shuffled_and_reversed(read(path))):
            runs.append(run(lowwater, "pack", table, "--capacity", CAPACITY, "-o", output))
            flags = f"--capacity={CAPACITY}", f"--input={table}", f"--output={output}"
            runs.append(run(minimalloc, *flags) if minimalloc else None)
        cells = [f"{'' if r.succeeded else '*'}{r.cpu_seconds:.2f}" if r else "-" for r in runs]
        totals = [sum_ + (r.cpu_seconds if r else 0) for sum_, r in zip(totals, runs, strict=True)]
        print(f"{path.name[0]:<8}" + "".join(map(str.rjust, cells, widths)), flush=True)
    cells = [f"{total:.2f}" if total else "-" for total in totals]
    print(f"{'total':<8}" + "".join(map(str.rjust, cells, widths)) + "\n")


def large_problems(lowwater: str, paths: Sequence[Path], scratch: Path) -> None:
    print(f"{'':<12}{'buffers':>9}{'above load':>12}{'best peer':>11}{'CPU s':>7}{'MiB':>6}  stop")
    for path in paths:
        result = run(lowwater, "pack", path, "--json", "-o", scratch / "out.csv")
        answer = json.loads(result.stdout)
        excess = answer["height_bytes"] / answer["load_bytes"] - 1
        peer = f"{BEST_PEER[path.stem]:.2%}" if path.stem in BEST_PEER else "-"
        print(
            f"{path.stem:<12}{answer['buffers']:>9}{excess:>12.4%}{peer:>11}"
            f"{result.cpu_seconds:>7.2f}{result.peak_mib:>6.0f}  {answer['stop']}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    installed = Path(sys.executable).with_name("lowwater")
    parser.add_argument("--lowwater", default=str(installed), help="the command to measure")
    parser.add_argument(
        "--minimalloc", default=os.environ.get("MINIMALLOC"), help="its binary, or set MINIMALLOC"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if BUFFERS.is_dir():
            hard_problems(arguments.lowwater, arguments.minimalloc, scratch)
        else:
            print(f"skipping the real problems: {BUFFERS} is missing\n")
        paths = sorted(BUFFERS.glob("idealloc/*.csv"), key=lambda path: path.stat().st_size)
        paths.append(write(scratch / "generated.csv", generated(100_000)))
        large_problems(arguments.lowwater, paths, scratch)


if __name__ == "__main__":
    main()
