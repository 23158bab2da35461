"""TRL's trainers, which compute their loss in tiles of a size that takes no notice of a budget."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lowwater.torch.recording.scope import Scope

_WIDTH = "_CHUNKED_LOGPROB_CHUNK_SIZE"
# Its backward holds about ten tiles of float32, and they may take half of the budget.
_TILES, _ITEMSIZE, _NARROWEST = 20, 4, 64


@contextmanager
def narrower_tiles(scope: Scope, tokens: int) -> Iterator[None]:
    """Has fewer words scored at once, where slices are allowed and the tiles would not fit."""
    module: Any = sys.modules.get("trl.trainer.utils")
    width, budget = getattr(module, _WIDTH, 0), scope.budget_for_slices()
    rows = min(
        tokens, getattr(sys.modules.get("trl.kernels.chunked_logprob"), "TOKEN_CHUNK_SIZE", tokens)
    )
    if budget is None or _TILES * _ITEMSIZE * rows * width <= budget:
        yield
        return
    fitting = max(budget // (_TILES * _ITEMSIZE * rows), _NARROWEST)
    # The forward hands the width to its backward.
    setattr(module, _WIDTH, 1 << (fitting.bit_length() - 1))
    scope.step.slicer.note_slices()
    try:
        yield
    finally:
        setattr(module, _WIDTH, width)
