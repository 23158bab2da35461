"""A head's gradients, made in its loss's own pass so that its logits need no second one.

They are for a seed of one. The backward gets them, scaled, only if it asks for the very same calls
on the very same tensors, so a wrong guess costs time and never changes a result.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lowwater import _core
from lowwater.torch.recording.deferring.deriving import Derived
from lowwater.torch.recording.deferring.parts import Deferred, Part, chain_of
from lowwater.torch.trace import Ref, leaves

_SEED = "seed"
# Autograd spells these out, and a deferred call never changes them.
_IDLE_KEYWORDS = ("device", "layout")


@dataclass(frozen=True)
class Early:
    """It lives as long as the loss's scores do, so it must hold no deferred call."""

    forward: frozenset[int]
    """The parts of the forward's pass."""
    operands: Sequence[Part]
    """The real ones that its gradients read."""
    gradients: dict[Hashable, _core.Saved]
    """By the form of the calls that make each."""
    bytes: int
    flops: int

    @staticmethod
    def of(
        derived: Derived, chain: Sequence[Deferred], total_weight: Part, made: Sequence[_core.Saved]
    ) -> "Early":
        """`chain` is the forward's, and `made` has a tensor for each derived gradient."""
        forward = frozenset(number for deferred in chain for number in deferred.results)
        calls, operands = chain_of(derived.gradients)
        names: dict[int, Hashable] = {number: number for number in forward}
        names |= {part.id: part.id for part in operands} | {derived.seed.id: _SEED}
        forms = (_form(part, names) for part in derived.gradients)
        return Early(
            forward,
            [*operands, total_weight],
            dict(zip(forms, made, strict=True)),
            sum(part.value.bytes for part in derived.gradients),
            sum(deferred.flops for deferred in calls if deferred not in chain),
        )

    def find(
        self, targets: Sequence[Part], given: Mapping[Part, Tensor]
    ) -> tuple[list[_core.Saved], Tensor] | None:
        """What stands for each of `targets`, and the seed. `given` has their real operands."""
        ours = {part.id: part.fetch() for part in self.operands}
        names: dict[int, Hashable] = {number: number for number in self.forward}
        names |= {part.id: _name_among(ours, tensor) for part, tensor in given.items()}
        seeds = [tensor for part, tensor in given.items() if names[part.id] == _SEED]
        forms = [_form(part, names) for part in targets]
        if len(seeds) != 1 or not all(form in self.gradients for form in forms):
            return None
        return [self.gradients[form] for form in forms], seeds[0]


def _name_among(known: dict[int, Tensor], tensor: Tensor) -> Hashable:
    alike = {number: other for number, other in known.items() if other.dtype == tensor.dtype}
    same = (number for number, other in alike.items() if other.data_ptr() == tensor.data_ptr())
    # The recorder reads a small input, such as the labels, from a copy.
    copied = (number for number, other in alike.items() if _is_copy(other, tensor))
    return next(itertools.chain(same, copied), _SEED)


def _is_copy(ours: Tensor, theirs: Tensor) -> bool:
    return ours.dim() > 0 and ours.stride() == theirs.stride() and ours.equal(theirs)


def _form(part: Part, names: dict[int, Hashable]) -> Hashable:
    """Equal for two parts that the same calls make from those in `names`, which it adds to."""
    if part.id not in names:
        assert part.maker is not None
        call, operands = part.maker.call, part.maker.operands
        named = tuple(item for item in call.kwargs.items() if item[0] not in _IDLE_KEYWORDS)
        arguments = tuple(
            (_form(operands[arg.value], names), arg.on(0)) if type(arg) is Ref else arg
            for arg in leaves((call.args, named))
        )
        names[part.id] = call.target, arguments, call.writes.index(part.id)
    return names[part.id]
