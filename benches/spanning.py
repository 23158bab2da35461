"""Spanning trees beside quitefastmst, and ten million points beside one million."""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import quitefastmst

from lowwater.cluster import mst

SIZES = [(1_000_000, 2), (1_000_000, 3), (100_000, 8), (20_000, 64)]
CLUSTERS = 50


def uniform(count: int, dimensions: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, dimensions))


def clustered(count: int, dimensions: int) -> np.ndarray:
    """Gaussians in the unit cube, whose widths differ by up to sixteen times."""
    random = np.random.default_rng(0)
    centres = random.random((CLUSTERS, dimensions))
    widths = 10 ** random.uniform(-2.5, -1.3, (CLUSTERS, 1))
    labels = random.integers(CLUSTERS, size=count)
    return centres[labels] + widths[labels] * random.normal(size=(count, dimensions))


def timed(weights_of: Callable[[], np.ndarray]) -> tuple[float, float]:
    """The seconds that it takes, and the tree's weight."""
    start = time.perf_counter()
    weights = weights_of()
    return time.perf_counter() - start, weights.sum()


def race(points: np.ndarray, k: int, threads: int, repeats: int) -> tuple[float, float]:
    """Our least time and the peer's, taken in turns."""
    quitefastmst.omp_set_num_threads(threads)
    times = []
    for _ in range(repeats):
        ours, weight = timed(lambda: mst(points, k, threads=threads)[1])
        # The peer does not count the point itself.
        theirs, their_weight = timed(lambda: quitefastmst.mst_euclid(points, M=k - 1)[0])
        np.testing.assert_allclose(weight, their_weight, rtol=1e-12)
        times.append((ours, theirs))
    return tuple(np.min(times, axis=0))


def alone(count: int, k: int, threads: int) -> tuple[float, float]:
    """Seconds, and the bytes a point by which the peak RSS rises, input and output included."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    points = uniform(count, 3)
    seconds, _ = timed(lambda: mst(points, k, threads=threads)[1])
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / count


def growth(repeats: int) -> None:
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        for k, threads in [(1, 1), (1, 2), (10, 1), (10, 2)]:
            counts = [1_000_000, 10_000_000] * repeats
            runs = [fresh.submit(alone, count, k, threads).result() for count in counts]
            (small, _), (large, size) = min(runs[::2]), min(runs[1::2])
            print(
                f"k={k}, {threads} threads: 1e6 points {small:.2f} s, 1e7 points {large:.2f} s, "
                f"{large / small:.1f} times, {size:.0f} bytes a point",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    growth(repeats)
    print("points, dimensions, k, kind | seconds, the peer's and the ratio on one thread | on two")
    for count, dimensions in SIZES:
        for k in (1, 10):
            for make in (uniform, clustered):
                points = make(count, dimensions)
                races = [race(points, k, threads, repeats) for threads in (1, 2)]
                cells = [f"{ours:.2f}, {peer:.2f}, {peer / ours:.1f}" for ours, peer in races]
                print(f"{count}, {dimensions}, {k}, {make.__name__}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
