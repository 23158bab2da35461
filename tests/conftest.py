import os

import pytest

# Tests run one to a core, and torch's threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr("lowwater.torch.rewriting.fusing.compiling._families", {})


@pytest.fixture
def uncompiled(monkeypatch, no_kernels):
    """Compiling takes a second a kernel, so this runs the fused kernels as Python."""
    from needs import cpp_compiler

    cpp_compiler()
    target = "lowwater.torch.compat.inductor.compile_function"
    monkeypatch.setattr(target, lambda function, *_: lambda args: function(*args))
