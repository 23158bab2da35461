"""Both back ends, on the node cases of the `onnx` package."""

import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import lowwater

CLAIMED = """
    Abs Add And AveragePool BatchNormalization Ceil Clip Concat ConstantOfShape Conv Cos Div Dropout
    Equal Erf Exp Expand Flatten Floor Gather Gelu Gemm GlobalAveragePool Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log
    LogSoftmax MatMul Max MaxPool Min Mul Neg Not Or Pad Pow PRelu Reciprocal ReduceMean ReduceSum
    Relu Reshape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Sum Swish Tanh Tile Transpose
    Trilu Unsqueeze Where Xor
"""
# These read their inputs after the first, or all of them, while loading.
NEED_CONSTANTS = """
    BatchNormalization ConstantOfShape Expand Pad ReduceMean ReduceSum Reshape Slice Split Squeeze
    Tile Unsqueeze
"""
TYPES = {"float32", "int32", "int64", "bool"}
# Parts of the names of cases that docs/runtime.md leaves to ONNX Runtime.
UNCLAIMED = """
    training with_argmax dropout_default_mask edge_pad reflect_pad wrap_pad pow_types negative_pad
    pad_to_empty reduce_mean_empty count_include_pad_is_1_ceil_mode_is_True
"""


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_claimed(case):
    nodes, values = case.model.graph.node, [as_array(v) for part in case.data_sets[0] for v in part]
    return (
        len(nodes) == 1
        and nodes[0].op_type in CLAIMED.split()
        and all(isinstance(v, np.ndarray | np.generic) and v.dtype.name in TYPES for v in values)
        and not any(part in case.name for part in UNCLAIMED.split())
    )


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def run_case(case, path, variables):
    """Checks the case with its first few inputs fed and the rest constant."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = ([np.asarray(as_array(v)) for v in part] for part in case.data_sets[0])
    named = list(zip((declared.name for declared in model.graph.input), inputs, strict=True))
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in named[variables:])
    onnx.save(model, path)
    session = lowwater.Session(path, threads=1)
    assert all(step.backend == "native" for step in session.profile())
    for found, wanted in zip(session.run(None, dict(named[:variables])), expected, strict=True):
        if wanted.dtype == np.float32:
            np.testing.assert_allclose(found, wanted, rtol=case.rtol, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_every_claimed_case_runs_natively(cases, tmp_path):
    faults, counts = {}, Counter()
    for case in filter(is_claimed, cases):
        op_type = case.model.graph.node[0].op_type
        counts[op_type] += 1
        choices = {0 if op_type == "ConstantOfShape" else 1}
        if op_type not in NEED_CONSTANTS.split():
            choices.add(len(case.model.graph.input))
        for variables in choices:
            try:
                run_case(case, tmp_path / "case.onnx", variables)
            except (AssertionError, ValueError, RuntimeError) as error:
                faults[case.name, variables] = str(error)[:300]
    print(f"{counts.total()} cases of {len(counts)} operators")
    assert not faults, "\n".join(f"{case}: {fault}" for case, fault in faults.items())
    assert set(counts) == set(CLAIMED.split())


def test_no_other_case_is_answered_wrongly(cases, tmp_path):
    """Whatever loads, on either back end, and is right in ONNX Runtime, is right here."""
    path, faults, count = tmp_path / "case.onnx", [], 0
    for case in cases:
        inputs, expected = ([as_array(value) for value in part] for part in case.data_sets[0])
        is_plain = all(
            isinstance(v, np.ndarray) and v.dtype.name in TYPES for v in inputs + expected
        )
        if is_claimed(case) or not is_plain or len(case.model.graph.node) > 1:
            continue
        onnx.save(case.model, path)
        feed = {
            port.name: value for port, value in zip(case.model.graph.input, inputs, strict=True)
        }
        try:
            session = lowwater.Session(path, threads=1)
        except ValueError:
            continue
        count += 1
        if not is_right(session, feed, expected) and is_right(
            onnxruntime.InferenceSession(path), feed, expected
        ):
            faults.append(case.name)
    assert count > 500 and not faults


def is_right(session, feed, expected):
    try:
        found = session.run(None, feed)
    except Exception:
        return False
    pairs = zip(found, expected, strict=True)
    return all(
        a.shape == b.shape and np.allclose(a, b, 2e-3, 1e-5, equal_nan=True) for a, b in pairs
    )
