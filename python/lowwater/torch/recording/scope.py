"""The stretch of the user's code that one budget covers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from lowwater import _core
from lowwater.errors import BudgetError, CaptureError
from lowwater.torch import compat
from lowwater.torch.compat import patches
from lowwater.torch.compat.dispatcher import dispatcher, library
from lowwater.torch.kernels import devices
from lowwater.torch.planning.courses import Courses
from lowwater.torch.planning.outcome import Outcome
from lowwater.torch.recording import bindings, gauges, interception
from lowwater.torch.recording.rehearsal import Seed
from lowwater.torch.recording.step import Step
from lowwater.torch.running import heap

_opened = 0


def is_open() -> bool:
    return interception.thread.scope is not None


def opened() -> int:
    """How many scopes the process has had."""
    return _opened


@dataclass
class _Context:
    account: _core.Account
    courses: Courses
    models: Sequence[nn.Module]
    outcome: Outcome
    gauge: gauges.Gauge | None = None


class Scope:
    """Records from `open` to `close`. Each backward that frees all that was saved ends a step."""

    def __init__(self, courses: Courses, models: Sequence[nn.Module], device: torch.device) -> None:
        _connect()
        if courses.limit.library_bytes is None and (card := devices.likely_card(device)):
            courses.limit.library_bytes = devices.start_libraries(card)
        # Under a total, the optimizer's temporaries take the step's room.
        heap.begin(courses, may_keep=courses.settings.total is None)
        account = _core.Account()
        self.outcome = Outcome(courses, account)
        self._context = _Context(account, courses, models, self.outcome)
        self.step = Step(self._context, device)
        self.traced_refusal: BudgetError | None = None
        """If the recorder refuses the step too, the one that asks for less is raised."""
        self._is_cancelled = self._has_hooks = self._has_run_backward = False

    def open(self, input_bytes: int | None = None) -> None:
        """With the size of its inputs, a step that has had room to spare need not be recorded."""
        self.outcome.input_bytes = input_bytes
        self.step.meet_inputs()
        global _opened
        _opened += 1
        interception.while_open.enter(self)
        interception.thread.scope = self
        self._push()
        self.resume()

    def leave(self) -> None:
        """Undoes as much of `open` as is in force. Ctrl-C may have cut that or `close` short."""
        self._step_out()
        self.pause()

    def _step_out(self) -> None:
        interception.thread.scope = None
        interception.while_open.leave(self)
        self._pop()

    def close(self, result: Any = None, error: BaseException | None = None) -> None:
        """Raises `BudgetError` if the step, or the backward that is to come, does not fit."""
        step = self.step
        self._step_out()
        try:
            if (
                error is None
                and not self._is_cancelled
                and (step.saved or not self._has_run_backward)
            ):
                step.end_forward(result)
            else:
                step.is_recording = False
                step.close()
        except RuntimeError as failure:
            error, traced = failure, self.traced_refusal
            if (
                traced
                and isinstance(failure, BudgetError)
                and traced.least_bytes < failure.least_bytes
            ):
                raise traced from None
            raise
        finally:
            self.step.stop_counting()
            if isinstance(error, BudgetError) or step.was_refused:
                step.roll_back()
                _core.release_pool()
            if error is not None and step.was_refused:
                raise step.decisions.out_of_memory() from error

    def budget_for_slices(self) -> int | None:
        """The budget, if it is known by now and slices are allowed."""
        courses = self._context.courses
        return courses.limit.bytes if courses.settings.may_split else None

    def pause(self) -> None:
        self.step.is_recording = False
        self.step.stop_counting()

    def resume(self) -> None:
        self.step.is_recording = True
        self.step.start_counting(is_scope=True)

    def cancel(self) -> None:
        """Another route takes the step over."""
        self.pause()
        self._is_cancelled = True

    def _push(self) -> None:
        self.step.push_mode()
        self._has_hooks = compat.are_saved_tensor_hooks_allowed()
        if self._has_hooks:
            compat.push_saved_tensor_hooks(self.step.pack, _core.unpack)

    def _pop(self) -> None:
        if compat.innermost_mode() is self.step:
            compat.pop_mode()
        if compat.innermost_packer() is self.step:
            compat.pop_saved_tensor_hooks()

    def _is_innermost(self) -> bool:
        is_packing = not self._has_hooks or compat.innermost_packer() is self.step
        return is_packing and (bool(self.step.waking_bytes) or compat.innermost_mode() is self.step)

    def run_backward(self, seeds: Sequence[Seed], run: Callable[[], Any]) -> Any:
        """The backward is counted and not recorded."""
        step, is_lifted = self.step, self._is_innermost()
        step.is_recording = False
        if is_lifted:
            self._pop()
        try:
            step.begin_own_backward(seeds)
            gradients = run()
            step.end_backward()
        finally:
            step.slicer.is_in_node = False
            step.leave_backward()
            self._has_run_backward = True
            if is_lifted and step.saved == step.slicer.outliving:
                step.close()
                self.step = Step(self._context, step.decisions.device)
            if is_lifted:
                self._push()
            self.step.is_recording = True
        return gradients

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Our own work inside the step is neither recorded nor counted."""
        self.pause()
        try:
            with self.without_hooks(), compat.without_dispatch_modes():
                yield
        finally:
            self.resume()

    @contextmanager
    def without_hooks(self) -> Iterator[None]:
        is_lifted = self._has_hooks and compat.innermost_packer() is self.step
        if is_lifted:
            compat.pop_saved_tensor_hooks()
        try:
            yield
        finally:
            if is_lifted:
                compat.push_saved_tensor_hooks(self.step.pack, _core.unpack)


@cache
def _connect() -> None:
    """What these install stays for the life of the process."""
    try:
        _core.count_allocations(library("c10"))
        _core.connect_torch(bindings)
        if (known := dispatcher()) is not None:
            _core.shorten_dispatch(Step, known)
    except RuntimeError as error:
        raise CaptureError(f"cannot count what torch allocates: {error}") from error
    interception.watch_optimizers()
    patches.mend_matrix_rank()
