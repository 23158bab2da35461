"""Runs a step that Dynamo cuts into several graphs, under one budget.

A step that has not been seen runs each graph *lean*: at its least peak, saving nothing. Once its
forward is over, its graphs are planned together into a *script*. A later step follows the script
for as long as it holds no more than that step did, and otherwise drops what it saved and is lean.
Either way, the checker proves the whole step before its backward starts.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lowwater.errors import CaptureError
from lowwater.plan import Plan, Reach
from lowwater.torch import devices, planner, private
from lowwater.torch.broken import backward_outline
from lowwater.torch.broken.backward_outline import Outline, Turn
from lowwater.torch.broken.joint import Outside
from lowwater.torch.broken.ledger import Ledger
from lowwater.torch.broken.library import Choice, Request
from lowwater.torch.broken.scripts import Proof, Scripts
from lowwater.torch.broken.wrappers import Wrapper, sharding_reserve
from lowwater.torch.capture import origins
from lowwater.torch.capture.template import Used
from lowwater.torch.lowering.lowered import (
    CALLERS_SCALARS,
    Lowered,
    Part,
    Surroundings,
    carried_bytes,
)
from lowwater.torch.running import bridge
from lowwater.torch.running.invocation import Invocation

_EAGER_CODE = 'Part of the step runs outside its graphs. Operators named "eager" stand for that.'


class BrokenStep:
    """One call of a fitted step."""

    is_whole_step = False

    def __init__(self, scripts: Scripts, arguments: Any) -> None:
        tensors = [leaf for leaf in private.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        device = devices.main_device(tensor.device for tensor in tensors)
        self.ledger = Ledger(device, self._demand, self._before_change)
        self._scripts, self._library, self._limit = scripts, scripts.library, scripts.limit
        self._sizes = tuple(size for tensor in tensors for size in tensor.shape)
        with planner.lock:
            script = scripts.find(self._sizes)
        self._script = script if script is not None and script.choices else None
        self._first_node = private.next_sequence_number()
        self._cause = ""
        self._sharding_reserve = 0
        self._invocations: list[Invocation] = []
        self._forwards: list[Choice] = []
        self._backwards: list[Choice] = []
        self._carried: list[int] = []
        self._gaps = [0]
        self._beside: list[int] = []
        self._freed_after: Counter[int | None] = Counter({None: CALLERS_SCALARS})
        """Bytes live at the end of the forward, by the graph whose backward frees them."""
        self._outline: Outline | None = None

    def note(self, cause: str) -> None:
        """Remember why the step is not one graph."""
        self._cause = self._cause or cause

    def call(self, invocation: Invocation, args: Sequence[Any]) -> list[Any]:
        if self._scripts.settings.strategy != "search":
            raise CaptureError(f'strategy="checkpoints" needs one graph, but {self._why_broken()}')
        trace = invocation.shape.likely
        if self.ledger.device == devices.CPU != trace.device:
            self.ledger.move_to(trace.device)
        inputs = invocation.run.inputs()
        for value in invocation.shape.template.changed_inputs:
            self._before_change(private.storage_id(inputs[value]))
        self._carried.append(carried_bytes(trace, self.ledger.device))
        beside = self.ledger.live + sum(self._carried)
        with planner.lock:
            choice = self._choose_forward(invocation, beside + self._reserve)
        outputs = bridge.call(invocation, args, choice.program, choice.request.used, self)
        self._invocations.append(invocation)
        self._forwards.append(choice)
        self._beside.append(beside)
        self._gaps.append(0)
        self.ledger.follow([*outputs, *invocation.run.held()], args)
        self._demand(self.ledger.live)
        if not invocation.shape.template.likely_used:
            invocation.run.release()  # It has no backward.
        return outputs

    def finish(self, result: Any) -> None:
        """The forward is over. Prove that the backward will fit, or raise."""
        roots = backward_outline.likely_roots(result, self.ledger.scalars())
        keys = enumerate(invocation.shape.template.results_kind for invocation in self._invocations)
        known = {key[0]: self._scripts.used[key] for key in keys if key in self._scripts.used}
        device = self.ledger.device
        with private.without_dispatch_modes(), planner.lock:
            outline = backward_outline.outline(
                roots, self._invocations, known, self._first_node, device
            )
            self._note_lifetimes()
            self._limit.observe(device, outline.trained)
            self._outline = replace(outline, trained=[])
            if not self._settle_on_script(self._outline):
                self._settle_lean(self._outline, may_plan=True)

    def before_backward(self, invocation: Invocation, used: Used) -> None:
        if self._outline is None:
            raise CaptureError(
                f"{origins.running_line()}: a fitted step cannot run a backward itself."
                " Return the loss, and call backward on that."
            )
        index = self._invocations.index(invocation)
        planned = self._backwards[index]
        is_spent = planned.request.part is Part.WHOLE and invocation.program is None
        is_newly_retained = private.is_graph_retained() and not self._scripts.is_retained
        if used != planned.request.used or is_spent or is_newly_retained:
            if is_spent or used != planned.request.used:
                invocation.drop_saved()
            self._scripts.is_retained |= is_newly_retained
            self._expect(self._outline, index, used)
            with planner.lock:
                self._settle_lean(self._outline, may_plan=False)
        self._shed(self._invocations[index + 1 :])  # Their turn has passed.
        invocation.program, invocation.used = self._backwards[index].program, used

    @property
    def _reserve(self) -> int:
        """Bytes set aside all through the step for FSDP2's buffers."""
        if not self._sharding_reserve and Wrapper.FSDP in self.ledger.wrappers:
            self._sharding_reserve = sharding_reserve()
        return self._sharding_reserve

    def _demand(self, live: int) -> None:
        self._gaps[-1] = max(self._gaps[-1], live + sum(self._carried))
        if (
            self._script is not None
            and self._gaps[-1] + self._reserve
            > self._script.outside.forward_gaps[len(self._gaps) - 1]
        ):
            self._leave_script()

    def _before_change(self, storage: int) -> None:
        for invocation in self._invocations:
            self.ledger.follow(invocation.run.copy_inputs_on(storage))

    def _choose_forward(self, invocation: Invocation, beside: int) -> Choice:
        if choice := self._scripted(invocation, beside):
            return choice
        self._leave_script()
        return self._lean_forward(invocation, beside, invocation.run.inputs())

    def _scripted(self, invocation: Invocation, beside: int) -> Choice | None:
        script, index = self._script, len(self._invocations)
        if (
            script is None
            or index >= len(script.choices)
            or beside > script.outside.forwards[index]
        ):
            return None
        return self._library.follow(
            script.choices[index], invocation.shape, invocation.run.inputs()
        )

    def _leave_script(self) -> None:
        if self._script is not None:
            self._script = None
            self._shed(self._invocations)

    @staticmethod
    def _shed(invocations: Sequence[Invocation]) -> None:
        for invocation in invocations:
            if invocation.program is not None and invocation.shape.likely.can_resume:
                invocation.drop_saved()

    def _room(self, beside: int) -> float:
        return math.inf if self._limit.bytes is None else self._limit.bytes - beside

    def _lean_forward(
        self, invocation: Invocation, beside: int, inputs: Mapping[int, Tensor]
    ) -> Choice:
        shape = invocation.shape
        request = Request(
            shape, shape.template.likely_used, Part.FORWARD, Surroundings(False, shape.held)
        )
        if not shape.likely.can_resume:
            every = frozenset(shape.template.receivers)
            request = replace(
                request, part=Part.WHOLE, around=Surroundings(False, shape.held, every)
            )
        return self._library.lean(request, self._room(beside), inputs)

    def _note_lifetimes(self) -> None:
        """A storage that only runs hold dies with the first of them. Any other may last."""
        holders: dict[int, list[int]] = {}
        for index, invocation in enumerate(self._invocations):
            self._freed_after[index] += self._carried[index]
            for tensor in (*invocation.run.inputs().values(), *invocation.run.held()):
                holders.setdefault(private.storage_id(tensor), []).append(index)
        for storage, size, tensors in self.ledger.storages():
            runs = holders.get(storage, [])
            self._freed_after[runs[0] if len(runs) >= tensors and runs else None] += size

    def _outside(self, outline: Outline) -> Outside:
        held = [sum(self._freed_after.values())]
        for index, turn in reversed(list(enumerate(outline.turns))):
            is_freed = bool(turn.used) and not self._scripts.is_retained
            held.insert(0, held[0] - self._freed_after[index] * is_freed)
        gaps = tuple(gap + live for gap, live in zip(outline.gaps, held, strict=True))
        backwards = tuple(
            turn.beside + live for turn, live in zip(outline.turns, held[1:], strict=True)
        )
        moments = (self._gaps, self._beside, gaps, backwards)
        return Outside(*(tuple(size + self._reserve for size in sizes) for sizes in moments))

    def _expect(self, outline: Outline, index: int, used: Used) -> None:
        """Allow for a graph's unforeseen gradients, and for any that earlier graphs may get."""
        surprised = self._invocations[index]
        if used == outline.turns[index].used:
            return
        self._scripts.used[index, surprised.shape.template.results_kind] = used
        outline.turns[index] = replace(outline.turns[index], used=used)
        for position in range(index + 1):
            invocation, turn = self._invocations[position], outline.turns[position]
            outline.turns[position] = Turn(
                turn.used, turn.waiting | invocation.non_leaves, turn.beside
            )

    def _request(self, index: int, turn: Turn, part: Part) -> Request:
        invocation = self._invocations[index]
        return Request(
            invocation.shape, turn.used, part, Surroundings(False, invocation.held, turn.waiting)
        )

    def _settle_on_script(self, outline: Outline) -> bool:
        if self._script is None:
            return False
        for choice, turn in zip(self._forwards, outline.turns, strict=True):
            if (
                choice.request.used != turn.used
                or not choice.request.around.waiting >= turn.waiting
            ):
                return False
        outside = self._outside(outline)
        proof = self._scripts.prove([(choice, choice) for choice in self._forwards], outside)
        if proof.peak_bytes > self._limit.granted:
            return False
        self._backwards = self._forwards
        unsplit, budget = self._unsplit(outline), self._limit.granted
        self._report(proof, self._forwards, unsplit, outside, budget, self._script.lean_bytes)
        return True

    def _settle_lean(self, outline: Outline, may_plan: bool) -> None:
        self._leave_script()
        outside = self._outside(outline)
        halves = []
        for index, (invocation, turn) in enumerate(
            zip(self._invocations, outline.turns, strict=True)
        ):
            forward = backward = self._forwards[index]
            if invocation.shape.likely.can_resume:
                inputs = invocation.run.inputs()
                forward = self._lean_forward(invocation, outside.forwards[index], inputs)
                room = self._room(outside.backwards[index])
                backward = self._library.lean(
                    self._request(index, turn, Part.RESUMED), room, inputs
                )
            halves.append((forward, backward))
        self._backwards = [backward for _, backward in halves]
        proof = self._scripts.prove(halves, outside)

        limit, unsplit = self._limit, self._unsplit(outline)
        wanted = (
            proof.peak_bytes
            if limit.is_lowest
            else limit.for_peak(self._scripts.unplanned(unsplit, outside).peak_bytes)
        )
        budget = max(wanted, limit.granted)
        if proof.peak_bytes > budget:
            culprit = f"{proof.joint.describe(proof.outcome['peak_op'] or 0)}; {self._why_broken()}"
            raise limit.refusal(budget, proof.peak_bytes, culprit, is_proved=False)
        limit.grant(budget)

        lean_peak, choices = proof.peak_bytes, [choice for pair in halves for choice in pair]
        if may_plan and halves and self._scripts.wants_script(self._sizes, outside, lean_peak):
            graphs = [
                self._whole(index, outline.turns[index], pair) for index, pair in enumerate(halves)
            ]
            script = self._scripts.write(self._sizes, graphs, outside, budget, lean_peak)
            if script.choices:
                proof = self._scripts.prove(
                    [(choice, choice) for choice in script.choices], outside
                )
        self._report(proof, choices, unsplit, outside, budget, lean_peak)

    def _whole(
        self, index: int, turn: Turn, lean: tuple[Choice, Choice]
    ) -> tuple[Request, int, Lowered]:
        """The graph to plan a script for, split as finely as the lean step needed."""
        request = self._request(index, turn, Part.WHOLE)
        inputs = self._invocations[index].run.inputs()
        for variant in range(max(choice.variant for choice in lean), -1, -1):
            if lowered := self._library.graph(request, variant, inputs):
                return request, variant, lowered
        raise AssertionError("every trace has its first variant")

    def _unsplit(self, outline: Outline) -> list[Lowered]:
        graphs = []
        for index, turn in enumerate(outline.turns):
            request = self._request(index, turn, Part.WHOLE)
            graph = self._library.graph(request, 0, None)
            if graph is not None and graph.floor <= self._room(0):
                graph = self._library.graph(request, 0, self._invocations[index].run.inputs())
            assert graph is not None
            graphs.append(graph)
        return graphs

    def _report(
        self,
        proof: Proof,
        choices: Sequence[Choice],
        unsplit: Sequence[Lowered],
        outside: Outside,
        budget: int,
        lean_peak: int,
    ) -> None:
        unplanned = self._scripts.unplanned(unsplit, outside)
        is_split = any(choice.variant for choice in choices)
        peak = max(proof.peak_bytes, lean_peak if self._script is None else 0)
        plan = Plan(
            peak_bytes=peak,
            budget_bytes=budget,
            plain_peak_bytes=unplanned.peak_bytes,
            floor_bytes=max((graph.floor for graph in unsplit), default=0),
            extra_flops=_added(proof.flops, sum(graph.flops for graph in unsplit)),
            extra_cost=_added(proof.cost, sum(graph.cost for graph in unsplit)),
            split=is_split,
            graphs=len(unsplit),
            checkpoints=(),
            graph_json=proof.joint.json,
            plan_json=proof.outcome["plan_json"],
            unplanned_json=unplanned.json,
            backward_phase=proof.joint.backward_phase,
            reach=None if is_split else Reach(unplanned.json, least_bytes=lean_peak),
            notes=(_EAGER_CODE, *_lean_notes(proof, peak)),
        )
        self._scripts.report(plan)

    def _why_broken(self) -> str:
        return self._cause or "part of the step runs outside any graph"


def _lean_notes(proof: Proof, peak: int) -> tuple[str, ...]:
    if not proof.joint.is_whole:
        return ("Each backward runs its forward again. Those runs are not drawn as repeats.",)
    if peak > proof.peak_bytes:
        return ("The peak is that of the first step. The charts show later ones, which hold less.",)
    return ()


def _added(total: int, plain: int) -> float:
    return max(0.0, total / plain - 1) if plain else 0.0
