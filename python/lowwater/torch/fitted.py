"""`fit`, `plan_of`, and the callable that stands in for the user's step."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from types import CodeType, MethodType
from typing import Any, Literal, TypeVar, cast

import torch
from torch import nn

from lowwater.plan import Plan
from lowwater.torch import entries, private, region
from lowwater.torch.broken.scripts import Scripts
from lowwater.torch.broken.step import BrokenStep
from lowwater.torch.budget import Budget
from lowwater.torch.capture.recorder import UntraceableError
from lowwater.torch.limit import Limit
from lowwater.torch.planner import Settings
from lowwater.torch.private import dynamo
from lowwater.torch.running.heap import heap
from lowwater.torch.running.invocation import Invocation
from lowwater.torch.whole import WholeSteps

Step = TypeVar("Step", bound=Callable[..., Any])


def fit(
    step: Step,
    budget: int | float | str | None = None,
    *,
    strategy: Literal["search", "checkpoints"] = "search",
    exact: bool = False,
    compile: bool = False,
) -> Step:
    """Make a training step's forward and backward stay within `budget`.

    A function is wrapped. A module is changed in place and returned. Planning happens at the
    first call, which raises `BudgetError` if the budget cannot be met.

    Args:
        step: The forward, with or without the loss. Call `backward` on what it returns.
        budget: Bytes, a size such as `"2GiB"`, a share such as `"25%"` of the peak with nothing
            recomputed, `"min"` for the least peak with eager's exact results, or `"auto"` for
            the free memory. With none, the least peak within one extra forward.
        strategy: `"checkpoints"` uses Feng and Huang's solver instead of the default search.
        exact: Never run operators in slices, which changes the order of sums.
        compile: Fuse kernels with Inductor, which changes rounding.
    """
    if not callable(step):
        raise TypeError(f"fit takes a function or a module, not a {type(step).__name__}")
    if isinstance(step, type):
        raise TypeError(f"fit takes a module, not its class: write fit({step.__name__}(...))")
    if strategy not in ("search", "checkpoints"):
        raise ValueError(f'strategy is "search" or "checkpoints", not {strategy!r}')
    settings = Settings(Budget.parse(budget), strategy, exact, compile)
    if not isinstance(step, nn.Module):
        return cast(Step, Fitted(step.step if isinstance(step, Fitted) else step, settings))
    forward = vars(step).get("forward")
    if isinstance(forward, Fitted):
        forward = forward.step
    step.forward = Fitted(forward or step.forward, settings)
    return step


def plan_of(step: Callable[..., Any]) -> Plan:
    """The plan of a fitted step's latest call. A wrapper such as DDP stands for what it holds."""
    found = _outermost_fitted(step)
    if len(found) != 1:
        holds = f", and this module holds {len(found)} of those" if found else ""
        raise TypeError(f"plan_of takes what lowwater.fit returned{holds}")
    fitted = found[0]
    if fitted.plan is None:
        raise ValueError("the step has no plan yet: call it once, with gradients enabled")
    return fitted.plan


def _outermost_fitted(step: Callable[..., Any]) -> list["Fitted"]:
    function = step.forward if isinstance(step, nn.Module) else step
    function = getattr(function, "__func__", function)
    # Trainers wrap `forward` again, for autocast.
    function = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, Fitted))
    if isinstance(function, Fitted):
        return [function]
    children = step.children() if isinstance(step, nn.Module) else ()
    return [fitted for child in children for fitted in _outermost_fitted(child)]


class Fitted:
    """Calls `step` under a budget. A copy or a pickle keeps the budget and plans anew."""

    def __init__(self, step: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, step, updated=())
        self.step = step
        self.plan: Plan | None = None
        self._settings = settings
        self._entries: dict[Hashable, entries.Entry] = {}
        limit = Limit(settings.budget)
        self._whole = WholeSteps(settings, limit, self._report)
        self._scripts = Scripts(settings, limit, self._report)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or region.is_inside_step() or dynamo.is_being_traced():
            return self.step(*args, **kwargs)
        return self._call(args, kwargs)

    def __get__(self, instance: object, _owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it from a module's `forward`."""
        return self.step.__code__

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Pickle looks functions and methods up by name, and would find this wrapper instead.
        owner = getattr(self.step, "__self__", None)
        if isinstance(owner, nn.Module) and vars(owner).get("forward") is self:
            function = cast(MethodType, self.step).__func__
            own = None if function is type(owner).forward else function
            return _refit_forward, (owner, self._settings, own)
        name: str = getattr(self, "__qualname__", "")
        with suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return Fitted, (self.step, self._settings)

    @torch.compiler.disable
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entry = self._entry([*args, *kwargs.values()])
        heap.start_step()
        call = _Call(self._whole, BrokenStep(self._scripts, (args, kwargs)))
        with closing(call.broken.ledger):
            with region.running(call, (args, kwargs)), call.broken.ledger:
                result = entry(self.step, args, kwargs)
            if not call.is_whole:
                call.broken.finish(result)
        return result

    def _entry(self, args: Sequence[Any]) -> entries.Entry:
        if private.is_under_functorch():  # Dynamo would give up, on later calls too.
            return entries.enter
        kind = entries.kind_of(self.step, args)
        if kind not in self._entries:
            heap.respect_cap()
            dynamo.reconsider_containers()
            self._entries[kind] = entries.compiled(kind)
        return self._entries[kind]

    def _report(self, plan: Plan) -> None:
        self.plan = plan


def _refit_forward(
    module: nn.Module, settings: Settings, function: Callable[..., Any] | None = None
) -> Fitted:
    return Fitted(MethodType(function or type(module).forward, module), settings)


class _Call:
    """One call of a fitted step. Whether it is one graph shows only when the first arrives."""

    def __init__(self, whole: WholeSteps, broken: BrokenStep) -> None:
        self.whole, self.broken = whole, broken
        self.is_whole = False

    def run_region(self, graph: region.Region, args: Sequence[Any]) -> Sequence[Any]:
        try:
            with private.without_dispatch_modes():
                plain = graph.unwrapped(args)
                invocation = Invocation.of(graph.template(plain), plain)
        except UntraceableError as error:
            self.broken.note(f"a graph runs eagerly because of {error}")
            outputs: Sequence[Any] = graph.graph(*args)
            return outputs
        if graph.break_line:
            self.broken.note(f"the graph breaks at {graph.break_line}")
        self.is_whole = graph.is_whole_step
        with private.without_dispatch_modes():
            return (self.whole if self.is_whole else self.broken).call(invocation, plain)
