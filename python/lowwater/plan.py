"""What a fitted step will do, as `plan_of` reports it."""

import html
import os
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import overload

from lowwater import _core

_IN_SLICES = "some operators run in slices, so sums differ from eager's by rounding"


@dataclass(frozen=True)
class Checkpoint:
    """A tensor that `strategy="checkpoints"` keeps for the backward."""

    tensor: str
    module: str
    bytes: int


@dataclass(frozen=True)
class Point:
    """A budget that `fit` meets, and the checked plan found for it."""

    budget_bytes: int
    peak_bytes: int
    extra_cost: float
    extra_flops: float

    def __str__(self) -> str:
        return (
            f"budget={self.budget_bytes} ({show_bytes(self.budget_bytes)})"
            f" for {self.extra_flops:.1%} more FLOPs and {self.extra_cost:.1%} more cost"
        )


@dataclass(frozen=True)
class Report:
    """A plan's page, which a notebook shows inline."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        # The sandbox gives the page an origin of its own, from which it cannot reach the notebook.
        return (
            '<iframe sandbox="allow-scripts" title="Lowwater plan"'
            ' style="width: 100%; height: 720px; border: 0; resize: vertical"'
            f' srcdoc="{html.escape(self.html)}"></iframe>'
        )


@dataclass(frozen=True)
class Reach:
    """The budgets for which `fit` plans one graph. Others may get other slices, or a refusal."""

    graph: _core.Graph
    least_bytes: int = 0
    most_bytes: int | None = None


@dataclass(frozen=True)
class Plan:
    """A checked plan for one training step. Fractions are of the step with nothing recomputed."""

    peak_bytes: int
    """An upper bound on what the forward and its backward hold at once."""
    budget_bytes: int
    plain_peak_bytes: int
    """The peak with nothing recomputed."""
    floor_bytes: int
    """The largest single operator before any splitting: recomputing cannot go lower."""
    extra_flops: float
    """Added matrix, convolution and attention FLOPs: 0.1 is 10%."""
    extra_cost: float
    """Added cost, which also counts the bytes moved and the time lost to transfers."""
    split: bool
    """Whether operators run in slices, which changes the order of sums."""
    graphs: int
    """How many graphs Dynamo cut the step into, under `compile=True`: 0 if it was left to the
    recorder. Otherwise it is 1."""
    checkpoints: tuple[Checkpoint, ...]
    peak_cause: str
    """The operator at the peak, with its module and line."""
    graph: _core.Graph = field(repr=False)
    plan_json: str = field(repr=False)
    unplanned: _core.Graph = field(repr=False)
    """The graph whose peak is `plain_peak_bytes`."""
    backward_phase: int = field(repr=False)
    reach: Reach | None = field(repr=False)
    """What to sweep. There is none if other budgets cannot be foreseen from this plan."""
    notes: tuple[str, ...] = field(repr=False)
    """What the report must say of how the step differs from its graph."""
    listing: Callable[[], str] = field(repr=False, compare=False)
    measured_bytes: int | None = None
    """The most that the latest call has really held, its backward included once that has run."""
    offloaded_bytes: int = 0
    """What the step sends to the far place, and under `total=` all that lives there."""
    traffic: str = field(default="", repr=False)
    """A sentence on the step's transfers, if it has any."""
    job: str = field(default="", repr=False)
    """A sentence on how a total is divided, if there is one."""

    @property
    def graph_json(self) -> str:
        """The text that `save_graph` writes."""
        return self.graph.to_json()

    def source(self) -> str:
        """The schedule as straight-line Python, which for one compiled graph is the code that runs.

        For a recorded step it lists the calls that are repeated, without their other arguments.
        """
        return self.listing()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan, which `lowwater check` proves against the file from `save_graph`."""
        _core.write_file(path, self.plan_json)

    def save_graph(self, path: str | os.PathLike[str]) -> None:
        """Write the graph that was planned, as `lowwater plan` reads it."""
        _core.write_file(path, self.graph_json)

    def sweep(self) -> tuple[Point, ...]:
        """Budgets that `fit` meets at this size, from the least upwards, with the cost of each.

        The first call takes a few times as long as planning did.
        """
        return self._curve

    @overload
    def report(self, path: None = None, *, sweep: bool = False) -> Report: ...
    @overload
    def report(self, path: str | os.PathLike[str], *, sweep: bool = False) -> None: ...
    def report(
        self, path: str | os.PathLike[str] | None = None, *, sweep: bool = False
    ) -> Report | None:
        """Write one HTML page that shows the plan or, with no `path`, return it for a notebook.

        With `sweep`, the page also draws what each budget costs.
        """
        curve = [astuple(point) for point in self.sweep()] if sweep else []
        slices = f"{_IN_SLICES.capitalize()}, and the peak may lie below the floor."
        if self.unplanned is self.graph:
            slices += (
                " The “Before” curve shows the step in slices with nothing recomputed,"
                " so it need not reach “Peak before”, which is without slices."
            )
        job = [f"The job has a {self.job}."] * bool(self.job)
        page = _core.report(self, curve, [*self.notes, *[slices] * self.split, *job])
        if path is None:
            return Report(page)
        _core.write_file(path, page)
        return None

    @cached_property
    def _curve(self) -> tuple[Point, ...]:
        rows = []
        if (reach := self.reach) is not None:
            from lowwater.progress import progress  # The command starts faster without tqdm.

            with progress("sweeping") as report:
                rows = _core.sweep(
                    reach.graph,
                    least=reach.least_bytes,
                    most=reach.most_bytes,
                    progress=report,
                )
        own = Point(self.budget_bytes, self.peak_bytes, self.extra_cost, self.extra_flops)
        return tuple(Point(*row) for row in rows) or (own,)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __str__(self) -> str:
        lines = [
            f"peak {show_bytes(self.peak_bytes)}, from {show_bytes(self.plain_peak_bytes)}"
            f" (budget {show_bytes(self.budget_bytes)}, floor {show_bytes(self.floor_bytes)}),"
            f" for {self.extra_flops:.1%} more FLOPs and {self.extra_cost:.1%} more cost"
        ]
        measured = "" if self.measured_bytes is None else show_bytes(self.measured_bytes)
        lines.append(
            f"measured {measured}; " * bool(measured) + f"the peak is at {self.peak_cause}"
        )
        lines += filter(None, (self.traffic, self.job))
        if self.split:
            lines.append(_IN_SLICES)
        lines += [f"keeps {c.tensor} ({show_bytes(c.bytes)}) {c.module}" for c in self.checkpoints]
        return "\n".join(lines)


def show_bytes(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,} bytes"
