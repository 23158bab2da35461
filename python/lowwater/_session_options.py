"""Read ONNX Runtime's providers and options, and refuse those that we would not obey."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Protocol

CPU = "CPUExecutionProvider"
# ONNX Runtime's package always offers this, and it takes no standard operator.
_IDLE = "AzureExecutionProvider"
# Config entries cannot be listed. These ask for something that can be seen, and that we do not do.
# The others allow a shortcut or tune ONNX Runtime itself, so that to ignore them is to obey them.
_UNHEEDED = (
    "session.disable_cpu_ep_fallback",
    "session.intra_op_thread_affinities",
    "session.set_denormal_as_zero",
)

Provider = str | tuple[str, Mapping[str, Any]]


class SessionOptions(Protocol):
    """What we read of `onnxruntime.SessionOptions`."""

    intra_op_num_threads: int
    enable_profiling: bool
    optimized_model_filepath: str

    def has_providers(self) -> bool: ...

    def get_session_config_entry(self, key: str, /) -> str: ...


class RunOptions(Protocol):
    """What we read of `onnxruntime.RunOptions`."""

    terminate: bool


def check_providers(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> None:
    """A list is an order of preference, which always ends with the CPU."""
    if isinstance(providers, str):
        raise TypeError(f"providers must be a list, as in [{CPU!r}]")
    providers = providers or [CPU]
    if options and len(options) != len(providers):
        raise ValueError("provider_options must have one entry for each of providers")
    names = []
    for provider, given in zip(providers, options or [{}] * len(providers), strict=True):
        match provider:
            case str(name):
                keys = set(given)
            case (str(name), Mapping() as own):
                keys = {*given, *own}
            case _:
                raise TypeError(f"a provider is a name, or a name and a dict, not {provider!r}")
        # These tune an allocator, which the planned arena replaces.
        if name == CPU and (unknown := keys - {"arena_extend_strategy", "use_arena"}):
            raise ValueError(f"option {min(unknown)!r} of {CPU} is not supported")
        names.append(name)
    if preferred := [name for name in takewhile(lambda name: name != CPU, names) if name != _IDLE]:
        warnings.warn(f"providers {preferred} are not available; using {CPU!r}", stacklevel=3)


def config_entry(options: SessionOptions | None, key: str) -> str | None:
    try:
        return None if options is None else options.get_session_config_entry(key)
    except RuntimeError:
        return None


def thread_count(options: SessionOptions | None, threads: int | None) -> int | None:
    """The threads that either asks for, once `options` are found to ask for nothing we lack."""
    if options is None:
        return threads
    if not hasattr(options, "intra_op_num_threads"):
        raise TypeError(f"sess_options must be onnxruntime.SessionOptions, not {options!r}")
    if options.enable_profiling:
        raise ValueError("sess_options.enable_profiling is not supported; call profile()")
    if options.optimized_model_filepath:
        raise ValueError("sess_options.optimized_model_filepath is not supported")
    if options.has_providers():
        raise ValueError("sess_options.add_provider is not supported")
    for key in _UNHEEDED:
        if config_entry(options, key) not in (None, "", "0"):
            warnings.warn(f"the config entry {key!r} has no effect", stacklevel=3)
    asked = options.intra_op_num_threads
    if asked and threads not in (None, asked):
        raise ValueError(f"threads is {threads}, but sess_options.intra_op_num_threads is {asked}")
    return asked or threads


def check_not_terminated(options: RunOptions | None) -> None:
    if options is None:
        return
    if not hasattr(options, "terminate"):
        raise TypeError(f"run_options must be onnxruntime.RunOptions, not {options!r}")
    if options.terminate:
        raise RuntimeError("the run is given up, since run_options.terminate is set")
