"""The arguments of `fit`."""

import os
from contextlib import suppress
from dataclasses import dataclass

from lowwater.torch.planning.budget import Budget


@dataclass(frozen=True)
class Settings:
    budget: Budget
    strategy: str = "search"
    exact: bool = False
    compile: bool = False
    offload: bool | str = False
    total: int | None = None

    def __post_init__(self) -> None:
        if self.strategy not in ("search", "checkpoints"):
            raise ValueError(f'strategy is "search" or "checkpoints", not {self.strategy!r}')
        if self.total is not None and self.budget.kind not in ("bytes", "one forward"):
            raise ValueError("with total=, give the step's budget as a size, or leave it out")

    @property
    def may_split(self) -> bool:
        is_given = self.total is not None or self.budget.kind in ("bytes", "percent", "auto")
        return is_given and not self.exact


def parse_offload(given: object) -> bool | str:
    if given is None or isinstance(given, bool):
        return bool(given)
    if not isinstance(given, str | os.PathLike) or given == "":
        raise TypeError(f"offload is True, for the host's memory, or a folder; not {given!r}")
    return os.path.abspath(os.path.expanduser(given))


def parse_total(given: object) -> int | None:
    if given is None:
        return None
    with suppress(TypeError, ValueError):
        if (size := Budget.parse(given)).kind == "bytes":
            return int(size.amount)
    raise ValueError(f'cannot read total={given!r}; give bytes, or a size such as "24GiB"')
