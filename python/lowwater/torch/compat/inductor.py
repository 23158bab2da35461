"""Inductor, which is slow to import."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch._subclasses.fake_tensor import FakeTensorMode

from lowwater.errors import headline


def cache_folder() -> Path | None:
    """There is none if the user has turned caches off."""
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return None if config.force_disable_caches else Path(cache_dir())


def missing_cpp_compiler() -> str | None:
    """Why Inductor can build no kernel for the CPU, if it cannot."""
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        return headline(error)
    return None


def compile_function(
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
