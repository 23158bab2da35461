"""The `lowwater` command."""

import os
import signal
import sys

from lowwater._onnxruntime import library_path


def main() -> None:
    if library := library_path():
        os.environ["ORT_DYLIB_PATH"] = library
    line = ["lowwater", *sys.argv[1:]]
    # Becoming the native binary leaves no interpreter in memory. Windows cannot replace a process,
    # and only `build_backend.py` adds the binary.
    binary = os.path.join(os.path.dirname(__file__), "_command")
    if os.name == "posix" and os.path.exists(binary):
        os.execv(binary, line)
    from lowwater import _core

    # Python's own handler would wait for the command to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_core.main(line))


if __name__ == "__main__":
    main()
