"""One graph for all of a broken step: its graphs in turn, with the eager code between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowwater.torch.lowering.lowered import Lowered, Mark, Record, graph_json
from lowwater.torch.running.program import Program


@dataclass(frozen=True)
class Outside:
    """The bytes that no graph's schedule decides. Gap `i` comes just before graph `i`."""

    forward_gaps: tuple[int, ...]
    forwards: tuple[int, ...]
    backward_gaps: tuple[int, ...]
    backwards: tuple[int, ...]


Halves = tuple[Lowered, Lowered]
"""Where a graph's forward and its backward come from: the same, unless it saves nothing."""


class Joint:
    def __init__(self, graphs: Sequence[Halves], outside: Outside) -> None:
        self._graphs = graphs
        self.is_whole = all(forward is backward for forward, backward in graphs)
        self._tensors: list[Record] = []
        self.ops: list[Record] = []
        self._sources: list[tuple[int, Lowered, int] | None] = []
        self._openings: list[tuple[range, int | None, bool]] = []
        self._indices: dict[tuple[int, bool, int], int] = {}
        self._phase = 0
        for index, (forward, backward) in enumerate(graphs):
            for lowered in dict.fromkeys((forward, backward)):
                prefix = _prefix(index, lowered)
                self._tensors += (_renamed(tensor, prefix) for tensor in lowered.tensors.values())

        for index in range(len(graphs)):
            self._add_half(index, False, outside.forward_gaps[index], outside.forwards[index])
        self._add_gap("between the forward and the backward", outside.forward_gaps[-1])
        self.backward_phase = self._phase + 1
        for index in reversed(range(len(graphs))):
            self._add_half(index, True, outside.backward_gaps[index + 1], outside.backwards[index])
        self._add_gap("at the end of the backward", outside.backward_gaps[0])
        self.json = graph_json(self._tensors, self.ops, [])

    def compose(self, programs: Sequence[tuple[Program, Program]]) -> list[int]:
        """The schedule that running each graph's programs amounts to."""
        schedule: list[int] = []
        for opening, index, is_backward in self._openings:
            schedule += opening
            if index is not None:
                program = programs[index][is_backward]
                cut = len(program.forward)
                half = program.schedule[cut:] if is_backward else program.schedule[:cut]
                schedule += (
                    self._indices[index, program.lowered is self._graphs[index][0], op]
                    for op in half
                )
        return schedule

    def project(self, schedule: Sequence[int]) -> list[Program]:
        """Each graph's share of `schedule`, where every graph is whole."""
        shares: list[list[int]] = [[] for _ in self._graphs]
        for source in (self._sources[op] for op in schedule):
            if source is not None:
                shares[source[0]].append(source[2])
        return [
            Program(halves[0], share) for halves, share in zip(self._graphs, shares, strict=True)
        ]

    def describe(self, op: int) -> str:
        source = self._sources[op]
        return source[1].describe(source[2]) if source else str(self.ops[op]["kind"])

    def _add_gap(
        self, where: str, peak: int, index: int | None = None, is_backward: bool = False
    ) -> None:
        first = len(self.ops)
        self._add_own({"kind": f"the eager code {where}", "workspace": peak, "writes": []})
        self._openings.append((range(first, first + 1 + (index is not None)), index, is_backward))

    def _add_own(self, op: Record) -> None:
        self._phase += 1
        self.ops.append(
            {"name": f"eager_{len(self.ops)}", "reads": [], "cost": 0, "phase": self._phase} | op
        )
        self._sources.append(None)

    def _add_half(self, index: int, is_backward: bool, gap: int, beside: int) -> None:
        lowered = self._graphs[index][is_backward]
        prefix = _prefix(index, lowered)
        where = f"before the {'backward' if is_backward else 'forward'} of graph {index + 1}"
        self._add_gap(where, gap, index, is_backward)
        ballast = f"beside_{len(self.ops)}"
        self._tensors.append({"name": ballast, "bytes": beside})
        tangents = [prefix + name for name in lowered.tangents] if is_backward else []
        self._add_own({"kind": f"what is held {where}", "writes": [ballast, *tangents]})

        self._phase += 1
        is_whole = self._graphs[index][0] is self._graphs[index][1]
        for position, (operator, op) in enumerate(zip(lowered.operators, lowered.ops, strict=True)):
            if operator.is_backward == is_backward or not is_whole:
                renamed: Record = _renamed(op, prefix) | {"phase": self._phase}
                if isinstance(operator.action, Mark):
                    renamed["reads"].append(ballast)
                self._indices[index, lowered is self._graphs[index][0], position] = len(self.ops)
                self.ops.append(renamed)
                self._sources.append((index, lowered, position))


def _prefix(index: int, lowered: Lowered) -> str:
    return f"{lowered.part.name.lower()}{index + 1}."


def _renamed(record: Record, prefix: str) -> Record:
    names = {key: prefix + record[key] for key in ("name", "overwrites") if key in record}
    lists = (key for key in ("reads", "writes", "after", "reuses") if key in record)
    return record | names | {key: [prefix + name for name in record[key]] for key in lists}
