"""Small ONNX models, and comparing runs of them with ONNX Runtime's."""

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

import lowwater


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def build(text, *, opset=18, ir=10, **weights):
    """An output that is written as a scalar may have any shape."""
    header = f'<ir_version: {ir}, opset_import: ["": {opset}, "com.microsoft": 1]> g '
    model = parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items()
    )
    for output in model.graph.output:
        if output.type.HasField("tensor_type") and not output.type.tensor_type.shape.dim:
            output.type.tensor_type.ClearField("shape")
    return model


def encode(text, **options):
    return build(text, **options).SerializeToString()


def plain_session(model):
    """ONNX Runtime without its fused kernels, of which those for bytes may saturate."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options)


def agree(model, *feeds, rtol=1e-4, atol=1e-5, **options):
    """One session of each runtime takes all the feeds in turn."""
    ours, theirs = lowwater.Session(model, **options), plain_session(model)
    for feed in feeds:
        for found, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(
                found.astype(float), expected.astype(float), rtol, atol, strict=True
            )
    return ours


def kinds(session, backend="native"):
    return [step.kind for step in session.profile() if step.backend == backend]
