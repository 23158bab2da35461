"""Dynamo's settings, patches and records."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.functions import CollectiveFunctionRewriteVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._subclasses.fake_tensor import FakeTensorMode

from lowwater.torch import compat

compile_lock: AbstractContextManager[Any] = convert_frame.compile_lock
"""Dynamo holds it while it traces, which one thread may do at a time."""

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


def reconsider_containers() -> None:
    """Once Dynamo gives up on one `Sequential`, it skips them all, since they share their code."""
    for code in _CONTAINERS:
        set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.DEFAULT, _FrameAction.DEFAULT))


def _denying_compilation(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's own code is still told the truth, since it then takes paths that can be traced."""

    def answer(variable: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
            return handler(variable, frame, *args, **kwargs)
        return ConstantVariable.create(False)

    return answer


def _patches(is_broken: bool) -> Iterator[AbstractContextManager[Any]]:
    # It starts no graph in torch's own modules, so the blocks of a broken loop would be eager.
    yield patch.object(trace_rules, "check", _is_skipped_unless_container)
    # It would make `dist.all_reduce` and its kin differentiable, which eager's are not.
    yield patch.object(CollectiveFunctionRewriteVariable, "can_rewrite", lambda _: False)
    # It would spell `addcdiv` as three operators, which round differently.
    handlers = TorchInGraphFunctionVariable._get_handlers()
    yield patch.dict(handlers, {torch.addcdiv: lambda *_, **__: None})
    # A library that sees tracing spends memory to avoid a break, which is then of no use.
    questions = (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling) * is_broken
    yield patch.dict(handlers, {q: _denying_compilation(handlers[q]) for q in questions})
    # At `.item()` it advises a setting that we turn off.
    yield patch.object(logging.getLogger("torch._dynamo.variables.tensor"), "disabled", True)
    # It logs a traceback through torch before it raises the same error.
    yield patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True)


class UnreadableError(Exception):
    """Dynamo failed on the outermost frame, so none of the user's code has run."""


class Compiled:
    """`torch.compile`, with our settings and patches in force only while it compiles."""

    def __init__(self, function: Callable[..., Any], backend: Callable[..., Any]) -> None:
        self.compilations = 0
        self._code = function.__code__
        context: Any = torch._dynamo.optimize(backend)
        if callback := getattr(context, "callback", None):  # The user may have turned Dynamo off.
            context.callback = partial(self._compile, callback)
            context.callback._torchdynamo_orig_backend = callback
        self.run: Callable[..., Any] = context(function)

    def _compile(self, callback: Callable[..., Any], frame: Any, *args: Any) -> Any:
        """Dynamo calls it only for a frame that has no graph yet."""
        is_entry = frame.f_code is self._code
        with compile_lock, _settings(), ExitStack() as patches:
            for change in _patches(is_broken=not is_entry):
                patches.enter_context(change)
            try:
                result = callback(frame, *args)
            except TorchDynamoException as error:
                if is_entry:
                    raise UnreadableError from error
                # It runs as in eager, which raises the user's own error if there is one.
                strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
                return ConvertFrameReturn(frame_exec_strategy=strategy)
        self.compilations += result.guarded_code is not None
        return result


def would_misread() -> bool:
    """Whether something is in force that Dynamo gives up on for good, or does not guard."""
    module: Any = torch.nn.modules.module
    return bool(module._has_any_global_hook() or compat.is_transformed())


def hooks_and_weights(model: torch.nn.Module) -> tuple[int, list[torch.nn.Parameter]]:
    """How many hooks its modules have, and their weights. Every call asks, so it names nothing."""
    hooks, weights, modules = 0, [], {id(model): model}
    pending = [model]
    while pending:
        module = pending.pop()
        hooks += len(module._forward_pre_hooks) + len(module._forward_hooks)
        hooks += len(module._backward_pre_hooks) + len(module._backward_hooks)
        weights += [weight for weight in module._parameters.values() if weight is not None]
        for child in module._modules.values():
            if child is not None and id(child) not in modules:
                modules[id(child)] = child
                pending.append(child)
    return hooks, weights


def _settings() -> AbstractContextManager[Any]:
    once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")}
    config: Any = torch._dynamo.config
    # They round `addcmul_`, `lerp_` and their kin differently. Early versions have no switch.
    rewrites = {name: False for name in ["enable_dynamo_decompositions"] if hasattr(config, name)}
    patched: AbstractContextManager[Any] = config.patch(
        **rewrites,
        # Past its limit Dynamo runs a frame eagerly, and a broken loop has a frame for each layer.
        recompile_limit=1 << 20,
        accumulated_recompile_limit=1 << 20,
        specialize_float=False,
        # Or a module that counts its steps would be traced at each one.
        allow_unspec_int_on_nn_module=True,
        skip_nnmodule_hook_guards=False,
        capture_scalar_outputs=False,
        capture_dynamic_output_shape_ops=False,
        optimize_ddp=False,
        # It would draw NumPy's random numbers from torch's generator.
        use_numpy_random_stream=True,
        # Transformers adds these to `logging`, and one sits between its logits and their loss.
        ignore_logging_functions=config.ignore_logging_functions | once - {None},
    )
    return patched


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


def ends_at_a_break(graph: torch.fx.GraphModule) -> bool:
    why: Any = graph.compile_subgraph_reason
    return bool(why.graph_break)
