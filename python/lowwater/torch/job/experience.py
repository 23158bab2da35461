"""What a job's calls have shown of the room that its step wants."""

from collections.abc import Callable
from dataclasses import dataclass

from lowwater.plan import Plan
from lowwater.torch.job.division import Division, Wants
from lowwater.torch.planning.outcome import Outcome

# A step gets this many times its floor if it must, and that many if it can.
_LEAST_FLOORS, _AMPLE_FLOORS = 1.25, 2
# Or this share of the total, if that is more: state is cheaper to move than a step is to repeat.
_AMPLE_SHARE = 8
_NEGLIGIBLE_BYTES = 64 << 10


@dataclass
class Experience:
    total: int
    inputs: int = 0
    """The bytes of the largest."""
    outliving: int = 0
    """The most that a step has left behind, as outputs that the caller keeps."""
    latest: tuple[Outcome, Callable[[], Plan | None]] | None = None
    _wants: Wants | None = None
    _wants_inputs: int = 0

    @property
    def has_larger_inputs(self) -> bool:
        """Whether it must guess from smaller ones."""
        return self._wants is not None and self.inputs > self._wants_inputs

    def wants(self, division: Division, least: int) -> Wants:
        if self._wants is None:
            return division.first_wants(least)
        growth = max(self.inputs / max(self._wants_inputs, 1), 1)
        return Wants(max(int(self._wants.least * growth), least), int(self._wants.ample * growth))

    def learn(self) -> bool:
        """From the latest call, whose backward is over. Returns whether it is the first."""
        if self.latest is None:
            return False
        (outcome, plan), self.latest = self.latest, None
        left = outcome.account.live // _NEGLIGIBLE_BYTES * _NEGLIGIBLE_BYTES
        self.outliving, earlier = max(self.outliving, left), self._wants
        if (
            earlier is not None
            and not (outcome.input_bytes or 0) >= self.inputs > self._wants_inputs
        ):
            return False
        if outcome.known is not None:
            floor = max(outcome.known.needs.floor, outcome.foreseen_floor)
            plain = outcome.known.plain_bytes
        elif (traced := plan()) is not None:
            floor, plain = traced.peak_bytes, traced.plain_peak_bytes
        else:
            return False
        ample = min(plain, max(_AMPLE_FLOORS * floor, self.total // _AMPLE_SHARE))
        self._wants = Wants(int(_LEAST_FLOORS * floor), ample)
        self._wants_inputs = outcome.input_bytes or 0
        return earlier is None

    def note_refusal(self, least: int) -> None:
        """The next call is to get this much, if offloading can make the room."""
        if self._wants is not None:
            self._wants, self._wants_inputs = Wants(least, least), self.inputs - 1
