"""HDBSCAN's predictions and memberships beside the `hdbscan` package's, in CPU seconds."""

import time
from collections.abc import Callable
from functools import partial

import hdbscan
from spanning import clustered

from lowwater.cluster import HDBSCAN

# Fitted points, new points and dimensions.
SIZES = [(20_000, 5_000, 2), (20_000, 5_000, 5), (5_000, 1_000, 384)]
LEAST_SIZE = 15


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    print("points, new points, dimensions | call | seconds, the package's and the ratio")
    for count, new_count, dimensions in SIZES:
        points = clustered(count + new_count, dimensions)
        points, new = points[:count], points[count:]
        # The package does not count the point itself.
        ours = HDBSCAN(LEAST_SIZE, LEAST_SIZE + 1, n_jobs=1).fit(points)
        theirs = hdbscan.HDBSCAN(LEAST_SIZE, core_dist_n_jobs=1).fit(points)
        calls = {"preparing": (partial(ours.predict, new[:1]), theirs.generate_prediction_data)}
        for name, arguments in [
            ("approximate_predict", [new]),
            ("membership_vector", [new]),
            ("all_points_membership_vectors", []),
        ]:
            own, peer = getattr(ours, name), getattr(hdbscan, name)
            calls[name] = partial(own, *arguments), partial(peer, theirs, *arguments)
        for name, pair in calls.items():
            own, peer = map(seconds, pair)
            cells = f"{own:.3f}, {peer:.2f}, {peer / own:.0f}"
            print(f"{count}, {new_count}, {dimensions}", name, cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
