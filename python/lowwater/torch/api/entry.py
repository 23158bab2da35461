"""`fit` and `plan_of`."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

from torch import nn
from torch.optim import Optimizer

from lowwater.plan import Plan
from lowwater.torch import trainers
from lowwater.torch.api import bypass
from lowwater.torch.api.fitted import Fitted, FittedFunction
from lowwater.torch.api.within import Run
from lowwater.torch.planning.budget import Budget
from lowwater.torch.planning.settings import Settings, parse_offload, parse_total

Step = TypeVar("Step")


def fit(
    step: Step,
    budget: int | float | str | None = None,
    *,
    strategy: Literal["search", "checkpoints"] = "search",
    exact: bool = False,
    compile: bool = False,
    offload: bool | str | os.PathLike[str] | None = None,
    total: int | float | str | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> Step:
    """Make a training step's forward and backward stay within `budget`.

    A function is wrapped. A module or a trainer is changed in place and returned. A call raises
    `BudgetError` if the budget cannot be met.

    Args:
        step: The forward, with or without the loss, or a trainer of Transformers, TRL or Lightning.
        budget: Bytes, a size such as `"2GiB"`, a share such as `"25%"` of the peak with nothing
            recomputed, `"min"` for the least peak with eager's exact results, or `"auto"` for
            the free memory. With none, the least peak within one extra forward.
        strategy: `"checkpoints"` uses Feng and Huang's solver instead of the default search.
        exact: Never run operators in slices, which changes the order of sums.
        compile: Trace with Dynamo and fuse kernels with Inductor, which changes rounding.
        offload: Where tensors may wait: `True` for a GPU's host, or a folder for disk.
        total: One size for the step, the weights, their gradients and the optimizer's state. With
            `offload`, as much of those as is needed lives far.
        optimizer: The one or several that `total` covers. A trainer brings its own.
    """
    if isinstance(step, type):
        raise TypeError(f"fit takes a module, not its class: write fit({step.__name__}(...))")
    place = trainers.step_of(step)
    if place is None and not callable(step):
        kind = type(step).__name__
        raise TypeError(f"fit takes a function, a module or a trainer, not a {kind}")
    settings = Settings(
        Budget.parse(budget), strategy, exact, compile, parse_offload(offload), parse_total(total)
    )
    optimizers = _optimizers(optimizer, settings, is_trainer=place is not None)
    if place is not None:
        _fit_method(place.owner, place.method, settings, optimizers).stand_at(place)
    elif isinstance(step, nn.Module):
        _fit_method(step, "forward", settings, optimizers)
        bypass.watch(step)
    else:
        function = cast(Callable[..., Any], step)
        function = function.step if isinstance(function, Fitted) else function
        return cast(Step, FittedFunction(function, settings, optimizers))
    return step


def _optimizers(given: object, settings: Settings, is_trainer: bool) -> list[Optimizer]:
    optimizers: list[Any] = (
        [*given] if isinstance(given, list | tuple) else [given] * (given is not None)
    )
    if strangers := [it for it in optimizers if not isinstance(it, Optimizer)]:
        raise TypeError(f"optimizer is a {type(strangers[0]).__name__}, not a torch optimizer")
    if optimizers and (settings.total is None or is_trainer):
        raise TypeError("optimizer= goes with total=, and a trainer brings its own")
    if settings.total is not None and not (optimizers or is_trainer):
        raise TypeError("total= counts an optimizer's state, so give optimizer= too")
    return optimizers


def _fit_method(
    owner: object, name: str, settings: Settings, optimizers: list[Optimizer]
) -> Fitted:
    method = getattr(owner, name)
    fitted = Fitted(method.step if isinstance(method, Fitted) else method, settings, optimizers)
    if isinstance(method, Fitted) and method.job is not None:
        method.job.release()
    setattr(owner, name, fitted)
    return fitted


def plan_of(step: object) -> Plan:
    """The plan of the latest call of what `fit` returned, or of what `within` gave.

    A wrapper such as DDP stands for what it holds.
    """
    found = [step] if isinstance(step, Run) else _outermost_fitted(step)
    if len(found) != 1:
        holds = f", and this module holds {len(found)} of those" if found else ""
        raise TypeError(f"plan_of takes what lowwater.fit returned{holds}")
    plan = found[0].plan
    if plan is None:
        raise ValueError("the step has no plan yet: call it once, with gradients enabled")
    return plan


def _outermost_fitted(step: Any) -> list[Fitted]:
    if place := trainers.step_of(step):
        step = getattr(place.owner, place.method)
    function = step.forward if isinstance(step, nn.Module) else step
    function = getattr(function, "__func__", function)
    # Trainers wrap `forward` again, for autocast.
    function = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, Fitted))
    if isinstance(function, Fitted):
        return [function]
    children = step.children() if isinstance(step, nn.Module) else ()
    return [fitted for child in children for fitted in _outermost_fitted(child)]
