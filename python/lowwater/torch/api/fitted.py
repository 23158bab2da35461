"""The callable that stands in for the user's step."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowwater.plan import Plan
from lowwater.torch import compat
from lowwater.torch.job.job import Job
from lowwater.torch.planning.budget import Budget
from lowwater.torch.planning.courses import Courses
from lowwater.torch.planning.limit import Limit
from lowwater.torch.planning.settings import Settings
from lowwater.torch.recording import scope
from lowwater.torch.recording.scope import Scope
from lowwater.torch.running.places import Offload
from lowwater.torch.trace import CPU
from lowwater.torch.trainers.place import Place

if TYPE_CHECKING:
    from lowwater.torch.tracing.compiled import Compiled


class Fitted:
    """Calls `step` under a budget. A copy or a pickle keeps the budget and plans anew."""

    def __init__(
        self, step: Callable[..., Any], settings: Settings, optimizers: Sequence[Optimizer] = ()
    ) -> None:
        functools.update_wrapper(self, step, updated=())
        self.step = step
        self._place: Place | None = None
        """Where it stands in a trainer, if it does."""
        offload = Offload(settings.offload) if settings.offload else None
        self._courses = Courses(settings, Limit(settings.budget, offload))
        self.job = None if settings.total is None else Job(settings, offload)
        if self.job is not None:
            self.job.adopt(optimizers)
        self._compiled: Compiled | None = None
        self._latest: Callable[[], Plan | None] = lambda: None

    @property
    def plan(self) -> Plan | None:
        return self._latest()

    def stand_at(self, place: Place) -> None:
        self._place = place
        if self.job is not None:
            place.watch_optimizers(self.job.adopt)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or compat.is_being_traced() or _is_inside_a_budget():
            return self.step(*args, **kwargs)
        # A `torch.compile` around the training loop is kept out, if there can be one.
        call = _call_without_dynamo if "torch._dynamo" in sys.modules else Fitted._call
        return call(self, args, kwargs)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it from a module's `forward`."""
        return self.step.__code__

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Pickle looks functions and methods up by name, and would find this wrapper instead.
        owner, settings = getattr(self.step, "__self__", None), self._courses.settings
        if self.job is not None:  # A copy has no optimizer, so it keeps only the step's budget.
            count = self._courses.limit.bytes
            budget = Budget("bytes", count) if count else settings.budget
            settings = replace(settings, total=None, budget=budget)
        if isinstance(owner, nn.Module) and vars(owner).get("forward") is self:
            function = cast(MethodType, self.step).__func__
            own = None if function is type(owner).forward else function
            return _refit_forward, (owner, settings, own)
        name: str = getattr(self, "__qualname__", "")
        with suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return type(self), (self.step, settings)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = (
            getattr(self.step, "__self__", None),
            *args,
            *kwargs.values(),
            *(self._place.models() if self._place else ()),
        )
        models = [arg for arg in given if isinstance(arg, nn.Module)]
        tensors = list(_tensors_in((args, kwargs)))
        compiles = self._courses.settings.compile
        if self.job is not None:
            limit = self.job.limit_for([*models, *_named_by(self.step)], tensors)
            if limit is not self._courses.limit:
                self._courses, self._compiled = Courses(self._courses.settings, limit), None
            compiles &= not self.job.streams_weights
        devices = (tensor.device for tensor in tensors if not tensor.is_cpu)
        recording = Scope(self._courses, models, next(devices, CPU))
        try:
            recording.open(sum(t.numel() * t.itemsize for t in tensors) or None)
            try:
                with self._around(recording, tensors):
                    result, plan = self._run(recording, compiles, args, kwargs)
            except BaseException as error:
                recording.close(error=error)
                raise
            recording.close(result)
        except BaseException:
            recording.leave()
            raise
        self._latest = self.job.observe(recording.outcome, plan) if self.job else plan
        return result

    def _around(self, recording: Scope, tensors: list[Tensor]) -> AbstractContextManager[Any]:
        if self._place is None or self._place.around is None:
            return nullcontext()
        return self._place.around(recording, max(map(torch.numel, tensors), default=0))

    def _run(
        self, recording: Scope, compiles: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[[], Plan | None]]:
        if compiles:
            return self._compiled_route().call(recording, args, kwargs)
        recording.outcome.graphs = int(not self._courses.settings.compile)
        return self.step(*args, **kwargs), recording.outcome.plan

    def _compiled_route(self) -> "Compiled":
        if self._compiled is None:
            # Importing Dynamo takes a second.
            from lowwater.torch.tracing.compiled import Compiled

            self._compiled = Compiled(self.step, self._courses.settings, self._courses.limit)
        return self._compiled


class FittedFunction(Fitted):
    """It may decorate a method. Early Dynamo would also bind one that an instance holds."""

    def __get__(self, instance: object, _owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)


_call_without_dynamo = compat.without_dynamo(Fitted._call)


def _tensors_in(arg: Any) -> Iterator[Tensor]:
    """A tokenizer's batch is a mapping that torch's own flattening does not open."""
    if isinstance(arg, Tensor):
        yield arg
    elif isinstance(arg, Mapping | list | tuple):
        for member in arg.values() if isinstance(arg, Mapping) else arg:
            yield from _tensors_in(member)


def _named_by(step: Callable[..., Any]) -> list[nn.Module]:
    """The modules that a function takes from around it, or that a `partial` has been given."""
    if isinstance(step, functools.partial):
        named = [*step.args, *step.keywords.values(), *_named_by(step.func)]
    elif isinstance(step, FunctionType):
        found = inspect.getclosurevars(step)
        named = [*found.nonlocals.values(), *found.globals.values()]
    else:
        named = [step]
    return [thing for thing in named if isinstance(thing, nn.Module)]


def _is_inside_a_budget() -> bool:
    """The outer of two budgets holds."""
    return scope.is_open()


# Dynamo may be tracing the outer step, and is to take the answer as it is.
compat.mark_constant_result(_is_inside_a_budget)


def _refit_forward(
    module: nn.Module, settings: Settings, function: Callable[..., Any] | None = None
) -> Fitted:
    return Fitted(MethodType(function or type(module).forward, module), settings)
