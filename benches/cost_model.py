"""Compares the planner's cost of each operator with its measured time.

Usage: cost_model.py [MODEL...]
"""

import sys
import time
from collections import defaultdict
from statistics import correlation, median
from typing import Any
from unittest.mock import patch

from zoo import ZOO

import lowwater
from lowwater.torch.kernels import costs, execution
from lowwater.torch.rewriting import fusing
from lowwater.torch.trace import CPU


# Only the traced route has the backward's calls too, and they are wanted unfused.
@patch.object(fusing, "fuse", lambda trace: trace)
def measure(name: str, show_kinds: bool) -> None:
    case = ZOO[name]()
    step = lowwater.fit(case.loss, "100%", compile=True)
    step(case.model, *case.inputs).backward()
    samples: dict[tuple[int, str, int], list[float]] = defaultdict(list)
    execute = execution.execute

    def timed(call: Any, values: Any, *rest: Any) -> Any:
        start = time.process_time()
        written = execute(call, values, *rest)
        elapsed = time.process_time() - start
        cost = costs.cost(call, costs.flops(call, values), values, CPU)
        samples[id(call), call.kind, cost].append(elapsed)
        return written

    with patch.object(execution, "execute", timed):
        for _ in range(3):
            step(case.model, *case.inputs).backward()
    rows = [(kind, cost, median(times)) for (_, kind, cost), times in samples.items()]
    total = sum(row[2] for row in rows)
    rate = total / sum(row[1] for row in rows)
    near = sum(seconds for _, cost, seconds in rows if 0.5 <= cost * rate / seconds <= 2)
    fit = correlation([row[1] for row in rows], [row[2] for row in rows])
    print(f"{name:12} correlation {fit:.2f}; {near / total:.0%} of the time is predicted within 2x")
    kinds: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for kind, cost, seconds in rows:
        kinds[kind][0] += seconds / total
        kinds[kind][1] += cost * rate / total
    for kind, (measured, predicted) in sorted(kinds.items(), key=lambda k: -k[1][0])[
        : 12 * show_kinds
    ]:
        print(f"  {kind:60} measured {measured:5.1%}, predicted {predicted:5.1%}")


if __name__ == "__main__":
    for model in sys.argv[1:] or ZOO:
        measure(model, show_kinds=bool(sys.argv[1:]))
