"""What some tests need beyond the package. Without it they skip, or under CI they fail."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def go_without(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    path = SHARED / name
    if not path.exists():
        go_without(f"{path} is absent")
    return path


@contextmanager
def download():
    try:
        yield
    except OSError as error:
        go_without(f"cannot download the model: {error}")


def cpp_compiler():
    from lowwater.torch.compat import inductor

    if fault := inductor.missing_cpp_compiler():
        go_without(f"there is no C++ compiler: {fault}")
