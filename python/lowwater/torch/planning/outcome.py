"""What `plan_of` reports from."""

from dataclasses import dataclass, field

from lowwater import _core
from lowwater.plan import Plan
from lowwater.torch.planning.courses import Courses, Known


@dataclass
class Outcome:
    """What became of a scope's steps. It holds nothing of their tensors."""

    courses: Courses
    account: _core.Account
    known: Known | None = None
    budget: int = 0
    graphs: int = 1
    input_bytes: int | None = None
    _step: object = None
    _plan: tuple[object, Plan] | None = field(default=None, repr=False)

    def note(self, step: object, known: Known | None, budget: int) -> None:
        """Of the steps in one block, the one that needs most is reported."""
        is_larger = self.known is None or (known and known.whole_bytes >= self.known.whole_bytes)
        if step == self._step or is_larger:
            self._step, self.known = step, known
        self.budget = budget

    def plan(self) -> Plan | None:
        if self.known is None:
            return None
        state = (self.known, self.budget, self.account.peak)
        if self._plan is None or self._plan[0] != state:
            with self.courses.lock:
                self._plan = state, self.courses.report(*state, self.graphs)
        return self._plan[1]
