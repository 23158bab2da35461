"""Decides how one step's backward runs: online, by a known plan, or by a new one."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from lowwater import _core
from lowwater.errors import BudgetError
from lowwater.torch import compat
from lowwater.torch.planning.budget import CALLERS_SCALARS, automatic_bytes
from lowwater.torch.planning.courses import NEVER, Courses, Known
from lowwater.torch.planning.outcome import Outcome
from lowwater.torch.recording import ties
from lowwater.torch.recording.deferring import nodes
from lowwater.torch.recording.deferring.slicer import Slicer
from lowwater.torch.recording.rehearsal import Rehearsal, Seed
from lowwater.torch.running.lines import running_line
from lowwater.torch.trace import CPU

Seeds = Callable[[], Sequence[Seed]]

# A step that has made this share of its budget by an earlier step's very calls is taken for it.
_RECOGNIZED_SHARE = 16
# A backward that does not fit whole makes values in pieces, if they exceed these shares in turn.
_LIFTED_SHARES = (4, 12)
# Outputs that take this share of the budget may decide it, so we wait to see if they are kept.
_OUTPUTS_SHARE = 16
# A plan is made again from what was measured, if that differs by more than this.
_MISJUDGED = 0.02
# A step that stays under this share of the budget, gradients and all, is not worth recording.
_DOZING_SHARE = 8
# Before any backward has been seen, a node is expected to make so many of the largest value.
_NODE_RESULTS = 3
_MOST_REVISIONS = 2
_UNKNOWN_WEIGHTS_SHARE = 4


class Decisions:
    def __init__(
        self,
        step: _core.Recorder,
        slicer: Slicer,
        courses: Courses,
        outcome: Outcome,
        first_node: int,
    ) -> None:
        self._step: _core.Recorder = weakref.proxy(step)
        self._slicer = slicer
        self._recorder = weakref.ref(step)
        self._courses, self._limit, self._outcome = courses, courses.limit, outcome
        self._first_node = first_node
        self._guess: Known | None = None
        self._known: Known | None = None
        """The course that this step is expected to take."""
        self._budget = 0
        outcome.start_step()
        self._earlier_budget = outcome.budget
        """That of the steps before it in one block, whose peak is the block's."""
        self._largest_weight = 0
        self.is_waiting = False
        """The verdict waits for the backward's start."""
        self.device = CPU
        self.can_rehearse = True

    @property
    def is_following(self) -> bool:
        return self._followed() is not None

    def start(self, models: Sequence[nn.Module]) -> None:
        step, courses, limit = self._step, self._courses, self._limit
        if models and limit.is_automatic and limit.bytes is None:
            weights = (w for model in models for w in model.parameters() if w.requires_grad)
            limit.observe(self.device, weights)
        bytes_ = limit.granted if limit.is_lowest else limit.bytes
        if bytes_ is None and limit.is_automatic:
            # Only the forward will show which weights need room for gradients and state.
            bytes_ = automatic_bytes(self.device, ()) // _UNKNOWN_WEIGHTS_SHARE
        step.set_limit(
            max((bytes_ or 0) - CALLERS_SCALARS, 0), limit.share, bytes_ is None or limit.is_lowest
        )
        with courses.lock:
            self._slicer.evaluator.may_derive = courses.claims_early_gradients
            step.follow(courses.guides())
            latest = courses.recent[0] if courses.recent else None
            if latest and courses.trusts_beginnings and courses.wants_plan(latest):
                self._guess = latest
                step.watch(latest.course, (latest.budget or 0) // _RECOGNIZED_SHARE)

    def meet_inputs(self) -> bool:
        """Returns whether a step with inputs of this size has fitted."""
        courses, size = self._courses, self._outcome.input_bytes
        with courses.lock:
            # One that is no larger than a step with much room to spare is only counted.
            if size is not None and courses.roomy is not None and size <= courses.roomy[0]:
                self._step.waking_bytes = (self._limit.bytes or 0) // _DOZING_SHARE
            elif size is not None and (usual := courses.usual_for(size)):
                self._step.follow([courses.plan(usual).guide], ignores_sizes=True)
            return size is not None and any(k.input_bytes == size for k in courses.recent)

    def recognize(self) -> None:
        """The step has begun just as the last one did, so a plan for that is likely to serve."""
        assert self._guess is not None
        with self._courses.lock:
            self._courses.plan(self._guess)
            self._step.follow(self._courses.guides())

    def settle(self, seeds: Seeds, outputs_bytes: int) -> None:
        """The forward is over. Raises `BudgetError` if the backward is seen not to fit."""
        step, courses = self._step, self._courses
        with courses.lock:
            if step.waking_bytes and courses.roomy is not None:
                self._outcome.known, self._outcome.budget = courses.roomy[1], self._limit.granted
                return
            step.waking_bytes, courses.device = 0, self.device
            if self._limit.offload is not None:
                self._limit.offload.place(self.device)  # Only now is it sure that there is one.
            self._largest_weight = step.trained_bytes()[1]
            self._limit.observe(
                self.device, step.trained(), held=self._least_seen() + CALLERS_SCALARS
            )
            needs = step.needs()
            known = self._followed()
            if self._guess is not None and self._guess.planned and known is not self._guess:
                courses.trusts_beginnings, self._guess = False, None
            if known is not None and self._budget_of(known) >= self._least_seen():
                self._adopt(known, self._budget_of(known), needs, seeds)
            elif not self._settle_by_experience(needs, seeds):
                step.guard_sources(needs.largest)
                self._foresee(seeds(), needs, outputs_bytes)
            # That runs much of the forward again, which may not fit beside the first gradients.
            if outputs_bytes <= CALLERS_SCALARS:
                step.catch_up()

    def resume(self, seeds: Sequence[Seed]) -> None:
        """A backward begins, and the caller has kept of the outputs what it wants."""
        if self.is_waiting and seeds:
            self.is_waiting = False
            with self._courses.lock:
                self._foresee(seeds, self._step.needs(), outputs_bytes=0)

    def conclude(self, tolerance: int) -> None:
        """A backward is over. Learn from it, and raise if it held more than the budget."""
        step, courses, limit = self._step, self._courses, self._limit
        measured = self._outcome.account.peak
        if step.waking_bytes:
            if measured > step.waking_bytes:
                courses.roomy = None
            if measured > limit.granted + tolerance:
                raise limit.refusal(limit.granted, measured, "a backward like none before", False)
            return
        course, expected = step.course(), self._known
        needs = course.needs()
        with courses.lock:
            if self._slicer.summary().unclaimed_flops:
                courses.claims_early_gradients = False
            same = next((k for k in courses.recent if k.course.identity == course.identity), None)
            known = same
            if known is None or self._was_misjudged(known, needs):
                # A foreseen course stands for this one, though its events may differ.
                known = same or (expected if expected and not expected.sightings else None)
                known = self._measured(course, needs, known, same is not None)
            known.sightings, known.input_bytes = known.sightings + 1, self._outcome.input_bytes
            courses.remember(known)
            budget = max(self._budget, known.budget or 0, self._earlier_budget)
            self._outcome.known, self._outcome.budget = known, budget
            size, weights = self._outcome.input_bytes, step.trained_bytes()[0]
            is_roomy = (
                max(measured, known.plain_bytes) + weights < (limit.bytes or 0) // _DOZING_SHARE
            )
            is_plain = self.device == CPU and not (
                courses.settings.compile or known.slicing.is_used
            )
            courses.roomy = (size, known) if is_roomy and is_plain and size is not None else None
            if limit.is_lowest:
                limit.grant(measured + CALLERS_SCALARS)
            elif measured > budget + tolerance:
                known.revisions += 1
                raise courses.refusal(known, budget, measured)

    def out_of_memory(self) -> BudgetError:
        least = self._least_seen()
        return BudgetError(
            f"The step cannot fit in its budget. It needs more than {least} bytes by"
            f" {running_line()}, and the machine has too little memory to find out how much more.",
            least,
        )

    def _followed(self) -> Known | None:
        planned = (k for k in self._courses.recent if k.planned)
        return next((k for k in planned if k.planned and self._step.follows(k.planned.guide)), None)

    def _least_seen(self) -> int:
        """No budget under this has held, unless the plan is what sets the budget."""
        return 0 if self._limit.is_lowest else self._outcome.account.peak

    def _budget_of(self, known: Known) -> int:
        return max(known.budget or self._courses.plan(known).peak_bytes, self._earlier_budget)

    def _budget_for(self, plain_bytes: int) -> int:
        limit = self._limit
        return (
            limit.granted
            if limit.is_lowest
            else max(limit.for_peak(plain_bytes), self._earlier_budget)
        )

    def _adopt(self, known: Known, budget: int, needs: _core.Needs, seeds: Seeds | None) -> None:
        """Expect a backward like that of `known`. With `seeds`, the sources are still to guard."""
        step, limit = self._step, self._limit
        self._known, self._budget = known, limit.grant(budget)
        self._outcome.known, self._outcome.budget = known, budget
        self._outcome.foreseen_floor = max(self._outcome.foreseen_floor, known.needs.floor)
        # The loss's own gradient is among the caller's scalars, and must not upset a tight plan.
        step.set_limit(max(budget - CALLERS_SCALARS // 2, 0), 0, limit.is_lowest)
        growth = max(known.growth_to(needs, self._largest_weight), 1)
        step.set_backward_bytes(int(known.needs.growth * growth), known.sightings > 0)
        self._slicer.expect(known.slicing.lifted_bytes)
        if seeds is None:
            return
        if max(known.plain_bytes * growth, needs.plain) > budget or self._slicer.has_deferred:
            step.guard_sources(needs.largest)
        if self._slicer.watches_backward or self._courses.has_ties:
            self._hook(seeds())

    def _settle_by_experience(self, needs: _core.Needs, seeds: Seeds) -> bool:
        """Whether an earlier course shows that this one fits, with no rehearsal."""
        step, courses = self._step, self._courses
        course = step.course()
        alike = [k for k in courses.recent if k.slicing.is_used or not self._slicer.has_deferred]
        for known in sorted(alike, key=lambda k: k.slicing.lifted_bytes, reverse=True):
            growth = known.growth_to(needs, self._largest_weight)
            beyond = (known.plain_bytes - known.needs.plain_forward) * min(growth, 1)
            budget = self._budget_for(needs.plain + int(beyond))
            is_as_sliced = known.slicing.lifted_bytes == NEVER or growth == 1
            if (
                courses.settings.strategy == "search"
                and is_as_sliced
                and max(known.needs.online * max(growth, 1), self._least_seen())
                <= budget - CALLERS_SCALARS
            ):
                self._adopt(known, budget, needs, seeds)
                return True
        for known in alike:
            is_same = course.begins(known.course)
            if is_same or (known.planned and known.slicing.lifted_bytes == NEVER):
                planned = courses.plan(known)
                budget = self._budget_of(known)
                if (
                    course.is_no_larger_than(known.course)
                    and (is_same or not self._limit.share)
                    and max(planned.peak_bytes, self._least_seen()) <= budget
                ):
                    step.follow([planned.guide], ignores_sizes=not is_same)
                    self._adopt(known, budget, needs, seeds)
                    return True
        return False

    def _foresee(self, seeds: Sequence[Seed], needs: _core.Needs, outputs_bytes: int) -> None:
        step, limit = self._step, self._limit
        hard = limit.bytes
        step.set_backward_bytes(_NODE_RESULTS * needs.largest + self._largest_weight, False)
        if not limit.is_lowest:
            # A share can only turn out larger than this.
            step.set_limit(max(self._budget_for(needs.plain) - CALLERS_SCALARS, 0), 0, False)
        if hard is None or self._least_seen() <= hard:
            for lifted in self._ladder(needs):
                known = self._rehearse(seeds, lifted, is_strict=hard is not None)
                if known is not None and self._fits(known, needs):
                    self._hook(seeds)
                    return
                if hard is not None and outputs_bytes > hard / _OUTPUTS_SHARE:
                    self.is_waiting, self._budget = True, hard
                    self._outcome.known, self._outcome.budget = (
                        known or self._rehearse((), NEVER),
                        hard,
                    )
                    return
        finest = needs.largest // 64 if self._courses.settings.may_split else NEVER
        held, known = self._outcome.account.peak, self._rehearse(seeds, finest)
        assert known is not None
        if hard is not None and self._least_seen() > hard:
            self._courses.plan(known)
        elif self._fits(known, needs):
            self._hook(seeds)
            return
        refusals = [self._courses.refusal(known, known.budget or 0, self._outcome.account.peak)]
        # Slices have operands to keep, and may need more than the whole values did.
        if finest != NEVER and not self._slicer.has_deferred:
            whole = self._rehearse(seeds, NEVER)
            assert whole is not None
            refusals.append(self._courses.refusal(whole, known.budget or 0, held))
        raise min(refusals, key=lambda refusal: refusal.least_bytes)

    def _hook(self, seeds: Sequence[Seed]) -> None:
        roots = [node for node, _, _ in seeds]
        if self._slicer.watches_backward:
            nodes.hook(self._slicer, roots, self._first_node)
        if self._courses.has_ties:
            ties.hook(roots, self._first_node)

    def _ladder(self, needs: _core.Needs) -> Iterator[int]:
        yield NEVER
        if self._courses.settings.may_split:
            budget = max(self._budget_for(needs.plain), self._limit.granted)
            yield from (b for share in _LIFTED_SHARES if (b := budget // share) < needs.largest)

    def _rehearse(
        self, seeds: Sequence[Seed], lifted: int, is_strict: bool = False
    ) -> Known | None:
        """The course that the step would take, unless `is_strict` and that passes the limit."""
        step, recorder = self._step, self._recorder()
        assert recorder is not None
        self._slicer.expect(lifted)
        step.set_strict(is_strict)
        step.begin_rehearsal()
        is_refused = False
        try:
            if self.can_rehearse:
                around_node = partial(nodes.run_as_hooked, self._slicer, self._first_node)
                with torch.no_grad(), compat.without_torch_function():
                    rehearsal = Rehearsal(recorder, self._first_node, around_node)
                    rehearsal.run(seeds)
                self._courses.has_ties |= bool(rehearsal.tied)
            else:
                step.unpack_in_reverse()
        except RuntimeError as error:
            is_refused = step.was_refused or isinstance(error, torch.OutOfMemoryError)
            if not (is_strict and is_refused):
                raise
        finally:
            slicing = self._slicer.summary()
            course = step.end_rehearsal()
            step.set_strict(False)
        if is_refused:
            return None
        needs = course.needs()
        plain = slicing.plain_bytes(needs)
        budget = self._budget_for(plain) or None
        return Known(course, needs, budget, self._largest_weight, slicing)

    def _fits(self, known: Known, needs: _core.Needs) -> bool:
        """Finds a way through `known` if there is one, and takes it."""
        courses, limit = self._courses, self._limit
        # A short batch may not halve as a full one did, but the full one's memory is there.
        budgets = [known.budget, *[limit.granted] * (limit.granted > (known.budget or 0))]
        for known.budget in (*budgets, *[None] * limit.is_lowest):
            budget, known.planned = known.budget, None
            is_search = courses.settings.strategy == "search"
            if budget is not None and known.needs.floor + CALLERS_SCALARS > budget:
                continue
            if budget is None or not is_search or known.needs.online + CALLERS_SCALARS > budget:
                planned = courses.plan(known)
                if budget is not None and planned.peak_bytes > budget and courses.recent:
                    planned = courses.plan(known, thoroughly=True)
                if budget is not None and planned.peak_bytes > budget:
                    continue
                self._step.follow([planned.guide])
            courses.remember(known)
            self._adopt(known, self._budget_of(known), needs, None)
            return True
        return False

    def _was_misjudged(self, known: Known, needs: _core.Needs) -> bool:
        if known.revisions >= _MOST_REVISIONS:
            return False
        is_off = abs(needs.plain - known.needs.plain) > _MISJUDGED * needs.plain
        is_followed = known.planned is not None and self._step.follows(known.planned.guide)
        return (is_off and not known.sightings) or (is_followed and self._step.has_improvised)

    def _measured(
        self, course: _core.Course, needs: _core.Needs, old: Known | None, is_same: bool
    ) -> Known:
        if old is not None and is_same and old.sightings:
            course = course.covering(old.course)
            needs = course.needs()
        slicing = self._slicer.summary()
        budget: int | None = self._budget
        if self._limit.share:
            plain = slicing.plain_bytes(needs)
            budget = max(self._budget, self._limit.for_peak(plain))
        known = Known(course, needs, budget, self._largest_weight, slicing)
        if old is not None:
            budget = None if old.budget is None else budget
            known = replace(
                known, budget=budget, sightings=old.sightings, revisions=old.revisions + 1
            )
            self._courses.remember(known, instead_of=old)
        return known
