"""`lowwater run` beside ONNX Runtime: results, latency and peak resident memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx_zoo import NAMES, TOKENS, path_of

import lowwater

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

TIMED = ("resnet50", "minilm", "mobilenet_v2")
MIB = 1 << 20
PEER = """
import sys, numpy, onnxruntime
feed = {name: numpy.load(file) for name, file in (pair.split("=") for pair in sys.argv[2:])}
if feed:
    onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)
"""
# A child's peak starts at its parent's size, so a small process does the starting.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def peer_session(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would otherwise spin on through our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def feed_for(session):
    rng = np.random.default_rng(0)

    def array(port):
        if port.type == "tensor(float)":
            return rng.standard_normal(port.shape, dtype=np.float32)
        least, most = {"attention_mask": (1, 1), "token_type_ids": (0, 1)}.get(port.name, (0, 9999))
        return rng.integers(least, most, (1, TOKENS), endpoint=True)

    return {port.name: array(port) for port in session.get_inputs()}


def results(name, path):
    peer = peer_session(path, 1)
    feed = feed_for(peer)
    expected = peer.run(None, feed)[0]
    del peer
    errors = []
    for executor in ("linear", "dataflow", "parallel"):
        session = lowwater.Session(path, threads=2, executor=executor)
        errors.append(f"{np.abs(session.run(None, feed)[0] - expected).max():.1e}")
        backends = {step.backend for step in session.profile()}
        del session
    print(f"{name}: errors {errors} in values up to {np.abs(expected).max():.2g}, on {backends}")
    return feed


def latency(path, feed, threads, repeats):
    """The least of several turns. One thread is timed by its CPU time, and more by the clock."""
    clock = time.process_time if threads == 1 else time.perf_counter
    sessions = [lowwater.Session(path, threads=threads), peer_session(path, threads)]

    def milliseconds(session):
        started = clock()
        session.run(None, feed)
        return (clock() - started) * 1e3

    ours, peers = np.min([[milliseconds(s) for s in sessions] for _ in range(repeats)], axis=0)
    print(f"  {threads} threads: {ours:.1f} ms against {peers:.1f}, {ours / peers:.2f} times")


def peak_mib(*command):
    line = [sys.executable, "-S", "-c", METER, *map(str, command)]
    *output, peak = subprocess.run(line, capture_output=True, check=True).stdout.splitlines()
    return int(peak) / MIB, output


def memory(path, feed):
    with tempfile.TemporaryDirectory() as folder:
        pairs = [f"{name}={Path(folder, name)}.npy" for name in feed]
        for name, array in feed.items():
            np.save(Path(folder, name), array)
        flags = [f"--input={pair}" for pair in pairs]
        command = [sys.executable, "-m", "lowwater", "run", path, *flags, "-o", Path(folder, "o")]
        ours, [answer] = peak_mib(*command, "--json")
        idle, _ = peak_mib(sys.executable, "-c", PEER)
        peers, _ = peak_mib(sys.executable, "-c", PEER, path, *pairs)
    weights, arena = (json.loads(answer)[f"{part}_bytes"] / MIB for part in ("weight", "arena"))
    print(
        f"  peak {ours:.1f} MiB: weights {weights:.1f}, arena {arena:.1f}, "
        f"the rest {ours - weights - arena:.1f}; against {peers - idle:.1f} above its imports"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=NAMES)
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    for name in arguments.models:
        path = path_of(name)
        feed = results(name, path)
        if name in TIMED:
            for threads in (1, 2):
                latency(path, feed, threads, arguments.repeats)
            memory(path, feed)


if __name__ == "__main__":
    main()
