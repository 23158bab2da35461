"""The compiled functions through which Dynamo enters a step.

Dynamo keeps its graphs, and which sizes it has seen change, by code object and name. It also
remembers for good where a function broke, so each kind of model gets a function of its own.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import count
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from lowwater.torch import compat
from lowwater.torch.compat import dynamo
from lowwater.torch.tracing import region

_numbers = count()


def enter(step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return step(*args, **kwargs)


def kind_of(step: Callable[..., Any], args: Sequence[Any]) -> Hashable:
    """Equal for calls of one function on models of one structure. A hook may break a graph."""
    models = [m for m in (getattr(step, "__self__", step), *args) if isinstance(m, nn.Module)]
    code: Any = getattr(step, "__code__", type(step))
    return code, *map(_structure, models)


def _structure(model: nn.Module) -> tuple[Any, ...]:
    hooks, weights = dynamo.hooks_and_weights(model)
    return type(model), hooks, tuple(is_lazy(weight) or weight.shape for weight in weights)


@lru_cache(maxsize=32)
def compiled(_kind: Hashable) -> dynamo.Compiled:
    compat.start_autograd()
    name = f"{region.ENTRY_NAME}_{next(_numbers)}"
    code = enter.__code__.replace(co_name=name, co_qualname=name)
    return dynamo.Compiled(FunctionType(code, globals()), region.backend)
