"""Writes calls out as straight-line Python, in which each value is a local variable."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import isfinite
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor

from lowwater.torch import compat
from lowwater.torch.compat import OpOverload
from lowwater.torch.kernels import execution, operators
from lowwater.torch.trace import Call, Ref, Value, leaves

Name = Callable[[int], str]
"""Gives the expression that reads a value."""

_FILE = "<lowwater>"


def local(value: int) -> str:
    return f"v{value}"


class Source:
    """One function. If `is_plain` it never meets a tensor subclass, so its views skip dispatch."""

    def __init__(self, header: str, values: Sequence[Value], is_plain: bool = False) -> None:
        self._values, self._lines = values, [f"def {header}:"]
        self._function = header.partition("(")[0]
        self._names: dict[int, str] = {}
        self._calls: dict[int, Call] = {}
        """By the number of the line."""
        view = compat.reinterpret if is_plain else execution.strided
        self._globals: dict[str, Any] = {"torch": torch, "view": view, "calls": self._calls}

    @property
    def text(self) -> str:
        return "\n    ".join(self._lines) + "\n"

    def compile(self) -> Callable[..., Any]:
        made: dict[str, Callable[..., Any]] = {}
        exec(compile(self.text, _FILE, "exec"), self._globals, made)
        return made[self._function]

    def line(self, text: str) -> None:
        self._lines.append(text)

    def comment(self, text: str) -> None:
        # A module's name is the user's text, and a line break in it would begin code.
        self.line(f"# {repr(text)[1:-1]}")

    def free(self, values: Iterable[int]) -> None:
        if names := ", ".join(map(local, values)):
            self.line(f"del {names}")

    def use(self, thing: Any, hint: str = "") -> str:
        """A global name for `thing`."""
        if id(thing) not in self._names:
            words = re.findall("[A-Za-z0-9]+", hint or thing.__name__)
            name = "_".join(words)
            name += f"_{len(self._globals)}" * (name in self._globals or len(words) < 2)
            self._names[id(thing)], self._globals[name] = name, thing
        return self._names[id(thing)]

    def window(self, base: str, ref: Ref) -> str:
        """`ref` as a tensor, where `base` holds its value."""
        layout = self._values[ref.value].layout
        if ref == layout:
            return base
        if ref.dtype == layout.dtype:
            return f"view({base}, {ref.shape}, {ref.stride}, {ref.offset - layout.offset})"
        named = self.use(ref, "window of"), self.use(layout, "layout of")
        return f"{self.use(execution.window, 'other type')}({base}, {named[0]}, {named[1]})"

    def call(
        self, call: Call, name: Name, dying: Sequence[int] = (), kernel: str | None = None
    ) -> None:
        """Run `call`, or `kernel` in its place. Only the values in `dying` may be destroyed."""
        changed = {old: local(new) for old, new in call.updates}
        for old, new in changed.items():
            copy = "" if old in dying else self.use(execution.copy_storage)
            self.line(f"{new} = {copy}({name(old)})" if copy else f"{new} = {name(old)}")

        def spell(arg: Any) -> str:
            if type(arg) is Ref:
                return self.window(changed.get(arg.value) or name(arg.value), arg)
            if isinstance(arg, list | tuple):
                return f"[{', '.join(map(spell, arg))}]"
            return self._literal(arg)

        target, kwargs, results = call.target, call.kwargs, call.results
        is_over_operand = bool(dying) and not call.updates
        if is_over_operand and (form := operators.out_form(target)):
            out = self._values[call.writes[0]].layout.on(dying[0])
            target, kwargs = form[0], kwargs | {form[1]: out}
        elif is_over_operand:
            target = operators.in_place_twin(target) or target
        arguments = [*map(spell, call.args), *(f"{k}={spell(arg)}" for k, arg in kwargs.items())]
        running = f"{kernel or self.kernel(target)}({', '.join(arguments)})"

        self._calls[len(self._lines) + 1] = call
        if not any(value is not None for value in results):
            self.line(running)
        elif is_over_operand:
            self.line(f"{local(call.writes[0])} = {running}")
        elif operators.returns_a_tensor(target):
            self.line(f"{local(call.writes[0])} = {self.laid_out(running, call.writes[0])}")
        else:
            self.line(f"made = [*{self.use(leaves, 'each of')}({running})]")
            for at, value in enumerate(results):
                if value is not None:
                    self.line(f"{local(value)} = {self.laid_out(f'made[{at}]', value)}")
            self.line("del made")
        self._guard(call, [name(value) for value in call.reads if value not in changed])

    def kernel(self, target: Any) -> str:
        if isinstance(target, OpOverload):
            return self.use(operators.quickest(target), str(target).removesuffix(".default"))
        return self.use(target, getattr(target, "__qualname__", "some kernel"))

    def _guard(self, call: Call, operands: Sequence[str]) -> None:
        if getattr(call.target, "namespace", "aten") != "aten" and not call.is_effect:
            for value in map(local, call.writes):
                self.line(
                    f"{value} = {self.use(execution.apart_from)}({value}, {', '.join(operands)})"
                )
        if call.is_effect and operators.is_wait(call.target):
            self.line(f"{self.use(execution.outlast_transport)}({local(call.writes[0])})")

    def laid_out(self, tensor: str, value: int) -> str:
        layout = self._values[value].layout
        if not layout.shape:
            return tensor
        return f"{self.use(execution.as_traced)}({tensor}, {layout.shape}, {layout.stride})"

    def _literal(self, arg: Any) -> str:
        is_number = type(arg) in (bool, int) or (type(arg) is float and isfinite(arg))
        is_torchs = isinstance(arg, torch.dtype | torch.layout | torch.memory_format)
        if arg is None or is_number or is_torchs or type(arg) is str:
            return repr(arg)
        return self.use(
            arg, str(arg) if isinstance(arg, OpOverload) else f"the {type(arg).__name__}"
        )


def explain(error: BaseException) -> None:
    """Note the user's line behind an error from generated code."""
    for frame, line in walk_tb(error.__traceback__):
        if frame.f_code.co_filename == _FILE and (call := frame.f_globals["calls"].get(line)):
            error.add_note(f"while running {call.kind} for {call.origin.line}")


def for_one_call(
    call: Call, values: Sequence[Value], kernel: Callable[..., Any] | None = None
) -> Callable[[Mapping[int, Tensor]], dict[int, Tensor]]:
    """A function from a call's operands to what it writes. It changes them as the call does."""
    source = Source("run(operands)", values)
    changed = [old for old, _ in call.updates]
    source.call(call, "operands[{}]".format, changed, kernel and source.use(kernel, "its kernel"))
    source.line(f"return {{{', '.join(f'{value}: {local(value)}' for value in call.writes)}}}")
    return source.compile()
