"""Inputs of any size for each command. Each function writes files and returns their arguments."""

import json
import random
import subprocess
from pathlib import Path
from typing import Any

import packing
from synthetic_graphs import transformer

Arguments = list[object]
OPERATORS_PER_LAYER = 48


def save_graph(path: Path, tensors: list[Any], ops: list[Any]) -> Path:
    graph = {"format": "lowwater-graph", "version": 1, "tensors": tensors, "ops": ops}
    path.write_text(json.dumps(graph))
    return path


def training_step(folder: Path, operators: int, _: str) -> Arguments:
    path = folder / "step.json"
    path.write_text(transformer(operators // OPERATORS_PER_LAYER))
    return [path]


def planned_step(folder: Path, operators: int, lowwater: str) -> Arguments:
    graph, plan = training_step(folder, operators, lowwater)[0], folder / "checked.json"
    command = [lowwater, "plan", graph, "--budget", "100%", "-o", plan]
    subprocess.run(command, check=True, capture_output=True)
    return [graph, "--plan", plan]


def fan(folder: Path, readers: int, _: str) -> Arguments:
    """One tensor with many readers, and one operator that joins their results."""
    sizes, names = random.Random(0), [f"t{index}" for index in range(readers)]
    tensors = [{"name": name, "bytes": 64 * sizes.randint(1, 64)} for name in ["x", *names]]
    ops = [{"name": f"make {name}", "reads": ["x"], "writes": [name]} for name in names]
    join = {"name": "join", "reads": names, "writes": []}
    return [save_graph(folder / "fan.json", tensors, [*ops, join])]


def ranks(folder: Path, count: int, _: str) -> Arguments:
    """Training steps of 500 operators that sum each weight's gradient over all ranks."""
    graph = json.loads(transformer(500 // OPERATORS_PER_LAYER))
    for key, op in enumerate(op for op in graph["ops"] if "after" in op):
        op["collective"] = {"key": key}
    return [save_graph(folder / "rank.json", graph["tensors"], graph["ops"])] * count


def buffers(folder: Path, count: int, _: str) -> Arguments:
    return [packing.write(folder / "buffers.csv", packing.generated(count))]


def tflite_model(folder: Path, operators: int, _: str) -> Arguments:
    from tflite_models import Model

    model, path = Model(), folder / "model.tflite"
    x = model.main.input([8, 4])
    for _block in range(operators // 5):
        x = model.main.bulge(x)
    model.main.output(x)
    path.write_bytes(model.bytes())
    return [path]


def onnx_model(folder: Path, nodes: int, _: str) -> Arguments:
    """Residual blocks, each with a weight of 64 KiB."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    blocks, weight = nodes // 3, np.eye(128, dtype=np.float32) / nodes
    made, weights = [], [numpy_helper.from_array(weight, f"w{at}") for at in range(blocks)]
    for at in range(blocks):
        made.append(helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"product{at}"]))
        made.append(helper.make_node("Relu", [f"product{at}"], [f"branch{at}"]))
        made.append(helper.make_node("Add", [f"x{at}", f"branch{at}"], [f"x{at + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, [256, 128])
        for at in (0, blocks)
    )
    graph = helper.make_graph(made, "blocks", [first], [last], weights)
    path = folder / "model.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    np.save(folder / "x.npy", np.ones((256, 128), np.float32))
    return [path]


def onnx_run(folder: Path, nodes: int, lowwater: str) -> Arguments:
    return [*onnx_model(folder, nodes, lowwater), "--input", f"x0={folder / 'x.npy'}"]


def dumps(folder: Path, count: int, _: str) -> Arguments:
    """Full recorders of 2,000 calls. The last rank never makes the last call."""
    paths = [folder / f"trace_{rank}.json" for rank in range(count)]
    for rank, path in enumerate(paths):
        entries = [
            {
                "record_id": call,
                "process_group": ["0", "default_pg"],
                "collective_seq_id": call + 1,
                "p2p_seq_id": 0,
                "profiling_name": "nccl:all_reduce",
                "input_sizes": [[1024]],
                "output_sizes": [[1024]],
                "input_dtypes": ["Float"],
                "state": "completed" if call < 1999 else "scheduled",
                "retired": call < 1999,
                "time_created_ns": call * 10**6 + rank,
            }
            for call in range(2000 - (rank == count - 1))
        ]
        config = {"0": {"ranks": str(list(range(count)))}}
        path.write_text(json.dumps({"version": "2.10", "entries": entries, "pg_config": config}))
    return list(paths)


def points(folder: Path, count: int, _: str) -> Arguments:
    """Fifty blobs in three dimensions, as CSV."""
    import numpy as np

    rng, path = np.random.default_rng(0), folder / "points.csv"
    centres = rng.uniform(0, 100, (50, 3))[rng.integers(50, size=count)]
    np.savetxt(path, rng.normal(centres), "%.6f", ",", header="x,y,z", comments="")
    return [path]
