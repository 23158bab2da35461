"""Keeps schedules on disk beside Inductor's cache, so that a later process need not search."""

import hashlib
import json
from contextlib import suppress
from typing import Any

import lowwater
from lowwater import _core
from lowwater.torch.compat import inductor
from lowwater.torch.planning import search as searching


def search(graph: _core.Graph, **options: Any) -> "_core.Planned":
    """What the search gives. The checker judges a stored schedule as it does a new one."""
    folder = inductor.cache_folder()
    if folder is None or options.get("strategy", "search") != "search":
        return searching.search(graph, **options)
    question = json.dumps([lowwater.__version__, graph.to_json(), options], sort_keys=True)
    path = folder / "lowwater" / f"{hashlib.sha256(question.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError, TypeError, OverflowError):  # It is absent or damaged.
        schedule, peak, proved = json.loads(path.read_bytes())
        budget = options.get("budget")
        outcome = searching.as_scheduled(graph, schedule, peak if budget is None else budget)
        outcome["fits"] = budget is None or outcome["peak_bytes"] <= budget
        outcome["proved"] = bool(proved)
        return outcome
    outcome = searching.search(graph, **options)
    with suppress(OSError):  # The step runs as well without it.
        path.parent.mkdir(parents=True, exist_ok=True)
        _core.write_file(
            path, json.dumps([outcome["schedule"], outcome["peak_bytes"], outcome["proved"]])
        )
    return outcome
