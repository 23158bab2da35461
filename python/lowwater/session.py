"""Run an ONNX model inside a planned arena."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowwater import _core
from lowwater._numbers import whole_number
from lowwater._onnxruntime import library_path
from lowwater._session_options import (
    CPU,
    Provider,
    RunOptions,
    SessionOptions,
    check_not_terminated,
    check_providers,
    thread_count,
)

# ONNX's names for the types whose NumPy names differ.
_ONNX_NAMES = {"float32": "float", "float64": "double"}


class Port(NamedTuple):
    """An input or output as the file declares it. An open dimension is a name."""

    name: str
    type: str | None
    shape: list[int | str] | None


class ModelMetadata(NamedTuple):
    """What the model says of itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Footprint(NamedTuple):
    """The memory of a session. ONNX Runtime's is `None` unless it runs some operators."""

    arena_bytes: int
    weight_bytes: int
    onnxruntime_bytes: int | None


class Step(NamedTuple):
    """One step of the plan, and its time in the last run."""

    name: str
    kind: str
    backend: str
    seconds: float


class Session:
    """An ONNX model, with the interface of `onnxruntime.InferenceSession`.

    `path` may also be a serialised model. The next three arguments are ONNX Runtime's.

    `executor` is "linear", "dataflow" or "parallel". `budget` bounds the arena: bytes, "8MiB",
    "75%" or "min". Open dimensions that `dims` does not fix take their sizes from the inputs. Each
    new set of sizes is planned once, and all share the weights and the arena.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        threads: int | None = None,
        executor: str = "linear",
        budget: int | str | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        check_providers(providers, provider_options)
        threads = thread_count(sess_options, threads)
        sizes = (dims or {}).items()
        self._runtime = _core.Runtime(
            path,
            dims={name: whole_number(f"dimension {name!r}", size, 0) for name, size in sizes},
            executor=executor,
            threads=None if threads is None else whole_number("threads", threads, 1),
            onnxruntime=library_path(),
            budget=None if budget is None else str(budget),
        )
        inputs, overridable, outputs = self._runtime.signature()
        self._inputs = [_port(*declared) for declared in inputs]
        self._overridable = [_port(*declared) for declared in overridable]
        self._outputs = [_port(*declared) for declared in outputs]
        self._elements = {name: element for name, element, _ in inputs + overridable}
        # There is one arena, so runs take turns.
        self._lock = threading.Lock()

    def get_inputs(self) -> list[Port]:
        return list(self._inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[Port]:
        """The inputs that have a default, which a feed replaces for one run."""
        return list(self._overridable)

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_modelmeta(self) -> ModelMetadata:
        with self._lock:
            return ModelMetadata(**self._runtime.metadata())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: RunOptions | None = None,
    ) -> list[NDArray[Any]]:
        """The named outputs, or all of them, as arrays of the caller's own."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, as in [{output_names!r}]")
        if not hasattr(input_feed, "items"):
            raise TypeError(f"input_feed must map the names {list(self._elements)} to arrays")
        names = [output.name for output in self._outputs]
        if unknown := [name for name in output_names or () if name not in names]:
            raise ValueError(f"output {unknown[0]!r} is not in the model, which has {names}")
        wanted = [names.index(name) for name in output_names or names]
        inputs = [
            _encode(name, value, self._elements.get(name)) for name, value in input_feed.items()
        ]
        with self._lock:
            check_not_terminated(run_options)
            outputs = self._runtime.run(inputs, wanted)
        check_not_terminated(run_options)
        return [np.frombuffer(data, element).reshape(shape) for element, shape, data in outputs]

    @property
    def footprint(self) -> Footprint | None:
        """`None` until every dimension has a size."""
        with self._lock:
            sizes = self._runtime.footprint()
        return None if sizes is None else Footprint(*sizes)

    def profile(self) -> list[Step]:
        """The steps of the plan, in its order."""
        with self._lock:
            return [Step(*step) for step in self._runtime.profile()]


def _port(name: str, element: str | None, shape: list[int | str] | None) -> Port:
    return Port(name, element and f"tensor({_ONNX_NAMES.get(element, element)})", shape)


def _encode(
    name: str, value: ArrayLike, element: str | None
) -> tuple[str, str, tuple[int, ...], bytes]:
    array = np.asarray(value)
    # Python's numbers have no width of their own, so they take the model's.
    if (
        not hasattr(value, "dtype")
        and element in np.sctypeDict
        and np.can_cast(array.dtype, element, "same_kind")
    ):
        array = np.asarray(value, element)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    return name, array.dtype.name, array.shape, array.tobytes()
