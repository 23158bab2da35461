"""Symbolic sizes, their guards, and the dispatcher that they need."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import sympy
import torch
import torch._dynamo
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic
from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from lowwater.torch.compat import _C, aten


def expression(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Basic:
    return number.node.expr


def new_size(env: ShapeEnv, position: int, example: float) -> Any:
    """A symbol that `guards_hold` takes from `sizes[position]`."""
    source = LocalSource(f"t{position}")
    if isinstance(example, float):
        unspecified = env.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
        return env.create_symfloatnode(unspecified, hint=example, source=source)
    create = env.create_symbol if example > 1 else env.create_unspecified_symbol
    symbol = create(example, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=example, source=source)


def guard_code(env: ShapeEnv, symbols: Sequence[Any]) -> str:
    return env.produce_guards_expression(symbols) or "True"


def guards_hold(env: ShapeEnv, code: str, sizes: Sequence[float]) -> bool:
    return env.evaluate_guards_expression(code, sizes)


def evaluator(expressions: Sequence[sympy.Basic]) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    """A function from symbols' values, by name, to the value of each expression."""
    printer = PythonPrinter()
    code = compile(f"({''.join(printer.doprint(e) + ',' for e in expressions)})", "<sizes>", "eval")
    return lambda symbols: tuple(eval(code, {**SYMPY_INTERP, "math": math}, symbols))


_OVERRIDES = (_C.DispatchKey.Autograd, _C.DispatchKey.CompositeImplicitAutograd)


@contextmanager
def symbolic_dispatch(
    kept: Sequence[Any], added: dict[Any, Callable[..., Any]], metas: dict[Any, Callable[..., Any]]
) -> Iterator[None]:
    """Turn on the Python dispatcher, which symbolic sizes need, without its rewrites.

    Its versions of dropout, batch norm, upsampling and others round differently from eager's.
    Only the operators in `kept` keep theirs, and those in `added` get the one given. `metas`
    gives the results' layouts for operators whose own rule needs concrete sizes.
    """

    def install(op: Any, kernels: dict[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()

    packets = [getattr(aten, name) for name in list(aten)]
    known = [op for p in packets for op in vars(p).values() if isinstance(op, OpOverload)]
    with ExitStack() as stack:
        for op in {*known, *added, *metas} - {*kept}:
            kernels = {key: k for key, k in op.py_kernels.items() if key not in _OVERRIDES}
            if op in added:
                kernels |= dict.fromkeys(_OVERRIDES, added[op])
            if op in metas:
                kernels.setdefault(_C.DispatchKey.Meta, metas[op])
            if kernels != op.py_kernels:
                stack.callback(install, op, dict(op.py_kernels))
                install(op, kernels)
        # A failure here is not the user's concern: the graph is then traced at concrete sizes.
        logger = logging.getLogger(FakeTensorMode.__module__)
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        stack.enter_context(enable_python_dispatcher())
        yield
