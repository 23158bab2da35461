"""Compares the planner's cost of each operator with its measured time.

Usage: cost_model.py [MODEL...]
"""

import sys
import time
from collections import defaultdict
from statistics import correlation, median
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import ZOO

from lowwater.torch.kernels import costs, operators
from lowwater.torch.trace import CPU, Call, Ref, Value, leaves, map_leaves


def cost_of(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    values: list[Value] = []

    def traced(arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            return arg
        values.append(Value(Ref(len(values), arg.dtype, tuple(arg.shape), arg.stride()), CPU))
        return values[-1].layout

    refs = map_leaves(args, traced)
    results = tuple(traced(r).value if torch.is_tensor(r) else None for r in leaves(result))
    draw = 0 if operators.may_draw(op, args, kwargs) else None
    call = Call(op, refs, kwargs, results, draw=draw)
    return costs.cost(call, costs.flops(call, values), values, CPU)


class Stopwatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, int, float]] = []

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.process_time()
        result = op(*args, **kwargs or {})
        seconds = time.process_time() - start
        if not op.is_view and not any(word in str(op) for word in ("view", "empty")):
            self.calls.append((str(op), cost_of(op, args, kwargs or {}, result), seconds))
        return result


def measure(name: str, show_kinds: bool) -> None:
    """Only a forward's calls are ever repeated. With no graph kept, memory is reused as then."""
    case, runs = ZOO[name](), []
    for _ in range(3):
        with torch.no_grad(), Stopwatch() as stopwatch:
            case.loss(case.model, *case.inputs)
        runs.append(stopwatch.calls)
    rows = [(*same[0][:2], median(call[2] for call in same)) for same in zip(*runs, strict=True)]
    total = sum(row[2] for row in rows)
    rate = total / sum(row[1] for row in rows)
    near = sum(seconds for _, cost, seconds in rows if seconds / 2 <= cost * rate <= 2 * seconds)
    fit = correlation([row[1] for row in rows], [row[2] for row in rows])
    print(f"{name:12} correlation {fit:.2f}; {near / total:.0%} of the time is predicted within 2x")
    kinds: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for kind, cost, seconds in rows:
        kinds[kind][0] += seconds / total
        kinds[kind][1] += cost * rate / total
    longest = sorted(kinds.items(), key=lambda kind: -kind[1][0])
    for kind, (measured, predicted) in longest[: 8 * show_kinds]:
        print(f"  {kind:60} measured {measured:5.1%}, predicted {predicted:5.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model in sys.argv[1:] or ZOO:
        measure(model, show_kinds=bool(sys.argv[1:]))
