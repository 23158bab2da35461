"""What it takes to go from torch's dispatcher to the recorder and on, with no Python between."""

import sys
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import torch

from lowwater.torch import compat

_C: Any = torch._C
# Of these we know the C++ classes through which torch calls a mode.
_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
_ENUMERATIONS = ("Layout", "MemoryFormat", "QScheme", "ScalarType")


@dataclass(frozen=True)
class Dispatcher:
    c10: Path
    bindings: Path
    """The library of torch's Python types."""
    redispatch: object
    """A kernel that only calls the operator again, with the keys that it is given."""
    python_key: int
    plain_keys: int
    """The dispatch keys that an ordinary tensor may have, as bits."""
    kernel_keys: int
    """Those of them that choose its kernel."""


@dataclass(frozen=True)
class Signature:
    handle: object
    """What the dispatcher knows the operator by."""
    positional: int
    keywords: list[str]
    enumerated: list[int]
    """The positions of arguments such as a dtype, which the dispatcher holds as numbers."""
    results: int


def library(name: str) -> Path:
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return Path(torch.__file__).parent / "lib" / f"lib{name}.{suffix}"


def dispatcher() -> Dispatcher | None:
    if sys.platform != "linux" or ".".join(torch.__version__.split(".")[:2]) not in _VERSIONS:
        return None
    kernel_keys = _bits("CPU", "CUDA")
    return Dispatcher(
        library("c10"),
        library("torch_python"),
        torch.library.get_kernel(compat.aten.view.default, "PreDispatch"),
        int(_C.DispatchKey.Python),
        kernel_keys | _bits("ADInplaceOrView", "AutogradCPU", "AutocastCPU", "AutocastCUDA"),
        kernel_keys,
    )


def signature(op: compat.OpOverload) -> Signature | None:
    """There is none unless it returns tensors, from a kernel that its operands alone choose."""
    schema = compat.schema(op)
    if (
        op.namespace != "aten"
        or not _C._dispatch_has_kernel(op.name())
        or _C._dispatch_has_kernel_for_dispatch_key(op.name(), "BackendSelect")
        or not all("Tensor" in str(result.type) for result in schema.returns)
    ):
        return None
    keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
    kinds = (str(argument.real_type) for argument in schema.arguments)
    enumerated = [at for at, kind in enumerate(kinds) if any(e in kind for e in _ENUMERATIONS)]
    positional = len(schema.arguments) - len(keywords)
    return Signature(op._handle, positional, keywords, enumerated, len(schema.returns))


def _bits(*names: str) -> int:
    keys = [_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names]
    return int(reduce(or_, keys).raw_repr())
