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
    foreseen_floor: int = 0
    """A rehearsal may ask for more than the step then takes."""
    graphs: int = 1
    input_bytes: int | None = None
    _earlier: Known | None = None
    _plan: tuple[object, Plan] | None = field(default=None, repr=False)

    def start_step(self) -> None:
        self._earlier, self.known = self._largest(), None

    def plan(self) -> Plan | None:
        if (known := self._largest()) is None:
            return None
        state = (known, self.budget, self.account.peak)
        if self._plan is None or self._plan[0] != state:
            with self.courses.lock:
                self._plan = state, self.courses.report(*state, self.graphs)
        return self._plan[1]

    def _largest(self) -> Known | None:
        """Of the steps in one block, the one that needs most is reported."""
        steps = filter(None, (self.known, self._earlier))
        return max(steps, key=lambda k: k.slicing.plain_bytes(k.needs), default=None)
