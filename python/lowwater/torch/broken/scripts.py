"""Plans all the graphs of a broken step together, and keeps the result for later steps."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from lowwater import _core
from lowwater.plan import Plan
from lowwater.torch import planner
from lowwater.torch.broken.joint import Joint, Outside
from lowwater.torch.broken.library import Choice, Library, Request
from lowwater.torch.capture.template import REMEMBERED_SIZES, Used
from lowwater.torch.limit import Limit
from lowwater.torch.lowering.lowered import Lowered
from lowwater.torch.planner import Settings

# A step that keeps taking new paths at one size would be planned again and again. It stays lean.
_MOST_PLANS_A_SIZE = 4

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Script:
    """How to run a step like one that was seen. With no choices, lean is the best found."""

    sizes: Sizes
    outside: Outside
    choices: tuple[Choice, ...]
    lean_bytes: int
    """The peak of that step, which ran lean. A smaller budget would have refused it."""

    def covers(self, sizes: Sizes) -> bool:
        if len(sizes) != len(self.sizes):
            return False
        return all(size <= most for size, most in zip(sizes, self.sizes, strict=True))


@dataclass(frozen=True)
class Proof:
    """The checker's verdict on one way to run a step."""

    joint: Joint
    outcome: "_core.Planned"
    cost: int
    flops: int

    @property
    def peak_bytes(self) -> int:
        return self.outcome["peak_bytes"]


@dataclass(frozen=True)
class Unplanned:
    """A step's graphs together, with nothing recomputed."""

    json: str
    peak_bytes: int


class Scripts:
    """What one fitted step remembers from call to call."""

    def __init__(self, settings: Settings, limit: Limit, report: Callable[[Plan], None]) -> None:
        self.settings, self.limit, self.report = settings, limit, report
        self.library = Library(settings)
        self.used: dict[tuple[int, Hashable], Used] = {}
        """Which results got a gradient, by a graph's position and kind, where that surprised."""
        self.is_retained = False
        """Whether a backward has retained its graph."""
        self._scripts: LRUCache[Sizes, Script] = LRUCache(REMEMBERED_SIZES)
        self._times_planned: Counter[Sizes] = Counter()
        self._proofs: LRUCache[Hashable, Proof] = LRUCache(REMEMBERED_SIZES)
        self._unplanned: LRUCache[Hashable, Unplanned] = LRUCache(REMEMBERED_SIZES)

    def find(self, sizes: Sizes) -> Script | None:
        covering = [script for script in self._scripts.values() if script.covers(sizes)]
        return min(covering, key=lambda script: sum(script.sizes), default=None)

    def prove(self, halves: Sequence[tuple[Choice, Choice]], outside: Outside) -> Proof:
        programs = tuple((forward.program, backward.program) for forward, backward in halves)
        if (programs, outside) not in self._proofs:
            joint = Joint([(f.lowered, b.lowered) for f, b in programs], outside)
            schedule = joint.compose(programs)
            peak = _core.check(joint.json, schedule)
            outcome = _core.plan(joint.json, budget=peak, known=schedule, reuse=True)
            cost, flops = (
                sum(joint.ops[op].get(key, 0) for op in schedule) for key in ("cost", "flops")
            )
            self._proofs[programs, outside] = Proof(joint, outcome, cost, flops)
        return self._proofs[programs, outside]

    def unplanned(self, graphs: Sequence[Lowered], outside: Outside) -> Unplanned:
        key = (tuple(graphs), outside)
        if key not in self._unplanned:
            joint = Joint([(graph, graph) for graph in graphs], outside)
            peak = _core.check(joint.json, list(range(len(joint.ops))))
            self._unplanned[key] = Unplanned(joint.json, peak)
        return self._unplanned[key]

    def wants_script(self, sizes: Sizes, outside: Outside, lean_bytes: int) -> bool:
        known = self._scripts.get(sizes)
        if known is not None and not known.choices and known.outside == outside:
            return False
        if self._times_planned[sizes] >= _MOST_PLANS_A_SIZE:
            self._scripts[sizes] = Script(sizes, outside, (), lean_bytes)
            return False
        return True

    def write(
        self,
        sizes: Sizes,
        graphs: Sequence[tuple[Request, int, Lowered]],
        outside: Outside,
        budget: int,
        lean_bytes: int,
    ) -> Script:
        """Search for the cheapest programs that are within `budget` together."""
        joint = Joint([(lowered, lowered) for _, _, lowered in graphs], outside)
        programs = joint.project(planner.search(joint.json, budget=budget)["schedule"])
        choices = tuple(
            Choice(request, variant, p)
            for (request, variant, _), p in zip(graphs, programs, strict=True)
        )
        fits = self.prove([(choice, choice) for choice in choices], outside).peak_bytes <= budget
        self._times_planned[sizes] += 1
        self._scripts[sizes] = Script(sizes, outside, choices if fits else (), lean_bytes)
        return self._scripts[sizes]
