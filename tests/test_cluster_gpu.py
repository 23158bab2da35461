"""`device="gpu"` from Python. The kernels' own tests are in Rust, and need no such build."""

import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_cluster import blobs

from lowwater.cluster import HDBSCAN, dendrogram, linkage, mst


@pytest.fixture
def gpu(monkeypatch):
    for adapter in ("", "llvmpipe"):
        monkeypatch.setenv("LOWWATER_GPU", adapter)
        try:
            return mst([0, 1], device="gpu")
        except RuntimeError as error:
            reason = str(error)
    pytest.skip(reason)


def test_a_gpu_that_cannot_be_used_is_an_error(monkeypatch):
    monkeypatch.setenv("LOWWATER_GPU", "no such card")
    for call in (mst, linkage, dendrogram, lambda x, device: HDBSCAN(device=device).fit(x)):
        with pytest.raises(RuntimeError, match="cannot use the GPU"):
            call(blobs(0), device="gpu")
    with pytest.raises(RuntimeError, match="only spanned on the CPU"):
        mst(1 - np.eye(3), metric="precomputed", device="gpu")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_results_are_the_cpus(gpu, metric):
    points = blobs(1, 700, 48).astype(np.float32)
    on_cpu, on_gpu = (HDBSCAN(metric=metric, device=own).fit(points) for own in ("cpu", "gpu"))
    assert_array_equal(on_gpu.single_linkage_tree_, on_cpu.single_linkage_tree_)
    assert_array_equal(on_gpu.predict(points), on_cpu.predict(points))


def test_ctrl_c_stops_a_long_call(gpu):
    points = np.random.default_rng(0).random((400_000, 48), dtype=np.float32)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        mst(points, device="gpu")
    assert time.monotonic() - started < 30
    assert mst([0, 2], device="gpu")[1] == 2


def test_a_forked_process_is_told_to_spawn(gpu):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(mst, ([0, 1],), {"device": "gpu"})
        with pytest.raises(RuntimeError, match="forked"):
            result.get(60)
