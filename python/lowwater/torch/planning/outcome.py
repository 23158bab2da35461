"""What `plan_of` reports from."""

from dataclasses import dataclass, field

from lowwater import _core
from lowwater.plan import Plan
from lowwater.torch.planning.courses import Courses, Known


@dataclass
class Outcome:
    """What became of a scope's latest step. It holds nothing of the step's tensors."""

    courses: Courses
    account: _core.Account
    known: Known | None = None
    budget: int = 0
    graphs: int = 1
    input_bytes: int | None = None
    _plan: tuple[object, Plan] | None = field(default=None, repr=False)

    def plan(self) -> Plan | None:
        if self.known is None:
            return None
        state = (self.known, self.budget, self.account.peak)
        if self._plan is None or self._plan[0] != state:
            with self.courses.lock:
                self._plan = state, self.courses.report(*state, self.graphs)
        return self._plan[1]
