"""Turns a value that the forward made whole into a deferred one, for a backward that lacks room."""

import weakref
from typing import Any

from lowwater import _core
from lowwater.torch import compat
from lowwater.torch.recording.deferring import drafting, widths
from lowwater.torch.recording.deferring.parts import Part, numbers
from lowwater.torch.trace import CPU, Ref, Value, leaves


class Lifter:
    def __init__(self, wide_bytes: int) -> None:
        self._wide_bytes = wide_bytes
        self._lifted: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        self._unliftable: set[int] = set()

    def lift(
        self, saved: _core.Saved, depth: int = widths.LONGEST_CHAIN // 2
    ) -> tuple[Ref, Part] | None:
        """The saved window and its part, if recorded calls make that from narrow values."""
        described = saved.describe()
        if described is None:
            return None
        value, count, (dtype, offset, shape, stride) = described
        if count <= self._wide_bytes or value in self._unliftable or not depth:
            return None
        part = self._lifted.get(value) or self._lift_maker(saved, depth)
        if part is None or (part.value.bytes, part.value.layout.dtype) != (count, dtype):
            self._unliftable.add(value)
            return None
        self._lifted[value] = part
        return Ref(part.id, dtype, tuple(shape), stride, offset), part

    def _lift_maker(self, saved: _core.Saved, depth: int) -> Part | None:
        maker = saved.maker()
        if maker is None or not isinstance(maker[0], compat.OpOverload):
            return None
        op, args, kwargs, fresh, device = maker

        def operand(arg: Any) -> tuple[Ref, Part] | None:
            if not isinstance(arg, _core.Saved) or (described := arg.describe()) is None:
                return None
            dtype, _, shape, stride = described[2]
            layout = Ref(next(numbers), dtype, tuple(shape), stride)
            return self.lift(arg, depth - 1) or (
                layout,
                Part(Value(layout, device or CPU), saved=arg),
            )

        drafted = drafting.draft(op, args, kwargs, operand)
        if drafted is None:
            return None
        deferred, returned = drafted
        if not any(part.maker for part in deferred.operands.values()):
            if not widths.starts_chain(deferred):
                return None
        elif widths.ends_chain(deferred) or widths.meets_wide_tensor(deferred):
            return None
        if fresh is not None:
            returned = list(leaves(returned))[fresh[0]]
            # A saved window assumes the strides that the real kernel gave.
            if fresh[1] is None or (tuple(fresh[1][2]), fresh[1][3]) != (
                returned.shape,
                returned.stride,
            ):
                return None
        deferred.runs = 1
        return drafting.parts_of(deferred, is_end=False)[returned.value]
