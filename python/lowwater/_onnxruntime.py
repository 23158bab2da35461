"""Find ONNX Runtime's shared library, and import its package only when that is needed."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def library_path() -> str | None:
    """`ORT_DYLIB_PATH`, or else the library in the `onnxruntime` package, if that is installed."""
    # Set from Python, which holds its own copy of the environment, and before any thread starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if chosen := os.environ.get("ORT_DYLIB_PATH"):
        return chosen
    spec = find_spec("onnxruntime")
    folders = (spec and spec.submodule_search_locations) or ()
    patterns = ("libonnxruntime.so*", "libonnxruntime.*dylib", "onnxruntime.dll")
    found = (file for f in folders for p in patterns for file in Path(f, "capi").glob(p))
    return next(map(str, found), None)


def package() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def open_session(
    model: str | os.PathLike[str] | bytes, options: Any = None, threads: int = 1
) -> Any:
    """An `InferenceSession` on the CPU. `threads` serves where there are no `options`."""
    onnxruntime = package()
    if options is None:
        options = onnxruntime.SessionOptions()
        # Errors reach the caller as exceptions, and need not be printed too.
        options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
