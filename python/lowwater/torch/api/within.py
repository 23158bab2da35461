"""`within`: one budget for all the forwards and backwards in a block."""

import os
import sys
import threading
from typing import Literal

from cachetools import LRUCache

from lowwater.plan import Plan
from lowwater.torch.planning.budget import Budget
from lowwater.torch.planning.courses import Courses
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.outcome import Outcome
from lowwater.torch.planning.settings import Settings, parse_offload
from lowwater.torch.recording import scope
from lowwater.torch.recording.scope import Scope
from lowwater.torch.running.places import Offload
from lowwater.torch.trace import CPU

_by_line: LRUCache[object, Courses] = LRUCache(16)
"""A loop enters a new `within` at every step, so what is learnt is kept by the user's line."""
_finding = threading.Lock()


class Run:
    """A context manager, which may be entered again. `plan_of` takes it."""

    def __init__(self, courses: Courses) -> None:
        self._courses = courses
        self._scopes: list[Scope | None] = []
        self._outcome: Outcome | None = None

    @property
    def plan(self) -> Plan | None:
        return self._outcome.plan() if self._outcome else None

    def __enter__(self) -> "Run":
        if scope.is_open():  # The outer of two budgets holds.
            self._scopes.append(None)
            return self
        opened = Scope(self._courses, (), CPU)
        self._outcome = opened.outcome
        try:
            opened.open()
            self._scopes.append(opened)
        except BaseException:
            opened.leave()
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if opened := self._scopes.pop():
            try:
                opened.close(error=error)
            except BaseException:
                opened.leave()
                raise


def within(
    budget: int | float | str | None = None,
    *,
    strategy: Literal["search", "checkpoints"] = "search",
    exact: bool = False,
    offload: bool | str | os.PathLike[str] | None = None,
) -> Run:
    """Give one budget to every forward and backward inside a `with` block.

    The arguments are those of `fit`. An optimizer's step inside the block is outside the budget.
    """
    settings = Settings(Budget.parse(budget), strategy, exact, offload=parse_offload(offload))
    caller = sys._getframe(1)
    key = (caller.f_code, caller.f_lineno, settings)
    with _finding:
        if key not in _by_line:
            far = Offload(settings.offload) if settings.offload else None
            _by_line[key] = Courses(settings, Limit(settings.budget, far))
        return Run(_by_line[key])
