"""Find ONNX Runtime's shared library without importing it."""

import os
import sys


def library_path() -> str | None:
    """`ORT_DYLIB_PATH`, or else the library in the `onnxruntime` package, if that is installed."""
    # Set from Python, which holds its own copy of the environment, and before any thread starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if chosen := os.environ.get("ORT_DYLIB_PATH"):
        return chosen
    # `importlib.util` and `pathlib` would add megabytes to the command's memory.
    specs = (finder.find_spec("onnxruntime", None) for finder in sys.meta_path)
    package = next(filter(None, specs), None)
    for folder in (package and package.submodule_search_locations) or ():
        capi = os.path.join(folder, "capi")
        for name in sorted(os.listdir(capi)) if os.path.isdir(capi) else ():
            if name.startswith(("libonnxruntime.", "onnxruntime.dll")):
                return os.path.join(capi, name)
    return None
