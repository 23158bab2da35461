"""Both back ends, on the node cases of the `onnx` package."""

import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_models import agree, encode, kinds, noise

import lowwater

CLAIMED = """
    Abs Add And AveragePool BatchNormalization Ceil Clip Concat ConstantOfShape Conv Cos Div Dropout
    Equal Erf Exp Expand Flatten Floor Gather Gelu Gemm GlobalAveragePool Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log
    LogSoftmax MatMul Max MaxPool Min Mul Neg Not Or Pad Pow PRelu Reciprocal ReduceMean ReduceSum
    Relu Reshape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Sum Swish Tanh Tile Transpose
    Trilu Unsqueeze Where Xor ArgMax ArgMin Atan ConvTranspose CumSum DepthToSpace GatherElements
    GatherND GlobalMaxPool GroupNormalization InstanceNormalization Range ReduceL1 ReduceL2
    ReduceLogSum ReduceMax ReduceMin ReduceProd ReduceSumSquare Resize RMSNormalization Round
    ScatterElements ScatterND Softplus SpaceToDepth TopK Elu Mish Sign
"""
# These read their inputs after the first, or all of them, while loading.
NEED_CONSTANTS = """
    BatchNormalization ConstantOfShape Expand Pad ReduceMean ReduceSum Reshape Slice Split Squeeze
    Tile Unsqueeze CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare
"""
TYPES = {"float32", "int32", "int64", "bool"}
# Parts of the names of cases that docs/runtime.md leaves to ONNX Runtime.
UNCLAIMED = """
    training with_argmax dropout_default_mask pow_types negative_pad
    pad_to_empty reduce_mean_empty count_include_pad_is_1_ceil_mode_is_True
    convtranspose_output_shape convtranspose_kernel_shape convtranspose_autopad
    max_bool min_bool set_bool cubic tf_crop antialias nearest_axes nearest_not half_pixel_symmetric
    elements_mean scatternd_mean
    spacetodepth_dcr spacetodepth_crd batchwise peepholes
"""


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_claimed(case):
    nodes, values = case.model.graph.node, [as_array(v) for part in case.data_sets[0] for v in part]
    return (
        len(nodes) == 1
        and nodes[0].op_type in CLAIMED.split()
        and nodes[0].output[0]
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
    outputs = session.run(None, dict(named[:variables]))
    assert session.footprint and not kinds(session, "onnxruntime")
    for found, wanted in zip(outputs, expected, strict=True):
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


def test_every_case_that_onnx_runtime_passes(cases, tmp_path):
    path, faults, count = tmp_path / "case.onnx", [], 0
    quiet = onnxruntime.SessionOptions()
    quiet.intra_op_num_threads, quiet.log_severity_level = 1, 4
    for case in cases:
        inputs, expected = ([as_array(value) for value in part] for part in case.data_sets[0])
        ports = zip(case.model.graph.input, inputs, strict=True)
        feed = {port.name: np.asarray(v) if isinstance(v, np.generic) else v for port, v in ports}
        onnx.save(case.model, path)
        if is_right(lambda: lowwater.Session(path, threads=1), feed, expected):
            count += 1
        elif is_right(lambda: onnxruntime.InferenceSession(path, quiet), feed, expected):
            faults.append(case.name)
    print(f"{count} of {len(cases)} cases")
    assert count > 1600 and not faults, faults


def is_right(open_session, feed, expected):
    try:
        return is_close(open_session().run(None, feed), expected)
    except Exception:
        return False


def is_close(found, expected):
    if isinstance(expected, list | tuple):
        return all(is_close(a, as_array(b)) for a, b in zip(found, expected, strict=True))
    found, expected = np.asarray(found), np.asarray(expected)
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    slack = 1e-3 if expected.dtype == np.float16 else 1e-5
    is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return is_alike and np.allclose(found, expected, 2e-3, slack, equal_nan=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_transposed_convolutions_and_resizes(seed):
    rng = np.random.default_rng(seed)
    rank, groups, channels, columns = (
        1 + seed % 3,
        int(rng.choice([1, 1, 3])),
        *rng.choice([1, 5, 19], 2),
    )
    kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (5, 4, 3))
    pads, extra = (
        [int(rng.integers(k)) for k in kernel * 2],
        [int(rng.integers(s)) for s in strides],
    )
    mode = rng.choice(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
    text = f"""(float[2, {groups * channels}{", n" * rank}] x) => (float y, float near, float mixed)
    {{
        y = ConvTranspose<strides = {strides}, pads = {pads}, dilations = {dilations},
                          output_padding = {extra}, group = {groups}>(x, w, b)
        near = Resize<coordinate_transformation_mode = "{mode}">(y, , scales)
        mixed = Resize<coordinate_transformation_mode = "{mode}", mode = "linear">(y, , scales)
    }}"""
    scales = np.float32([1, 1, *rng.choice([0.6, 1, 2, 2.5], rank)])
    if rank == 1:
        text = text.replace(', mode = "linear"', ', nearest_mode = "ceil"')
    weights = {"w": noise(groups * channels, columns, *kernel), "b": noise(groups * columns)}
    feeds = [{"x": noise(2, groups * channels, *[n] * rank)} for n in (5, 7)]
    session = agree(encode(text, scales=scales, **weights), *feeds, atol=1e-4, threads=3)
    assert not kinds(session, "onnxruntime")


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("operator", ["LSTM<", "GRU<", "GRU<linear_before_reset = 1,"])
def test_recurrences_over_sequences_of_several_lengths(operator, direction):
    ways, width = 1 + (direction == "bidirectional"), 37 * (4 if operator == "LSTM<" else 3)
    text = f"""(float[n, 3, 9] x, int32[3] lengths, float[{ways}, 3, 37] start)
        => (float y, float h) {{
        y, h = {operator} hidden_size = 37, direction = "{direction}">(x, w, r, b, lengths, start)
    }}"""
    weights = {
        "w": noise(ways, width, 9),
        "r": noise(ways, width, 37) / 6,
        "b": noise(ways, 2 * width),
    }
    runs = (6, [6, 2, 0]), (4, [4, 4, 1])
    feeds = [
        {"x": noise(n, 3, 9), "lengths": np.int32(k), "start": noise(ways, 3, 37)} for n, k in runs
    ]
    assert not kinds(agree(encode(text, **weights), *feeds), "onnxruntime")


@pytest.mark.parametrize("ending", ["s = Cast<to = 1>(p)", "n = IsNaN(p) s = Where(n, zero, p)"])
def test_attention_never_holds_its_whole_scores(ending):
    text = f"""(float[2, 3, n, 8] q, float[2, 1, 8, n] k, float[1, 3, n, 5] v, float[n, n] mask)
        => (float y) <float half = {{0.5}}, float zero = {{0}}> {{
        a = MatMul(q, k) b = Mul(half, a) c = Add(mask, b) p = Softmax(c) {ending} y = MatMul(s, v)
    }}"""
    n, mask = 500, np.triu(np.full((500, 500), -np.inf, np.float32), 1)
    mask[7] = -np.inf
    feed = {"q": noise(2, 3, n, 8), "k": noise(2, 1, 8, n), "v": noise(1, 3, n, 5), "mask": mask}
    session = agree(encode(text), feed, threads=3)
    assert kinds(session) == ["Attention"] and session.footprint.arena_bytes < n * n * 4 / 2
