"""`lowwater.Session` where a program had `onnxruntime.InferenceSession`."""

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from onnx_models import agree, build, encode, noise

import lowwater

CPU = "CPUExecutionProvider"
DOUBLE = "(float[2] x) => (float[2] y) { y = Add(x, x) }"
PRODUCT = "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"


def test_providers():
    model = encode(DOUBLE)
    for providers in ([CPU], [(CPU, {"arena_extend_strategy": "kSameAsRequested"})], []):
        assert lowwater.Session(model, None, providers).get_providers() == [CPU]
    for providers in (["CUDAExecutionProvider", CPU], ["CUDAExecutionProvider"]):
        with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
            lowwater.Session(model, providers=providers)
    for options, fault in [
        ({"providers": CPU}, "must be a list"),
        ({"providers": [3]}, "a provider is a name"),
        ({"providers": [CPU], "provider_options": [{"odd": 1}]}, "'odd'"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "one entry for each"),
        ({"sess_options": 2}, "must be onnxruntime.SessionOptions"),
    ]:
        with pytest.raises((TypeError, ValueError), match=fault):
            lowwater.Session(model, **options)


@pytest.mark.filterwarnings("error")
def test_the_calls_that_libraries_make():
    providers = onnxruntime.get_available_providers()
    session = lowwater.Session(
        path_or_bytes=encode(DOUBLE), providers=providers, disabled_optimizers=["GeluFusion"]
    )
    session.disable_fallback()
    session.set_providers([CPU])
    assert session.get_provider_options() == {CPU: {}}
    assert session.get_session_options().intra_op_num_threads == 0
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([1, 2]))}
    assert session.run_with_ort_values(None, feed)[0].numpy().tolist() == [2, 4]


def test_config_entries_are_obeyed_or_warned_of(tmp_path):
    path, options = tmp_path / "m.onnx", onnxruntime.SessionOptions()
    onnx.save(build(PRODUCT, w=noise(64, 64)), path, save_as_external_data=True, location="w.bin")
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, str(tmp_path))
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.warns(UserWarning, match="set_denormal_as_zero"):
        session = lowwater.Session(path.read_bytes(), options, budget="1MiB")
    [y] = session.run(None, {"x": np.eye(64, dtype=np.float32)})
    np.testing.assert_array_equal(y, noise(64, 64))


def test_a_model_in_onnx_runtimes_own_format(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    onnxruntime.InferenceSession(encode(DOUBLE), options)
    assert lowwater.Session(tmp_path / "m.ort").run(None, {"x": [1, 2]})[0].tolist() == [2, 4]
    with pytest.raises(ValueError, match="ONNX Runtime's own format"):
        lowwater.Session(tmp_path / "m.ort", budget="1MiB")


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, x)",
        "y = com.microsoft.FusedMatMul<transA = 1>(x, x)",
        'f = Flatten<axis = 2>(x) y = com.microsoft.FusedGemm<activation = "LeakyRelu",'
        " activation_alpha = 0.3, transB = 1>(f, m, w)",
        't = Transpose<perm = [0, 2, 1]>(x) y = com.microsoft.FusedConv<activation = "Clip",'
        " activation_params = [-1.0, 2.0], pads = [1, 1]>(t, k, w, t)",
        "a, , , b = com.microsoft.SkipLayerNormalization(x, x, w, v, w) y = Mul(a, b)",
        "a, , , b = com.microsoft.SkipSimplifiedLayerNormalization(x, x, w, v) y = Mul(a, b)",
        "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, w)",
        "a = com.microsoft.BiasGelu(x, w) b = com.microsoft.FastGelu(a, v)"
        " c = com.microsoft.QuickGelu(b) y = com.microsoft.Gelu(c)",
    ],
)
def test_what_onnx_runtimes_optimiser_writes_runs_natively(nodes):
    weights = {"w": noise(8), "v": noise(8) + 1, "m": noise(8, 8), "k": noise(8, 8, 3)}
    model = encode(f"(float[1, n, 8] x) => (float y) {{ {nodes} }}", **weights)
    session = agree(model, *({"x": noise(1, n, 8)} for n in (3, 5, 1)))
    assert session.footprint.onnxruntime_bytes is None


def test_session_options_set_the_threads():
    options, process = onnxruntime.SessionOptions(), psutil.Process()
    options.intra_op_num_threads = 7
    before = {thread.id for thread in process.threads()}
    session = lowwater.Session(encode(DOUBLE), options)
    assert len({thread.id for thread in process.threads()} - before) >= 6
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [2, 4]
    with pytest.raises(ValueError, match="intra_op_num_threads is 7"):
        lowwater.Session(encode(DOUBLE), options, threads=2)


@pytest.mark.parametrize(
    ("name", "value"), [("enable_profiling", True), ("optimized_model_filepath", "out.onnx")]
)
def test_an_option_that_would_not_be_obeyed_is_refused(name, value):
    options = onnxruntime.SessionOptions()
    setattr(options, name, value)
    with pytest.raises(ValueError, match=name):
        lowwater.Session(encode(DOUBLE), options)


def test_initializers_in_the_options_are_used():
    model, options = encode(PRODUCT, w=noise(64, 64)), onnxruntime.SessionOptions()
    feed, other = {"x": noise(1, 64)}, np.eye(64, dtype=np.float32)
    assert lowwater.Session(model, options, budget="1MiB").run(None, feed)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(other)
    options.add_initializer("w", value)
    np.testing.assert_array_equal(lowwater.Session(model, options).run(None, feed)[0], feed["x"])
    with pytest.raises(ValueError, match="initializers of its own"):
        lowwater.Session(model, options, budget="1MiB")


def test_an_active_adapter_is_used(tmp_path):
    text = "(float[2] x, float[k] gain) => (float[2] y) { y = Mul(x, gain) }"
    session, file = (
        lowwater.Session(encode(text, gain=np.float32([2]))),
        onnxruntime.AdapterFormat(),
    )
    gain = np.float32([3, 4])
    file.set_parameters({"gain": onnxruntime.OrtValue.ortvalue_from_numpy(gain)})
    file.export_adapter(str(tmp_path / "gain.onnx_adapter"))
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "gain.onnx_adapter"))
    assert session.run(None, {"x": [1, 1]}, options)[0].tolist() == [2, 2]
    options.add_active_adapter(adapter)
    assert session.run(None, {"x": [1, 1]}, options)[0].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", np.array(["a", "b"], object)),
        ("(float[n] x) => (seq(float[1]) y) { y = SplitToSequence(x) }", noise(2)),
        (
            """(float[n] x) => (float[n] y) {
                s = SequenceConstruct(x) y = ConcatFromSequence<axis = 0>(t)
                t = SequenceMap<body = b (float[n] a) => (float[n] c) { c = Identity(a) }>(s)
            }""",
            noise(2),
        ),
    ],
)
def test_values_without_a_size_are_left_to_onnx_runtime(text, feed):
    [found] = lowwater.Session(encode(text)).run(None, {"x": feed})
    np.testing.assert_array_equal(np.ravel(found), feed)
    with pytest.raises(ValueError, match="no budget can be kept"):
        lowwater.Session(encode(text), budget="1MiB").run(None, {"x": feed})


def test_run_options():
    session, options = lowwater.Session(encode(DOUBLE)), onnxruntime.RunOptions()
    options.terminate = True
    with pytest.raises(RuntimeError, match="terminate"):
        session.run(None, {"x": [1, 2]}, options)
    options.terminate = False
    assert session.run(None, {"x": [1, 2]}, options)[0].tolist() == [2, 4]


def test_a_model_as_bytes(tmp_path):
    model = build(PRODUCT, w=noise(64, 64))
    agree(model.SerializeToString(), {"x": noise(1, 64)}, {"x": noise(3, 64)})
    with pytest.raises(ValueError, match="<bytes>: not a valid ONNX file: at byte"):
        lowwater.Session(model.SerializeToString()[:-99])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    with pytest.raises(ValueError, match=r'tensor "w": its data is in "w\.bin"'):
        lowwater.Session((tmp_path / "m.onnx").read_bytes())


def test_metadata():
    bare, full = build(DOUBLE), build(DOUBLE)
    full.producer_name, full.domain, full.model_version = "exporter", "org.example", 3
    full.doc_string, full.graph.doc_string = "of the model", "of the graph"
    onnx.helper.set_model_props(full, {"labels": "cat,dög", "empty": ""})
    for model in (bare.SerializeToString(), full.SerializeToString()):
        ours = lowwater.Session(model).get_modelmeta()._asdict()
        theirs = onnxruntime.InferenceSession(model).get_modelmeta()
        assert ours == {field: getattr(theirs, field) for field in ours}


def test_a_feed_overrides_an_initializer_for_one_run():
    text = """(float[n, 8] x, float[8, 8] w, float[k] gain) => (float[n, 8] y) {
        folded = Neg(gain) m = MatMul(x, w) y = Mul(m, folded)
    }"""
    model, x = encode(text, w=noise(8, 8), gain=np.float32([2])), {"x": noise(3, 8)}
    w, gain = {"w": noise(8, 8).T}, {"gain": noise(8)}
    session = agree(model, x | w, x, x | gain, x | w | gain, x | w, x)
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert [port.name for port in session.get_overridable_initializers()] == ["w", "gain"]
    with pytest.raises(ValueError, match=r'"w": has shape \[8\]'):
        session.run(None, x | {"w": noise(8)})
    old = encode(text, ir=3, w=noise(8, 8), gain=np.float32([2]))
    assert not onnxruntime.InferenceSession(old).get_overridable_initializers()
    assert not lowwater.Session(old).get_overridable_initializers()


def test_weights_in_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    path, feed = snapshot / "model.onnx", {"x": noise(1, 64)}
    onnx.save(build(PRODUCT, w=noise(64, 64)), path, save_as_external_data=True, location="data")
    for name, blob in (("model.onnx", "3f9a"), ("data", "c41e")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    agree(path, feed)

    (blobs / "c41e").rename(tmp_path / "elsewhere")
    (blobs / "c41e").symlink_to("../elsewhere")
    with pytest.raises(OSError, match="leads out of the model's folder"):
        lowwater.Session(path).run(None, feed)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../../blobs/c41e"
    (blobs / "3f9a").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        lowwater.Session(path)


def test_a_newer_operator_set_is_not_guessed_at():
    with pytest.raises(ValueError, match=r"\(Add\): operator set 30 is newer than 29"):
        lowwater.Session(encode(DOUBLE, opset=30))


@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
def test_a_failed_plan_or_fallback_leaves_the_session_usable(executor):
    model = encode("""(float[n] x, int64[2] at) => (float[2] y) {
        r = Relu(x) s = Softsign(r) t = Ceil(s) u = Mul(r, t) y = GatherElements(u, at)
    }""")
    session = lowwater.Session(model, executor=executor, threads=2, budget="4KiB")
    good = {"x": np.float32([-1, 2, 3]), "at": [2, 0]}
    for bad, error in 2 * [
        ({"x": noise(9999)}, lowwater.BudgetError),
        ({"at": [7, 0]}, RuntimeError),
    ]:
        with pytest.raises(error):
            session.run(None, good | bad)
        assert session.run(None, good)[0].tolist() == [3, 0]


@pytest.mark.parametrize(
    "nodes",
    [
        "t = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)",
        "a, b = com.microsoft.SkipLayerNormalization(x, x, w, w) t = Identity(a)",
        "a = com.microsoft.Trilu(x) c = Shape(a) t = Reshape(x, c)",
        "q = QuantizeLinear(x, s, z) a = com.microsoft.QLinearAdd(q, s, z, q, s, z, s, z)"
        " t = DequantizeLinear(a, s, z)",
    ],
)
def test_other_domains_need_no_declared_shapes(nodes):
    text = f"""(float[1, n, 8] x) => (float[1, n, m] y) <float s = {{0.05}}, uint8 z = {{128}}> {{
        {nodes} y = Relu(t)
    }}"""
    agree(encode(text, w=noise(8)), {"x": noise(1, 3, 8)}, {"x": noise(1, 5, 8)})


def test_an_operator_that_nothing_knows_is_refused():
    text = "(float[4] x) => (float[m] y) { t = com.microsoft.Absent(x) y = Relu(t) }"
    with pytest.raises(ValueError, match=r"Absent.*onnxruntime: .*not a registered"):
        lowwater.Session(encode(text))


@pytest.mark.parametrize("name", ["None", "length"])
def test_dimensions_of_one_name_may_differ(name):
    model = encode(f"(float[{name}, {name}] x) => (float[{name}, {name}] y) {{ y = Relu(x) }}")
    agree(model, {"x": noise(2, 5)}, {"x": noise(2, 2)}, {"x": noise(5, 2)})
    with pytest.raises(ValueError, match=f"{name}=2"):
        lowwater.Session(model, dims={name: 2}).run(None, {"x": noise(2, 5)})


@pytest.mark.parametrize("scale", [0.7, 0.5, 1.3, 2])
def test_resize_scales_in_single_precision(scale):
    text = (
        '(float[1, 1, 10, 10] x) => (float[1, 1, h, w] y) { y = Resize<mode = "linear">(x, , s) }'
    )
    agree(encode(text, s=np.float32([1, 1, scale, scale])), {"x": noise(1, 1, 10, 10)})


@pytest.mark.parametrize("pad", ["SAME_UPPER", "SAME_LOWER"])
def test_transposed_convolutions_that_pad_themselves(pad):
    for kernel, stride, extra in [(3, 2, 0), (1, 2, 0), (2, 3, 0), (3, 2, 1), (1, 3, 1), (2, 3, 2)]:
        text = f"""(float[1, 2, 5] x) => (float[1, 3, n] y) {{
            y = ConvTranspose<auto_pad = "{pad}", strides = [{stride}],
                              output_padding = [{extra}]>(x, w)
        }}"""
        agree(encode(text, w=noise(2, 3, kernel)), {"x": noise(1, 2, 5)})


@pytest.mark.parametrize(
    "nodes",
    [
        "zeros = ConstantOfShape(size) y = Exp(zeros)",
        "y = Expand(x, size)",
        "n = ReduceSum<keepdims = 0>(size) r = Range(zero, n, step) c = Cast<to = 1>(r)"
        " u = Unsqueeze(c, last) y = Mul(u, x)",
        "e = Expand(x, size) r = Range(zero, step, one) c = Cast<to = 1>(r)"
        " m = ReduceSum<keepdims = 0>(c) y = Add(e, m)",
    ],
)
def test_the_elements_of_an_input_decide_a_shape(nodes):
    text = f"""(float[1, 1] x, int64[2] size, int64 step) => (float[h, w] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}> {{ {nodes} }}"""
    runs = enumerate(
        [([2, 3], 1), ([5, 1], 2), ([2, 3], 3), ([0, 4], 1), ([2, 3], 1), ([99, 70], 1)]
    )
    feeds = [
        {"x": np.float32([[at]]), "size": np.int64(size), "step": np.array(step)}
        for at, (size, step) in runs
    ]
    agree(encode(text), *feeds)


def test_an_input_picks_a_branch_of_another_shape():
    text = """(float[new, 4] x, float[old, 4] past, bool[1] cached) => (float[new, total] y) {
        all = If<then_branch = t () => (float[total, 4] a) { a = Concat<axis = 0>(past, x) },
                 else_branch = e () => (float[new, 4] b) { b = Identity(x) }>(cached)
        y = Gemm<transB = 1>(x, all)
    }"""
    runs = [(3, 0, False), (1, 3, True), (1, 3, False), (3, 0, False), (1, 4, True)]
    feeds = [{"x": noise(n, 4), "past": noise(o, 4), "cached": np.array([c])} for n, o, c in runs]
    agree(encode(text), *feeds)


def test_a_bad_size_in_an_input_leaves_the_session_usable():
    model = encode("(float[1] x, int64[1] size) => (float[n] y) { y = Expand(x, size) }")
    session = lowwater.Session(model, budget="4KiB")
    for size, error, fault in [
        (np.int64([1 << 30]), lowwater.BudgetError, "Expand_0.*budget"),
        (np.int64([-3]), ValueError, "Expand"),
        (np.int32([3]), ValueError, '"size": is int32'),
    ]:
        with pytest.raises(error, match=fault):
            session.run(None, {"x": [7], "size": size})
        assert session.run(None, {"x": [7], "size": [2]})[0].tolist() == [7, 7]
