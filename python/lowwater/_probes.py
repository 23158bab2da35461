"""ONNX Runtime's options do not list what was added to them, so a tiny model finds it out."""

from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from lowwater._onnxruntime import open_session
from lowwater._session_options import RunOptions, SessionOptions

# Each initializer of a probe has this shape, and so no elements.
_BLANK = (0, 7)
_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
}


def replaces_initializers(options: SessionOptions, names: Iterable[str]) -> bool:
    """Whether `options` hold a value of their own for any initializer."""
    model = _probe(dict.fromkeys([*names, "lowwater.probe"], "float32"), are_inputs=False)
    try:
        found = open_session(model, options).run(None, {})
    except Exception:
        # It refuses external initializers, since the probe has none.
        return True
    return any(value.shape != _BLANK for value in found)


class Adapters:
    """Reads what the active adapters of a run's options give to overridable initializers."""

    def __init__(self, elements: Mapping[str, str | None]) -> None:
        self._elements = {name: kind for name, kind in elements.items() if kind and kind in _CODES}
        self._session: Any = None

    def feed(self, options: RunOptions | None) -> dict[str, NDArray[Any]]:
        if not (self._elements and hasattr(options, "add_active_adapter")):
            return {}
        self._session = self._session or open_session(_probe(self._elements, are_inputs=True))
        found = zip(self._elements, self._session.run(None, {}, options), strict=True)
        return {name: value for name, value in found if value.shape != _BLANK}


def _probe(elements: Mapping[str, str], *, are_inputs: bool) -> bytes:
    """A model that returns its initializers. The numbers are those of `onnx.proto`'s fields."""
    graph = [_field(2, b"probe")]
    for name, element in elements.items():
        label, code = name.encode(), _CODES[element]
        sizes = b"".join(_field(1, size) for size in _BLANK)
        port = _field(1, label) + _field(2, _field(1, _field(1, code)))
        graph += [_field(5, sizes + _field(2, code) + _field(8, label)), _field(12, port)]
        graph += [_field(11, port)] * are_inputs
    return _field(1, 10) + _field(7, b"".join(graph)) + _field(8, _field(2, 18))


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
