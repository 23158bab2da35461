"""`lowwater.Session` and `lowwater run`, beside ONNX Runtime."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_zoo
import onnxruntime
import psutil
import pytest
from command_line import command, in_process
from needs import download
from onnx import numpy_helper, parser
from onnx_models import kinds
from runtime import peak_mib

import lowwater

EXECUTORS = ("linear", "dataflow", "parallel")


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


@pytest.fixture
def save(tmp_path):
    def save(text, **shapes):
        """A model of the graph `text`, with random weights of the given shapes."""
        model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "my": 1]> g {text}')
        for seed, (name, shape) in enumerate(shapes.items(), 1):
            weight = noise(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)
            model.graph.initializer.append(numpy_helper.from_array(weight, name))
        for output in model.graph.output:
            if not output.type.tensor_type.shape.dim:
                output.type.tensor_type.ClearField("shape")
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


def agree(path, feed, **options):
    """Every executor gives the same bits, twice, and those are ONNX Runtime's but for rounding."""
    expected, first = onnxruntime.InferenceSession(path).run(None, feed), None
    for executor, threads in [("linear", 1), *((executor, 3) for executor in EXECUTORS)]:
        session = lowwater.Session(path, executor=executor, threads=threads, **options)
        for _ in range(2):
            found = session.run(None, feed)
            first = first or found
            for mine, earlier, theirs in zip(found, first, expected, strict=True):
                np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=1e-4, strict=True)
                np.testing.assert_array_equal(mine, earlier)
    return session


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions_and_pools(save, seed):
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, int(rng.choice([1, 1, 3, 19, 100]))
    channels, columns = (1, 1) if groups > 3 else map(int, rng.choice([1, 5, 24, 48, 131], 2))
    kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (4, 3, 3))
    pads = [int(rng.integers(size)) for size in kernel * 2]
    window = f"kernel_shape = {kernel}, strides = {strides}, pads = {pads}"
    shape = [1 + seed % 2, groups * channels, *rng.integers(5, 40 // rank, rank).tolist()]
    weights = {"w": (groups * columns, channels, *kernel), "b": (groups * columns,)}
    fed = {"w": noise(*weights.pop("w")) / 30} if seed % 4 == 0 else {}
    declared = "".join(f", float{list(array.shape)} w" for array in fed.values())
    text = f"""(float{shape} x {declared}) => (float y, float most, float mean) {{
        c = Conv<{window}, dilations = {dilations}, group = {groups}>(x, w, b)
        y = {["Relu", "Tanh", "Identity"][seed // 3 % 3]}(c)
        most = MaxPool<{window}>(x)
        mean = AveragePool<{window}, count_include_pad = {seed % 2}>(x)
    }}"""
    assert not kinds(agree(save(text, **weights), {"x": noise(*shape), **fed}), "onnxruntime")


def test_images_change_layout_only_at_the_ends(save):
    text = """(float[2, 8, 20, 20] x) => (float y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) s = Sigmoid(a) b = Mul(a, s)
        c = Conv<pads = [1, 1, 1, 1]>(b, w) d = Add(c, b) e = Relu(d)
        f = Conv<pads = [1, 1, 1, 1]>(b, w) g = Add(f, e)
        mean = GlobalAveragePool(g) h = Mul(g, mean) i = Add(h, shift)
        j = Concat<axis = 1>(i, e) k, l = Split<axis = 2, num_outputs = 2>(j)
        y = Sub(k, l)
    }"""
    session = agree(save(text, w=(8, 8, 3, 3), shift=(8, 1, 1)), {"x": noise(2, 8, 20, 20)})
    steps = "Transpose Conv Conv Conv ReduceMean Mul Add Concat Split Sub Transpose"
    assert sorted(kinds(session)) == sorted(steps.split())
    assert session.footprint.weight_bytes < 2 * 8 * 8 * 9 * 4


def test_spelled_out_functions_are_fused(save):
    text = """(float[2, 7, 1100] x) => (float y)
        <float two = {2}, float tiny = {1e-5}, float root = {1.4142135}, float one = {1},
         float half = {0.5}, int64[1] last = {-1}> {
        m = ReduceMean(x, last) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, last)
        e = Add(v, tiny) s = Sqrt(e) n = Div(d, s) t = Mul(n, scale) a = Add(t, shift)
        wt = Transpose(w) b = MatMul(a, wt) c = Add(bias, b)
        q = Div(c, root) r = Erf(q) u = Add(r, one) z = Mul(c, u) y = Mul(z, half)
    }"""
    path = save(text, scale=(1100,), shift=(1100,), w=(150, 1100), bias=(150,))
    assert kinds(agree(path, {"x": noise(2, 7, 1100)})) == ["LayerNormalization", "MatMul"]


def test_a_spelled_out_root_normalisation_and_tanh_gelu_are_fused(save):
    text = """(float[2, 7, 70] x) => (float y)
        <float two = {2}, float three = {3}, float tiny = {1e-5}, float one = {1},
         float half = {0.5}, float bend = {0.044715}, float slope = {0.7978846},
         int64[1] last = {-1}> {
        p = Pow(x, two) v = ReduceMean(p, last) e = Add(v, tiny) s = Sqrt(e) i = Div(one, s)
        n = Mul(x, i) a = Mul(scale, n) h = Mul(a, half) c = Pow(a, three) b = Mul(c, bend)
        d = Add(a, b) f = Mul(d, slope) t = Tanh(f) g = Add(t, one) y = Mul(h, g)
    }"""
    session = agree(save(text, scale=(70,)), {"x": noise(2, 7, 70)})
    assert kinds(session) == ["RMSNormalization", "Gelu"]


@pytest.mark.parametrize("seed", range(8))
def test_random_convolutions_in_squares(save, seed):
    rng = np.random.default_rng(seed)
    channels, columns = (int(rng.choice([16, 24, 48, 80, 144])) for _ in range(2))
    shape, pads = (
        [1 + seed % 2, channels, *rng.integers(6, 30, 2).tolist()],
        rng.integers(3, size=4),
    )
    text = f"""(float{shape} x) => (float y) {{
        a = Conv<pads = {pads.tolist()}>(x, w, b) r = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(r, k) s = Add(c, r) y = {["Tanh", "Relu"][seed % 2]}(s)
    }}"""
    shapes = {"w": (columns, channels, 3, 3), "k": (columns, columns, 3, 3), "b": (columns,)}
    agree(save(text, **shapes), {"x": noise(*shape)})


@pytest.mark.parametrize("seed", range(8))
def test_random_transposes(save, seed):
    rng = np.random.default_rng(seed)
    shape, order = rng.choice([1, 3, 16, 37], 4).tolist(), rng.permutation(4).tolist()
    path = save(f"(float{shape} x) => (float y) {{ y = Transpose<perm = {order}>(x) }}")
    [found] = lowwater.Session(path, threads=3).run(None, {"x": noise(*shape)})
    np.testing.assert_array_equal(found, noise(*shape).transpose(order), strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_are_safe_in_a_reused_arena(save, seed):
    rng, lines = np.random.default_rng(seed), ["t0 = Identity(x)"]
    forms = [
        "{t} = Tanh({a})",
        "{t} = Sub({a}, {b})",
        "{t} = Transpose({a})",
        "{t} = Softmax<axis = 0>({a})",
        "{t}m = MatMul({a}, w) {t} = Add({t}m, {b})",
        "{t}s = Softmax({a}) {t} = MatMul({t}s, {b})",
        "{t}c = Concat<axis = 0>({a}, {b}) {t} = Slice({t}c, start, end)",
        "{t}c = Concat<axis = 0>({a}, {b}) {t}p, {t}q = Split<num_outputs = 2>({t}c)"
        " {t} = Max({t}q, {t}p)",
        "{t}i = Cast<to = 9>({a}) {t}f = Cast<to = 1>({t}i) {t} = Min({t}f, {b})",
        "{t} = Softsign({a})",
    ]
    for at in range(1, 25):
        a, b = (f"t{rng.integers(max(0, at - 6), at)}" for _ in range(2))
        lines.append(rng.choice(forms).format(t=f"t{at}", a=a, b=b))
    text = f"""(float[48, 48] x) => (float t22, float t23, float t24)
        <int64[1] start = {{16}}, int64[1] end = {{64}}> {{ {" ".join(lines)} }}"""
    agree(save(text, w=(48, 48)), {"x": noise(48, 48)})


def test_a_large_mean_is_not_taken_for_a_deviation(save):
    path = save("(float[3, 20] x) => (float y) { y = LayerNormalization(x, w) }", w=(20,))
    [y] = lowwater.Session(path).run(
        None, {"x": np.float32([[0.3], [1234.567], [1e10]]).repeat(20, 1)}
    )
    assert not y.any()


def test_infinities_and_nans_are_kept(save):
    text = """(float[3, 20] x) => (float soft, float y) {
        soft = Softmax(x) m = MatMul(x, w) y = Relu(m)
    }"""
    x = noise(3, 20)
    x[0, 3:6], x[1, 17] = [-np.inf, -3e38, -200], np.nan
    soft, y = lowwater.Session(save(text, w=(20, 20))).run(None, {"x": x})
    np.testing.assert_allclose(soft, np.exp(x) / np.exp(x).sum(1, keepdims=True), atol=1e-6)
    assert np.isnan(y[1]).all() and not np.isnan(y[2]).any()


@pytest.mark.parametrize(
    "text",
    [
        "(float[4, 16] x, float[4, 16] unread) => (float y) { y = Neg(x) }",
        "(float[4, 16] x, float[4, 16] z) => (float x, float z) {}",
        "(float[4, 16] x, float[4, 16] z) => (float y, float w) { y = Identity(z) }",
        "(float[16] x, float[16] z) => (float y) { y = LayerNormalization(x, x, z) }",
        "(float[16, 16] x, float[16] z) => (float y) { m = MatMul(x, x) y = Add(m, x) }",
        "(float[3, 0] x, float[0, 16] z) => (float y) { m = MatMul(x, z) y = Add(m, w) }",
        "(float[0, 16] x, float[2, 16] z) => (float y) { r = Relu(x) y = Concat<axis = 0>(r, z) }",
        "(float[1, 16] x, float[1, 16] z) => (float y) { y = Concat<axis = 0>(x, z, x) }",
    ],
)
def test_unread_shared_and_empty_tensors(save, text):
    path = save(text, w=(16,))
    ports = enumerate(lowwater.Session(path).get_inputs())
    agree(path, {port.name: noise(*port.shape, seed=seed) for seed, port in ports})


@pytest.mark.parametrize(
    "uses",
    [
        "e = Gather(w, at) t = Transpose(w) y = MatMul(e, t)",
        "e = Gather<axis = 1>(w, at) y = MatMul(x, w)",
        "h = MatMul(x, w) e = Tanh(h) y = Gemm<transB = 1>(e, w)",
        "y = MatMul(x, w) e = Softsign(w)",
        "y = MatMul(x, w) e = Identity(w)",
        "k = Reshape(w, filters) y = Conv<group = 2>(image, k) e = MatMul(x, w)",
        "k = Reshape(w, each) y = Conv<group = 150>(tall, k) e = Neg(k)",
    ],
)
def test_a_tied_weight_is_held_once(save, uses):
    text = f"""(int64[5] at, float[9, 150] x, float[1, 100, 5, 6] image, float[1, 150, 21, 16] tall)
        => (float y, float e)
        <int64[4] filters = {{150, 50, 2, 3}}, int64[4] each = {{150, 1, 20, 15}}> {{ {uses} }}"""
    images = {"image": noise(1, 100, 5, 6), "tall": noise(1, 150, 21, 16)}
    feed = {"at": np.int64([0, 149, -1, 64, 130]), "x": noise(9, 150), **images}
    assert agree(save(text, w=(150, 300)), feed).footprint.weight_bytes == 150 * 300 * 4


@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool<kernel_shape = [6], strides = [3]>",
        "AveragePool<kernel_shape = [2], strides = [3], pads = [1, 1], ceil_mode = 1>",
        "AveragePool<kernel_shape = [3], strides = [3], pads = [1, 1], ceil_mode = 1,"
        " count_include_pad = 1>",
    ],
)
def test_windows_that_pass_the_image(save, pool):
    path = save(f"(float[1, 2, n] x) => (float y) {{ p = {pool}(x) y = Softsign(p) }}")
    for size in (4, 5, 6):
        agree(path, {"x": noise(1, 2, size)})


def test_an_image_that_is_too_small_is_refused(save):
    session = lowwater.Session(
        save("(float[1, 1, n] x) => (float y) { y = Conv(x, w) }", w=(1, 1, 3))
    )
    with pytest.raises(ValueError, match=r"kernel \[3\] does not fit an image of \[2\]"):
        session.run(None, {"x": noise(1, 1, 2)})


def test_a_very_wide_sum_loads_quickly(save):
    path = save(f"(float[4] x) => (float y) {{ y = Sum({', '.join(['x'] * 8000)}) }}")
    started = time.process_time()
    assert lowwater.Session(path).run(None, {"x": [1, 2, 0.5, 0]})[0].tolist() == [
        8e3,
        16e3,
        4e3,
        0,
    ]
    assert time.process_time() - started < 10


SIZED = "(float[n, 512] x) => (float y) { h = MatMul(x, w) s = Softsign(h) y = MatMul(s, w) }"


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes that the process reads")
def test_new_shapes_read_no_weights_and_take_bounded_memory(save):
    path, process = save(SIZED, w=(512, 512)), psutil.Process()
    session, peer = lowwater.Session(path, threads=2), onnxruntime.InferenceSession(path)
    session.run(None, {"x": noise(1, 512)})
    read = process.io_counters().read_chars
    for rows in (7, 0, 300, 7, 1):
        feed = {"x": noise(rows, 512)}
        np.testing.assert_allclose(session.run(None, feed)[0], peer.run(None, feed)[0], atol=1e-5)
    assert process.io_counters().read_chars - read < session.footprint.weight_bytes


def test_a_session_keeps_to_the_file_that_it_opened(save):
    path, feed = save(SIZED, w=(512, 512)), {"x": noise(3, 512)}
    [expected] = lowwater.Session(path).run(None, feed)
    session = lowwater.Session(path)
    path.unlink()
    np.testing.assert_array_equal(session.run(None, feed)[0], expected)
    session = lowwater.Session(save(SIZED, w=(512, 512)))
    save(SIZED, other=(9,), w=(512, 512))
    with pytest.raises(OSError, match="has been written to"):
        session.run(None, feed)


def test_threads_share_a_session_at_different_shapes(save):
    session = lowwater.Session(save(SIZED, w=(512, 512)), threads=2, executor="parallel")
    feeds = [{"x": noise(1 + seed % 5, 512, seed=seed)} for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda feed: session.run(None, feed)[0], feeds))
    for feed, result in zip(feeds, found, strict=True):
        np.testing.assert_array_equal(result, session.run(None, feed)[0])


FORKS = """
import os, sys, numpy, psutil, lowwater
sessions = [lowwater.Session(sys.argv[1], threads=threads) for threads in (3, 2)]
feeds = [{"x": numpy.ones((rows, 512), "f")} for rows in (200, 201)]
expected = [session.run(None, feeds[0])[0] for session in sessions]
threads = psutil.Process().num_threads()
sessions[0].run(None, {"x": feeds[0]["x"][:9]})
assert psutil.Process().num_threads() <= threads + 1, "each plan has started threads"
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
while sessions:
    session, result = sessions.pop(), expected.pop()
    for feed in feeds:
        assert numpy.allclose(session.run(None, feed)[0][:200], result, atol=1e-5)
    del session
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_can_use_and_drop_a_session(save):
    subprocess.run([sys.executable, "-c", FORKS, save(SIZED, w=(512, 512))], check=True, timeout=60)


def test_a_published_transformer_runs_natively():
    with download():
        path = onnx_zoo.path_of("minilm")
    tokens = np.random.default_rng(0).integers(30_000, size=(2, 9))
    mask = np.int64([[1] * 9, [1] * 5 + [0] * 4])
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}
    assert not kinds(agree(path, feed), "onnxruntime")


def test_casts(save):
    codes = {"float": 1, "int32": 6, "int64": 7, "bool": 9}
    outputs = ", ".join(f"{to} {of}_{to}" for of in codes for to in codes)
    lines = [f"as_{of} = Cast<to = {code}>(x)" for of, code in codes.items()]
    lines += [f"{of}_{to} = Cast<to = {codes[to]}>(as_{of})" for of in codes for to in codes]
    path = save(f"(float[5] x) => ({outputs}) {{ {' '.join(lines)} }}")
    assert not kinds(agree(path, {"x": np.float32([-2.7, -0.5, 0, 1, 300.9])}), "onnxruntime")


MIXED = """(float[1, 8, 6, 6] x, bool flag) => (float y) {
    a = Conv(x, w) b = LRN<size = 3>(a) c = Softsign(b) d = Relu(c)
    y = If<then_branch = t () => (float[1, 8, 6, 6] p) { p = Neg(d) },
           else_branch = e () => (float[1, 8, 6, 6] q) { q = Add(d, c) }>(flag)
}"""


@pytest.mark.parametrize("flag", [True, False])
def test_onnx_runtime_takes_the_operators_that_we_lack(save, flag):
    path = save(MIXED, w=(8, 8, 1, 1))
    session = agree(path, {"x": noise(1, 8, 6, 6), "flag": np.array(flag)})
    assert kinds(session, "onnxruntime") == ["LRN+Softsign"]
    assert {"Conv", "Relu", "Neg" if flag else "Add"} <= set(kinds(session))
    assert session.footprint.onnxruntime_bytes > 0


def test_a_declared_size_is_not_trusted(save):
    session = lowwater.Session(save("(float[4] x) => (int64[1, 3] y) { y = NonZero(x) }"))
    assert session.run(None, {"x": np.float32([1, 0, 0, 3])})[0].tolist() == [[0, 3]]


def test_an_operator_that_nothing_takes_is_named_with_its_attributes(save):
    path = save('(float[2] x) => (float[2] y) { y = my.Odd<level = 3, mode = "wry">(x) }')
    with pytest.raises(ValueError, match=r'my.Odd\) on float32\[2\] with level=3, mode="wry"'):
        lowwater.Session(path)
    with pytest.raises(ValueError, match='attribute "leak" is not supported'):
        lowwater.Session(save("(float[2] x) => (float y) { y = Relu<leak = 0.5>(x) }"))


def test_without_onnx_runtime_only_its_operators_are_refused(save, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DYLIB_PATH", str(tmp_path / "absent.so"))
    np.save(tmp_path / "x.npy", noise(2))
    flags = ["--input", f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "out"]
    command("run", save("(float[2] x) => (float y) { y = Relu(x) }"), *flags)
    path = save("(float[2] x) => (float y) { y = Celu<alpha = 2.0>(x) }")
    error = command("run", path, *flags, status=2)["error"]
    assert "alpha=2.0" in error and "absent.so" in error


LOOKUP = "(int64[n] at, int64[n] by) => (float y, int64 z) { y = Gather(w, at) z = Div(at, by) }"


@pytest.mark.parametrize("executor", EXECUTORS)
def test_faults_are_named_and_leave_the_session_usable(save, executor):
    session = lowwater.Session(save(LOOKUP, w=(5, 2)), executor=executor, threads=2)
    assert session.get_inputs()[0] == ("at", "tensor(int64)", ["n"])
    for feed, fault in [
        ({"at": [1], "bye": [1]}, '"bye": is not in the model'),
        ({"at": [1]}, '"by": is missing'),
        ({"at": [1], "by": [[1]]}, r'"by": has shape \[1, 1\], but the model takes \[n\]'),
        ({"at": [1, 2, 3], "by": [1, 2]}, "do not broadcast"),
        ({"at": [1.0], "by": [1]}, r'"at": is float64\[1\], but the model takes int64'),
        ({"at": [5], "by": [1]}, "index 5 is outside"),
        ({"at": [1], "by": [0]}, "divided by zero"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=fault):
            session.run(None, feed)
    assert session.run(["z"], {"at": [4], "by": [2]})[0].tolist() == [2]
    assert session.run(["z"], {"at": [4, -3], "by": [1, 2]})[0].tolist() == [4, -1]


def test_a_budget_recomputes_or_is_refused(save):
    text = """(float[64, 4] x) => (float y) {
        a = MatMul(x, up) b = MatMul(a, across) c = MatMul(b, across) d = MatMul(c, down)
        y = MatMul(d, a)
    }"""
    path = save(text, up=(4, 256), across=(256, 256), down=(256, 64))
    plain, feed = lowwater.Session(path), {"x": noise(64, 4) / 8}
    with pytest.raises(lowwater.BudgetError) as refusal:
        lowwater.Session(path, budget=100)
    tight = agree(path, feed, budget=refusal.value.least_bytes)
    assert tight.footprint.arena_bytes <= refusal.value.least_bytes < plain.footprint.arena_bytes
    assert len(tight.profile()) > len(plain.profile())


def test_a_budget_is_read_as_the_command_reads_it(save):
    path = save("(float[4] x) => (float y) { y = Relu(x) }")
    for budget in ["MIN", " 100 % ", "1 kib", 2e9, np.int64(4096)]:
        assert lowwater.Session(path, budget=budget).footprint.arena_bytes <= 64
    for budget, cause in [(0.5, "needs a unit"), (-1, "negative"), ("x%", "a percentage is")]:
        with pytest.raises(ValueError, match=cause):
            lowwater.Session(path, budget=budget)


def test_a_wrong_argument_is_named(save):
    path = save("(float[n] x) => (float y) { y = Relu(x) }")
    for count in [-1, 1.5, "2"]:
        with pytest.raises(ValueError, match="threads must be a whole number"):
            lowwater.Session(path, threads=count)
        with pytest.raises(ValueError, match="dimension 'n' must be a whole number"):
            lowwater.Session(path, dims={"n": count})
    with pytest.raises(TypeError, match="output_names must be a list"):
        lowwater.Session(path).run("y", {"x": noise(2)})
    with pytest.raises(TypeError, match="input_feed must map"):
        lowwater.Session(path).run(None, noise(2))


def test_the_command(save, tmp_path, capfd):
    path = save('(float[n, 3] x) => (float "../y", float x) { "../y" = Relu(x) }')
    given, out = tmp_path / "in.npy", tmp_path / "out"
    line = ["run", path, "--input", f"x={given}", "-o", out]
    np.save(given, noise(2, 3))
    refused = in_process(capfd, *line, "--budget", "1")
    assert refused["status"] == 1 and not out.exists()
    answer = in_process(capfd, *line, "--profile", "--budget", refused["least_bytes"])
    assert [step["kind"] for step in answer["profile"]] == ["Relu"]
    assert sorted(file.name for file in out.iterdir()) == [".._y.npy", "x.npy"]
    np.testing.assert_array_equal(np.load(out / ".._y.npy"), noise(2, 3).clip(0), strict=True)

    whole = given.read_bytes()
    for contents, fault in [(whole[:-1], "23 bytes"), (whole[:20], "not a valid"), (b"", "not a")]:
        given.write_bytes(contents)
        assert fault in in_process(capfd, *line)["error"]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("kind", ["<f4", ">f4"])
def test_arrays_in_any_order(save, tmp_path, capfd, order, kind):
    path, x = save("(float[2, 3, 4] x) => (float y) { y = Neg(x) }"), noise(2, 3, 4)
    np.save(tmp_path / "x.npy", x.astype(kind, order))
    assert in_process(capfd, "run", path, f"--input=x={tmp_path / 'x.npy'}", "-o", tmp_path)["ok"]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), -x, strict=True)
    backwards = x.astype(kind, order)[::-1]
    np.testing.assert_array_equal(lowwater.Session(path).run(None, {"x": backwards})[0], -x[::-1])


def test_a_session_does_not_import_torch():
    code = "import sys, lowwater; lowwater.Session; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_the_installed_command_holds_little_beside_weights_and_arena(save, tmp_path):
    if not Path(lowwater.__file__).with_name("_command").exists() and not os.environ.get("CI"):
        pytest.skip("pip did not build this package")
    path = save("(float[n, 2048] x) => (float y) { y = MatMul(x, w) }", w=(2048, 4096))
    np.save(tmp_path / "x.npy", noise(1024, 2048))
    flags = [f"--input=x={tmp_path / 'x.npy'}", "-o", tmp_path, "--threads=2", "--json"]
    peak, [answer] = peak_mib(sys.executable, "-m", "lowwater", "run", path, *flags)
    planned = json.loads(answer)["weight_bytes"] + json.loads(answer)["arena_bytes"]
    assert 0 < peak - planned / 2**20 <= 16
