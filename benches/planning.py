"""The planner's added cost beside the best known, its least peaks, and its time at scale."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

from synthetic_graphs import FAMILIES, MIB, transformer

from lowwater import _core

GRAPHS = Path(__file__).resolve().parents[2] / "shared" / "data" / "graphs"
GOALS: dict[str, dict[str, Any]] = {
    "25%": {"percent": 25},
    "one forward": {},
    "min": {"least": True},
}
LAYERS_FOR_20_000_OPS = 417


def timed(graph: str, **goal: Any) -> tuple["_core.Planned", float]:
    """The plan, and the CPU seconds of all threads."""
    start = time.process_time()
    plan = _core.plan(_core.Graph.from_json(graph), **goal)
    return plan, time.process_time() - start


def against_best_known(best: dict[str, list[dict[str, Any]]]) -> None:
    print(
        f"{'':<12}{'budget MiB':>11}{'added':>9}{'best known':>12}{'ratio':>7}"
        f"{'bound':>9}{'CPU s':>7}"
    )
    ratios = []
    for name, rows in best.items():
        graph = (GRAPHS / f"{name}.json").read_text()
        for row in rows:
            plan, seconds = timed(graph, budget=row["budget_bytes"])
            ratios.append(plan["added_cost"] / row["added_cost"] if plan["fits"] else float("inf"))
            print(
                f"{name:<12}{row['budget_bytes'] / MIB:>11.0f}{plan['added_cost']:>9.2%}"
                f"{row['added_cost']:>12.2%}{ratios[-1]:>7.3f}{plan['added_cost_bound']:>9.2%}"
                f"{seconds:>7.2f}"
            )
    print(f"ratio: mean {sum(ratios) / len(ratios):.3f}, worst {max(ratios):.3f}\n")


def at_each_goal(graphs: dict[str, str]) -> None:
    print(
        f"{'':<26}{'operators':>10}{'goal':>13}{'plain MiB':>11}{'peak MiB':>10}{'floor MiB':>11}"
        f"{'added':>9}{'bound':>9}{'CPU s':>7}"
    )
    for name, graph in graphs.items():
        count = len(json.loads(graph)["ops"])
        for label, goal in GOALS.items():
            plan, seconds = timed(graph, **goal)
            print(
                f"{name:<26}{count:>10}{label:>13}{plan['plain_peak_bytes'] / MIB:>11.0f}"
                f"{plan['peak_bytes'] / MIB:>10.1f}{plan['floor_bytes'] / MIB:>11.1f}"
                f"{plan['added_cost']:>9.2%}{plan['added_cost_bound']:>9.2%}{seconds:>7.2f}"
                + ("" if plan["fits"] else "  does not fit")
            )


def main() -> None:
    graphs = {}
    if GRAPHS.is_dir():
        best = json.loads((GRAPHS / "best.json").read_text())["graphs"]
        against_best_known(best)
        graphs = {name: (GRAPHS / f"{name}.json").read_text() for name in best}
    else:
        print(f"skipping the real models: {GRAPHS} is missing\n")
    graphs |= {name: make() for name, make in FAMILIES.items()}
    graphs[f"transformer, {LAYERS_FOR_20_000_OPS} layers"] = transformer(LAYERS_FOR_20_000_OPS)
    at_each_goal(graphs)
    rss_unit = 1 if sys.platform == "darwin" else 1024
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit
    print(f"peak RSS of this whole process: {peak_rss / MIB:.0f} MiB")


if __name__ == "__main__":
    main()
