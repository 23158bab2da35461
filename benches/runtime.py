"""`Session` and `lowwater run` beside ONNX Runtime: results, loading, latency and peak memory.

Each runs in a process of its own. Peaks leave out Python and the imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.random import default_rng
from onnx_zoo import NAMES, path_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MIB = 1 << 20
# The tokens of each one's prompt.
DECODERS = {
    "distilgpt2_decoder": 64,
    "distilgpt2_decoder_900": 900,
    "merged_decoder": 64,
    "smollm2": 64,
    "smollm2_8": 8,
    "smollm2_1024": 1024,
}
# The size of every open dimension but the batch.
LENGTHS = {"piper": 100, "kokoro": 30, "whisper_decoder": 32, "unet": 1024, "unet_4096": 4096}
BUDGETS = {"unet": 64 * MIB, "unet_4096": 64 * MIB}
# Of the U-Net's input and output, which the command holds within its budget.
PIXEL_BYTES = 28
TOKENS = 64
# A child's peak starts at its parent's size, so a small process does the starting.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def peak_mib(*command):
    line = [sys.executable, "-S", "-c", METER, *map(str, command)]
    *output, peak = subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return int(peak) / MIB, output


def first_feed(name, ports):
    rng, length = default_rng(0), (LENGTHS | DECODERS).get(name, 128)
    given = {
        # Without noise, so that two runtimes can agree.
        "scales": np.float32([0, 1, 0]),
        "speed": np.float32([1]),
        "style": rng.standard_normal((1, 256), np.float32) / 10,
        "input_lengths": np.int64([length]),
        "attention_mask": np.ones((1, length), np.int64),
        "token_type_ids": np.zeros((1, length), np.int64),
        "position_ids": np.arange(length)[None],
        "use_cache": np.array([False]),
    }

    def array(port):
        sizes = {"batch_size": 1, "old": 0}
        shape = [size if isinstance(size, int) else sizes.get(size, length) for size in port.shape]
        if port.type == "tensor(float)":
            return rng.standard_normal(shape, np.float32)
        return rng.integers(1, 100, shape)

    return {port.name: given[port.name] if port.name in given else array(port) for port in ports}


def next_token(feed, outputs):
    """The feed for a length that has not been seen, with the cache that the last run gave."""
    length = feed["attention_mask"].shape[1]
    caches = [name for name in feed if name.startswith("past.")]
    return {
        "input_ids": np.int64([[length]]),
        "attention_mask": np.ones((1, length + 1), np.int64),
        "position_ids": np.int64([[length]]),
        **dict(zip(caches, outputs[1:], strict=True)),
        **({"use_cache": np.array([True])} if "use_cache" in feed else {}),
    }


def seconds_to_resize(session, feed, outputs):
    """How much longer a run spends outside its steps at a new length than at the last one."""
    outside = []
    for _ in range(16):
        feed = next_token(feed, outputs)
        for _ in range(2):
            started = time.perf_counter()
            outputs = session.run(None, feed)
            elapsed = time.perf_counter() - started
            # So that both runs find the blocks of the last one free, as they do in decoding.
            outputs = [output.copy() for output in outputs]
            outside.append(elapsed - sum(step.seconds for step in session.profile()))
    return np.median(outside[::2]) - np.median(outside[1::2])


def resident_mib(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024


def measure(runtime, name, path, threads, seconds, folder):
    """Runs in the child. One thread is timed by its CPU time, and more by the clock."""
    if runtime == "lowwater":
        from lowwater import Session

        def load():
            return Session(path, threads=threads, budget=BUDGETS.get(name))
    else:
        import onnxruntime

        def load():
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 3
            return onnxruntime.InferenceSession(path, options)

    clock = time.process_time if threads == 1 else time.perf_counter
    idle, started = resident_mib("VmRSS:"), clock()
    session = load()
    feed = first_feed(name, session.get_inputs())
    outputs, times = session.run(None, feed), []
    first = clock() - started
    folder = Path(folder)
    for key, array in feed.items():
        np.save(folder / f"{key}.npy", array)
    # The peer's second run is slow too, since it sets up its memory then.
    least = TOKENS if name in DECODERS else 1 if name == "unet_4096" else 3
    while len(times) < least or (name not in DECODERS and sum(times) < seconds):
        if name in DECODERS:
            feed = next_token(feed, outputs)
        del outputs
        started = clock()
        outputs = session.run(None, feed)
        times.append(clock() - started)
    # Boxes whose scores all but tie may change places, so a detector is judged by its scores.
    np.save(folder / runtime, outputs[name == "ssdlite"])
    # A decoder's mean includes whatever its new lengths cost.
    latency = np.mean(times) if name in DECODERS else min(times)
    peak = resident_mib("VmHWM:") - idle
    figures = {"first": first, "ms": latency * 1e3, "peak": peak, "inputs": list(feed)}
    if name in DECODERS and runtime == "lowwater":
        figures["resizing"] = seconds_to_resize(session, feed, outputs)
    print(json.dumps(figures))


def compare(name, path, threads, seconds, folder):
    def child(runtime):
        arguments = json.dumps([runtime, name, str(path), threads, seconds, str(folder)])
        return json.loads(peak_mib(sys.executable, __file__, "--child", arguments)[1][-1])

    ours = child("lowwater")
    # The peer would need some 15 GiB.
    if name == "unet_4096":
        print(f"{name}, {threads}: {ours['ms']:.0f} ms; {ours['peak']:.0f} MiB", flush=True)
        return ours["inputs"]
    peers = child("onnxruntime")
    found, expected = (np.load(folder / f"{it}.npy") for it in ("lowwater", "onnxruntime"))
    error = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
    figures = [("ms", 1, "ms"), ("peak", 0, "MiB"), ("first", 2, "s to a result")]
    cells = [
        f"{ours[key]:.{digits}f} and {peers[key]:.{digits}f} {unit} ({ours[key] / peers[key]:.2f})"
        for key, digits, unit in figures
    ]
    if "resizing" in ours:
        cells.append(f"{ours['resizing'] * 1e6:.0f} µs for a new length")
    largest = np.abs(expected).max()
    print(f"{name}, {threads}: {'; '.join(cells)}; off by {error:.1e} in {largest:.2g}", flush=True)
    return ours["inputs"]


def command(name, path, inputs, folder):
    flags = [f"--input={key}={folder / key}.npy" for key in inputs]
    if name in BUDGETS:
        flags.append(f"--budget={BUDGETS[name] + PIXEL_BYTES * LENGTHS[name] ** 2}")
    started = time.perf_counter()
    line = [sys.executable, "-m", "lowwater", "run", path, *flags, "-o", folder / "out", "--json"]
    peak, _ = peak_mib(*line)
    print(f"{name}, the command: {time.perf_counter() - started:.2f} s, {peak:.0f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=[*dict.fromkeys([*NAMES, *DECODERS, *LENGTHS])]
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1, help="to repeat each model for")
    parser.add_argument("--no-command", action="store_true")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return measure(*arguments.child)
    for name in arguments.models:
        path = path_of(name if name in NAMES else name.rpartition("_")[0])
        with tempfile.TemporaryDirectory() as folder:
            for threads in arguments.threads:
                inputs = compare(name, path, threads, arguments.seconds, Path(folder))
            if not arguments.no_command:
                command(name, path, inputs, Path(folder))


if __name__ == "__main__":
    main()
