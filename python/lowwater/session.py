"""Run an ONNX model inside a planned arena."""

import functools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowwater import _core
from lowwater._numbers import whole_number
from lowwater._onnxruntime import library_path, open_session, package
from lowwater._probes import Adapters, replaces_initializers
from lowwater._session_options import (
    CPU,
    Provider,
    RunOptions,
    SessionOptions,
    check_not_terminated,
    check_providers,
    config_entry,
    thread_count,
)
from lowwater.errors import UnplannableError

# ONNX's names for the types whose NumPy names differ.
_ONNX_NAMES = {"float32": "float", "float64": "double"}
_WEIGHT_FOLDER = "session.model_external_initializers_file_folder_path"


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

    The first four arguments are ONNX Runtime's. So is `disabled_optimizers`, which has no effect.

    `executor` is "linear", "dataflow" or "parallel". `budget` bounds the tensors between the inputs
    and the outputs: bytes, "8MiB", "75%" or "min". Open dimensions that `dims` does not fix take
    their sizes from the inputs.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        threads: int | None = None,
        executor: str = "linear",
        budget: int | str | None = None,
        dims: Mapping[str, int] | None = None,
        disabled_optimizers: Iterable[str] = (),
    ) -> None:
        check_providers(providers, provider_options)
        threads = thread_count(sess_options, threads)
        sizes = (dims or {}).items()
        dims = {name: whole_number(f"dimension {name!r}", size, 0) for name, size in sizes}
        threads = None if threads is None else whole_number("threads", threads, 1)
        self._options, self._threads, self._budget = sess_options, threads, budget
        # There is one arena, so runs take turns.
        self._lock = threading.Lock()
        # ONNX Runtime's own session, in place of ours, for a model that cannot be planned.
        self._whole: Any = None
        try:
            self._runtime = _core.Runtime(
                path_or_bytes,
                folder=config_entry(sess_options, _WEIGHT_FOLDER),
                dims=dims,
                executor=executor,
                threads=threads,
                onnxruntime=library_path(),
                budget=None if budget is None else str(budget),
            )
            if sess_options and replaces_initializers(sess_options, self._runtime.initializers()):
                raise UnplannableError(
                    "sess_options has initializers of its own; feed them instead"
                )
        except UnplannableError as error:
            self._hand_over(path_or_bytes, error)
            return
        inputs, overridable, outputs = self._runtime.signature()
        self._inputs = [_port(*declared) for declared in inputs]
        self._overridable = [_port(*declared) for declared in overridable]
        self._outputs = [_port(*declared) for declared in outputs]
        self._positions = {port.name: at for at, port in enumerate(self._outputs)}
        self._elements = {name: element for name, element, _ in inputs + overridable}
        self._adapters = Adapters({name: element for name, element, _ in overridable})

    def _hand_over(self, model: str | os.PathLike[str] | bytes, reason: UnplannableError) -> None:
        if self._budget is not None:
            raise ValueError(f"{reason}; no budget can be kept for such a model") from None
        try:
            whole = open_session(model, self._options, self._threads or 0)
        except Exception as error:
            raise reason from error
        declared = whole.get_inputs(), whole.get_overridable_initializers(), whole.get_outputs()
        self._inputs, self._overridable, self._outputs = (
            [Port(port.name, port.type, port.shape) for port in ports] for ports in declared
        )
        self._whole = whole
        vars(self).pop("_runtime", None)

    def get_inputs(self) -> list[Port]:
        return list(self._inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[Port]:
        """The inputs that have a default, which a feed replaces for one run."""
        return list(self._overridable)

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Only checks them, since the CPU is the one provider."""
        check_providers(providers, provider_options)

    def get_session_options(self) -> SessionOptions:
        """Those that it was given, or else ONNX Runtime's defaults."""
        options: SessionOptions = self._options or package().SessionOptions()
        return options

    def disable_fallback(self) -> None:
        """A failed run is never tried again on another provider, so there is nothing to switch."""

    enable_fallback = disable_fallback

    def get_modelmeta(self) -> ModelMetadata:
        with self._lock:
            if self._whole is None:
                return ModelMetadata(**self._runtime.metadata())
        theirs = self._whole.get_modelmeta()
        return ModelMetadata(*(getattr(theirs, field) for field in ModelMetadata._fields))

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
            names = [port.name for port in self._inputs]
            raise TypeError(f"input_feed must map the names {names} to arrays")
        with self._lock:
            if self._whole is None:
                try:
                    return self._run_planned(output_names, input_feed, run_options)
                except UnplannableError as error:
                    self._hand_over(self._runtime.source(), error)
        outputs: list[Any] = self._whole.run(output_names, dict(input_feed), run_options)
        return outputs

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """As `run`, from and to `onnxruntime.OrtValue`."""
        outputs = self.run(output_names, input_dict_ort_values, run_options)
        return [package().OrtValue.ortvalue_from_numpy(output) for output in outputs]

    def _run_planned(
        self, names: Sequence[str] | None, feed: Mapping[str, ArrayLike], options: RunOptions | None
    ) -> list[NDArray[Any]]:
        if unknown := [name for name in names or () if name not in self._positions]:
            known = list(self._positions)
            raise ValueError(f"output {unknown[0]!r} is not in the model, which has {known}")
        check_not_terminated(options)
        given = [*feed.items(), *self._adapters.feed(options).items()]
        outputs = self._runtime.run([_lend(*pair, self._elements.get(pair[0])) for pair in given])
        check_not_terminated(options)
        chosen = [outputs[self._positions[name]] for name in names] if names else outputs
        return [np.ndarray(output.shape, output.element, memoryview(output)) for output in chosen]

    @property
    def footprint(self) -> Footprint | None:
        """That of the last run. `None` until there is a plan."""
        with self._lock:
            sizes = None if self._whole else self._runtime.footprint()
        return None if sizes is None else Footprint(*sizes)

    def profile(self) -> list[Step]:
        """The steps of the last run, in the plan's order."""
        with self._lock:
            return [] if self._whole else [Step(*step) for step in self._runtime.profile()]


def _port(name: str, element: str | None, shape: list[int | str] | None) -> Port:
    return Port(name, element and f"tensor({_ONNX_NAMES.get(element, element)})", shape)


def _lend(
    name: str, value: ArrayLike, element: str | None
) -> tuple[str, str, tuple[int, ...], NDArray[np.uint8]]:
    """The bytes are the array's own, unless it is strided, misaligned or byte-swapped."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"input {name!r} is not an array: {error}") from None
    # Python's numbers have no width of their own, so they take the model's.
    if (
        not hasattr(value, "dtype")
        and element in np.sctypeDict
        and np.can_cast(array.dtype, element, "same_kind")
    ):
        array = np.asarray(value, element)
    if array.dtype.hasobject:
        raise ValueError(f"input {name!r} holds objects, but the model takes {element}")
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    return name, _name_of(array.dtype), array.shape, array.ravel().view(np.uint8)


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes longer to spell this than we take for a small operator."""
    return dtype.name
