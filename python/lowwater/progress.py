"""A progress bar that appears only on a terminal, and only after a second."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress(what: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the fraction done."""
    shape = "lowwater: {desc} {bar} {percentage:3.0f}% [{elapsed}]"
    with tqdm(total=1, desc=what, bar_format=shape, delay=1, leave=False, disable=None) as bar:

        def report(done: float) -> None:
            bar.update(min(done, 1) - bar.n)

        yield report
