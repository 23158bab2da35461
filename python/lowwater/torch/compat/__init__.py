"""Every private name of torch that Lowwater uses, for torch 2.11 to 2.16, is in this package.

This file has those of tensors, operators, autograd and the profiler.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_leaves

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "is_traceable_wrapper_subclass",
    "tree_leaves",
]

F = TypeVar("F", bound=Callable[..., Any])

aten: Any = torch.ops.aten
_C: Any = torch._C
TensorBase: Any = _C.TensorBase
nn: Any = _C._nn
_BATCHED = _C._dispatch_key_parse("VmapMode")
MODULE_CALL = torch.nn.Module._call_impl.__code__
IS_PARAMETER = "_is_param"
"""With this attribute, an instance of any subclass passes for a `Parameter`."""
Node = Any
"""A node of the autograd graph."""

without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
without_autocast: Callable[[], AbstractContextManager[Any]] = _C._DisableAutocast
without_torch_function: Callable[[], AbstractContextManager[Any]] = _C.DisableTorchFunction
is_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled
has_function_modes: Callable[[], bool] = _C._is_torch_function_mode_enabled
is_graph_retained: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
running_node: Callable[[], Node] = _C._current_autograd_node
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
negated_view: Callable[[torch.Tensor], torch.Tensor] = torch._neg_view
assert_later: Callable[[torch.Tensor, str], None] = torch._assert_async
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
modes: Callable[[], list[Any]] = _get_current_dispatch_mode_stack
increment_version: Callable[[Any], None] = torch.autograd.graph.increment_version
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
push_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
are_saved_tensor_hooks_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled
without_subclasses: Callable[[], AbstractContextManager[Any]] = _C._DisableTorchDispatch
no_torch_function: Any = _C._disabled_torch_function_impl
is_forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
is_zero_tensor: Callable[[torch.Tensor], bool] = TensorBase._is_zerotensor
set_frame_hook: Callable[[Any], Any] = _C._dynamo.eval_frame.set_eval_frame
reinterpret: Callable[..., torch.Tensor] = _C._dynamo.guards._reinterpret_tensor
"""Takes a plain tensor, a shape, strides and the elements to skip. No mode sees it."""
make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
without_dynamo: Callable[[Any], Any] = torch._compile._disable_dynamo


# Tensors and operators


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: dict[int, torch.Tensor]) -> dict[int, int]:
    return {key: version(tensor) for key, tensor in tensors.items()}


def references(tensor: torch.Tensor) -> int:
    return int(tensor._use_count())


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensors_on(storage: torch.UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def convolves_by_onednn_in_rows(
    images: torch.Tensor, filters: torch.Tensor, *settings: Any
) -> bool:
    """Whether oneDNN would run it, not transposed and not channels last."""
    backend = _C._select_conv_backend(images, filters, None, *settings)
    form = _C._conv_determine_backend_memory_format(images, filters, backend)
    return bool(backend == _C._ConvBackend.Mkldnn and form == torch.contiguous_format)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def version_watcher(wrapper: torch.Tensor) -> torch.Tensor:
    """A tensor with a wrapper subclass's version counter, and none of what it wraps."""
    with without_subclasses(), without_torch_function():
        watcher: torch.Tensor = make_subclass(torch.Tensor, wrapper)
    return watcher


def replace_contents(tensor: Any, other: Any) -> None:
    """The object `tensor` takes what `other` is made of, and keeps its gradient and its hooks.

    `torch.utils.swap_tensors` would refuse a weight of an LSTM, which has weak references.
    """
    gradient, hooks = tensor.grad, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    holders, known = tensor._use_count() - 1, version(tensor)
    if tensor.requires_grad and holders:
        tensor._backward_hooks, holders = None, holders - 1
        accumulator = torch.autograd.graph.get_gradient_edge(tensor).node
        accumulator.register_prehook(partial(_pass_on, weakref.ref(tensor)))
    other.requires_grad_(tensor.requires_grad)
    tensor.grad = None
    _C._swap_tensor_impl(tensor, other)
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (known,))
    if not holders and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        # A graph that has saved nothing of it would still keep its memory.
        with without_dispatch_modes(), without_subclasses():
            TensorBase.data.__set__(other, torch.empty(0, dtype=other.dtype, device=other.device))
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]
    if gradient is not None and gradient.shape == tensor.shape:
        tensor.grad = gradient.to(tensor.device, tensor.dtype)


def _pass_on(successor: Callable[[], Any], gradients: tuple[Any, ...]) -> tuple[None]:
    """An older graph's gradient for what was replaced goes to what has replaced it."""
    if (tensor := successor()) is not None and gradients[0] is not None:
        torch.autograd.backward(tensor, gradients[0].to(tensor.device, tensor.dtype))
    return (None,)


def allow_in_foreach(kind: type) -> None:
    _foreach_utils._foreach_supported_types.append(kind)  # type: ignore[arg-type]


def mark_constant_result(function: Any) -> None:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True


def never_traced(function: F) -> F:
    """Dynamo skips it and all that it calls. `torch.compiler.disable` would import Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def own_state(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dictionaries that hold its weights and its buffers."""
    return module._parameters, module._buffers


def kernel(op: OpOverload) -> Callable[..., Any]:
    """What calling `op` calls."""
    found: Callable[..., Any] = op._op
    return found


def is_transformed() -> bool:
    """Whether forward mode, `vmap` or its kin may turn one call into several."""
    is_batched = _C._dispatch_tls_is_dispatch_key_included(_BATCHED)
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return bool(is_batched or is_dual or _C._are_functorch_transforms_active())


@contextmanager
def without_transforms() -> Iterator[None]:
    with _C._DisableFuncTorch(), _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_BATCHED)):
        yield


def is_being_traced() -> bool:
    """Whether an exporter is recording the model, and not running it."""
    return bool(torch.compiler.is_exporting() or is_fx_symbolic_tracing())


# In torch 2.11, Dynamo would answer for itself that it is exporting.
mark_constant_result(is_being_traced)


def schema(op: OpOverload) -> Any:
    return op._schema


def example_size(size: int | torch.SymInt) -> int:
    """Its value when it was traced, or 1 if it had none. Unlike `int`, this adds no guard."""
    if isinstance(size, int):
        return size
    return 1 if size.node.hint is None else int(size.node.hint)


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


@cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_tensors(node: Node) -> list[Any]:
    """What a node saved: tensors, or whatever a pack hook made of them."""
    saved = (getattr(node, name) for name in _saved_names(node.__class__))
    found = (one for some in saved for one in (some if isinstance(some, tuple) else [some]))
    return [one.data for one in found if one is not None]


def will_run(node: Node) -> bool:
    """Whether the backward that is under way wants the gradient which `node` takes."""
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # It is a leaf that `autograd.grad` was asked about.
        return True


def saved_as(node: Node, name: str) -> Any:
    """What a pack hook made of the argument `name`."""
    return getattr(node, f"_raw_saved_{name}").data


def has_accumulation_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._post_accumulate_grad_hooks)


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    before = _C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(before)


def push_saved_tensor_hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
    """A selective checkpoint refuses to run under hooks, unless they are marked as its own."""
    marked: Any = partial(pack)
    marked._checkpoint_internal, marked._user_hooks = True, None
    _C._autograd._push_saved_tensors_default_hooks(marked, unpack)


def innermost_packer() -> Any:
    """The object whose method packs what autograd saves now, if we pushed that."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return getattr(getattr(hooks and hooks[0], "func", None), "__self__", None)


# Dispatch modes


def innermost_mode() -> Any:
    depth = mode_count()
    return _C._get_dispatch_stack_at(depth - 1) if depth else None


def pop_mode() -> None:
    _C._pop_torch_dispatch_stack(None)


def wrapper_tensor(
    kind: Any, shape: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a subclass that has no memory. C++ code that asks for some gets an error."""
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, shape, stride, offset, dtype=dtype, device=device
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


# Optimizers


def step_without_hooks(optimizer: Any, **options: Any) -> None:
    """Runs its class's `step`. A subclass may call its base's, which would run the hooks."""
    step: Any = type(optimizer).step
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = {}, {}
    try:
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, **options)
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = hooks


def has_own_step(optimizer: Any) -> bool:
    """Whether someone other than a scheduler has put a `step` on this very optimizer."""
    step = vars(optimizer).get("step")
    is_schedulers = hasattr(step, "_wrapped_by_lr_sched")
    return step is not None and not (is_schedulers and getattr(step, "hooked", False))


def replace_step(optimizer: Any, step: Callable[..., Any]) -> None:
    """`step` takes the optimizer, and runs between its hooks. Schedulers take it for their own."""
    hooked = optimizer.profile_hook_step(step)

    def noted(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return hooked(optimizer, *args, **kwargs)

    vars(noted).update(_wrapped_by_lr_sched=True, hooked=True)
    optimizer.step = MethodType(noted, optimizer)


# CUDA's allocator

_given_settings: list[str] = []


def allocator_settings() -> str:
    """Early versions cannot be asked, so they miss what the user sets at run time."""
    asked = getattr(_C, "_accelerator_getAllocatorSettings", str)()
    named = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return asked or "".join(_given_settings) or named


def set_allocator_settings(settings: str) -> None:
    """Some of those that are left out go back to their defaults."""
    _C._accelerator_setAllocatorSettings(settings)
    _given_settings[:] = [settings]


# Measuring


def allocations(work: Callable[[], object]) -> list[int]:
    """The size of each allocation (positive) and free (negative) that `work` makes on the CPU.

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
    return [e.cpu_memory_usage() for e in events]
