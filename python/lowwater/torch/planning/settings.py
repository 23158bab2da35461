"""The arguments of `fit`."""

from dataclasses import dataclass

from lowwater.torch.planning.budget import Budget


@dataclass(frozen=True)
class Settings:
    budget: Budget
    strategy: str = "search"
    exact: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        if self.strategy not in ("search", "checkpoints"):
            raise ValueError(f'strategy is "search" or "checkpoints", not {self.strategy!r}')

    @property
    def may_split(self) -> bool:
        return not self.exact and self.budget.kind in ("bytes", "percent", "auto")
