"""Every private name of torch that Lowwater uses, for torch 2.11 to 2.16."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import CodeType
from typing import Any
from unittest.mock import patch

import sympy
import torch
import torch._dynamo
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.functions import CollectiveFunctionRewriteVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

from lowwater.errors import headline

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "ShapeEnv",
    "TorchDispatchMode",
    "is_traceable_wrapper_subclass",
    "tree_leaves",
]

aten: Any = torch.ops.aten
_C: Any = torch._C
Node = Any
"""A node of the autograd graph."""

without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
without_autocast: Callable[[], AbstractContextManager[Any]] = _C._DisableAutocast
without_torch_function: Callable[[], AbstractContextManager[Any]] = _C.DisableTorchFunction
is_graph_retained: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
running_node: Callable[[], Node] = _C._current_autograd_node
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
negated_view: Callable[[torch.Tensor], torch.Tensor] = torch._neg_view
is_under_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
compile_lock: AbstractContextManager[Any] = convert_frame.compile_lock
"""Dynamo holds it while it traces, which one thread may do at a time."""
assume_constant_result: Callable[[Any], Any] = torch._dynamo.assume_constant_result


# Tensors and operators


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def references(tensor: torch.Tensor) -> int:
    return int(tensor._use_count())


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensors_on(storage: torch.UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def schema(op: OpOverload) -> Any:
    return op._schema


def is_inlined_wrapper(target: Any) -> bool:
    """Whether `target(body, *args)` only asks for recomputation, which the plan decides."""
    return getattr(target, "__name__", "") == "tag_activation_checkpoint"


# The autograd graph


def sequence_number(node: Node) -> int:
    return int(node._sequence_nr())


def gradient_layouts(node: Node) -> list[tuple[tuple[int, ...], torch.dtype, torch.device]]:
    """The shape, type and device of each gradient that `node` takes."""
    return [(tuple(m.shape), m.dtype, m.device) for m in node._input_metadata]


@cache
def start_autograd() -> None:
    """Started under a fake mode, autograd makes a thread for each of its make-believe devices."""
    with without_dispatch_modes(), torch.enable_grad():
        nothing = torch.empty(0, requires_grad=True, device="cpu")
        nothing.view(0).backward(nothing.detach())


def saved_tensors(node: Node) -> list[Any]:
    """What a built-in node saved: tensors, or whatever a pack hook made of them."""
    saved = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    return [one.data for some in saved for one in (some if isinstance(some, tuple) else [some])]


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    before = _C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(before)


# Measuring


def allocations(work: Callable[[], object], device: torch.device) -> list[int]:
    """The size of each allocation (positive) and free (negative) that `work` makes on `device`.

    The legacy profiler prints nothing and sees one thread, so a thread of our own can use it
    while the user profiles theirs.
    """
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    _C._autograd._enable_profiler_legacy(config)
    try:
        work()
    finally:
        threads = _C._autograd._disable_profiler_legacy()
    events = [e for thread in threads for e in thread if e.kind() == "memory_alloc"]
    return [e.cpu_memory_usage() if device.type == "cpu" else e.cuda_memory_usage() for e in events]


# Dynamo


_CONTAINERS = {
    module.forward.__code__
    for module in (
        torch.nn.Sequential,
        torch.nn.TransformerEncoder,
        torch.nn.TransformerEncoderLayer,
        torch.nn.TransformerDecoder,
        torch.nn.TransformerDecoderLayer,
    )
}
_is_skipped = trace_rules.check


def _is_skipped_unless_container(code: Any, *args: Any, **kwargs: Any) -> bool:
    is_container = isinstance(code, CodeType) and code in _CONTAINERS
    return not is_container and _is_skipped(code, *args, **kwargs)


class _DynamoPatches:
    """They are global, so they stay from the first thread's entry to the last one's exit."""

    def __init__(self) -> None:
        self._lock, self._users, self._applied = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                for change in self._changes():
                    self._applied.enter_context(change)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._applied.close()

    @staticmethod
    def _changes() -> Iterator[AbstractContextManager[Any]]:
        # It starts no graph in torch's own modules, so the blocks of a broken loop would be eager.
        yield patch.object(trace_rules, "check", _is_skipped_unless_container)
        # It would make `dist.all_reduce` and its kin differentiable, which eager's are not.
        yield patch.object(CollectiveFunctionRewriteVariable, "can_rewrite", lambda _: False)
        # It would spell `addcdiv` as three operators, which round differently.
        handlers = TorchInGraphFunctionVariable._get_handlers()
        yield patch.dict(handlers, {torch.addcdiv: lambda *_, **__: None})
        # At `.item()` it advises a setting that we turn off.
        yield patch.object(logging.getLogger("torch._dynamo.variables.tensor"), "disabled", True)
        # It logs a traceback through torch before it raises the same error.
        yield patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True)


dynamo_patches = _DynamoPatches()


def is_being_traced() -> bool:
    """Whether an exporter is recording the model, and not running it."""
    return bool(torch.compiler.is_exporting() or is_fx_symbolic_tracing())


def hook_count(module: torch.nn.Module) -> int:
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks)


def dynamo_settings() -> AbstractContextManager[Any]:
    once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")}
    config: Any = torch._dynamo.config
    # They round `addcmul_`, `lerp_` and their kin differently. Early versions have no switch.
    rewrites = {name: False for name in ["enable_dynamo_decompositions"] if hasattr(config, name)}
    settings: AbstractContextManager[Any] = config.patch(
        **rewrites,
        # Past its limit Dynamo runs a frame eagerly, and a broken loop has a frame for each layer.
        recompile_limit=1 << 20,
        accumulated_recompile_limit=1 << 20,
        specialize_float=False,
        skip_nnmodule_hook_guards=False,
        capture_scalar_outputs=False,
        capture_dynamic_output_shape_ops=False,
        optimize_ddp=False,
        # It would draw NumPy's random numbers from torch's generator.
        use_numpy_random_stream=True,
        # Transformers adds these to `logging`, and one sits between its logits and their loss.
        ignore_logging_functions=config.ignore_logging_functions | once - {None},
    )
    return settings


@contextmanager
def last_size_varies(tensor: torch.Tensor) -> Iterator[None]:
    """A hint to Dynamo, which leaves no mark on the user's tensor afterwards."""
    before = set(vars(tensor))
    torch._dynamo.maybe_mark_dynamic(tensor, tensor.dim() - 1)
    try:
        yield
    finally:
        for mark in vars(tensor).keys() - before:
            delattr(tensor, mark)


def compiling_code() -> Any:
    """The code object whose frame Dynamo is compiling."""
    return InstructionTranslator.current_tx().f_code


def is_wrapped_float(placeholder: torch.fx.Node) -> bool:
    """Dynamo passes a Python float that it has seen change as a tensor, and calls `item`."""
    argument = placeholder.meta.get("grapharg")
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


def graph_break(graph: torch.fx.GraphModule) -> str | None:
    """The user's line at which `graph` stops, unless it runs to the end of its frame."""
    why: Any = graph.compile_subgraph_reason
    if not why.graph_break:
        return None
    return f"{why.user_stack[-1].filename}:{why.user_stack[-1].lineno}" if why.user_stack else ""


# Inductor, which is slow to import


def missing_cpp_compiler() -> str | None:
    """Why Inductor can build no kernel for the CPU, if it cannot."""
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        return headline(error)
    return None


def inductor_compile(
    function: Callable[..., Any], examples: Sequence[Any], fake_mode: FakeTensorMode
) -> Callable[[list[Any]], Any]:
    """Compile `function`, whose only changes are final copies into its arguments.

    Its guards are left in the fake mode's shape environment, for the caller to check.
    """
    from torch._guards import TracingContext, tracing
    from torch._inductor import compile_fx, config, decomposition, virtualized
    from torch.fx.experimental.proxy_tensor import make_fx

    # An intermediate that Inductor chose to store would be as large as an operand.
    never_store = {f"realize_{n}_threshold": 1000 for n in ("reads", "opcount", "acc_reads")}
    settings: Any = config
    compile_graph: Any = compile_fx.compile_fx_inner
    with (
        settings.patch(**never_store, pattern_matcher=False),
        tracing(TracingContext(fake_mode)),
        virtualized.V.set_fake_mode(fake_mode),
    ):
        table = decomposition.select_decomp_table()
        graph = make_fx(function, table, tracing_mode="symbolic")(*examples)
        compiled = compile_graph(graph, list(examples), is_inference=True)
    run: Callable[[list[Any]], Any] = compiled.current_callable
    return run


# FSDP2


def _gathered_bytes(weight: Any, ranks: int) -> int:
    types = (
        weight.sharded_param.dtype,
        weight.mp_policy.param_dtype,
        weight.mp_policy.reduce_dtype,
    )
    widest = max(dtype.itemsize for dtype in types if dtype)
    return int(weight.padded_sharded_param_size.numel() * ranks * widest)


def sharded_units() -> list[tuple[int, bool, int]]:
    """For each unit: its gathered bytes, whether it reshards after its forward, and its ranks."""
    from torch.distributed._composable_state import _module_state_mapping

    units = []
    for state in {id(s): s for ref in _module_state_mapping.values() if (s := ref())}.values():
        groups = getattr(state, "_fsdp_param_groups", None) or [
            getattr(state, "_fsdp_param_group", None)
        ]
        for group in filter(None, groups):
            ranks = getattr(group.mesh_info, "shard_mesh_size", 1)  # `replicate` has no shards.
            size = sum(_gathered_bytes(weight, ranks) for weight in group.fsdp_params)
            units.append((size, group._reshard_after_forward, ranks))
    return units


# Symbolic sizes


def expression(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Basic:
    return number.node.expr


def example_size(size: int | torch.SymInt) -> int:
    """Its value when it was traced, or 1 if it had none. Unlike `int`, this adds no guard."""
    if isinstance(size, int):
        return size
    return 1 if size.node.hint is None else int(size.node.hint)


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
