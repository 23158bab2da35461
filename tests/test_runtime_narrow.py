"""Quantised and float16 models, beside ONNX Runtime."""

import numpy as np
import onnx
import onnx_zoo
import pytest
from needs import download
from onnx_models import agree, build, encode, kinds, noise, plain_session

import lowwater

CODES = {np.uint8: "uint8", np.int8: "int8"}


def levels(rng, kind, *shape):
    return rng.integers(np.iinfo(kind).min, np.iinfo(kind).max, shape, kind, endpoint=True)


def random_convolution(rng, seed):
    rank, groups = 1 + seed % 3, int(rng.choice([1, 1, 3, 19, 32]))
    channels, columns = (1, 1) if groups > 3 else map(int, rng.choice([1, 5, 16, 35], 2))
    kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (4, 3, 3))
    pads = [int(rng.integers(size)) for size in kernel * 2]
    window = f"strides = {strides}, pads = {pads}, dilations = {dilations}, group = {groups}"
    shape = [1 + seed % 2, groups * channels, *rng.integers(5, 40 // rank, rank).tolist()]
    return window, shape, (groups * columns, channels, *kernel)


@pytest.mark.parametrize("seed", range(24))
def test_quantised_convolutions(seed):
    rng = np.random.default_rng(seed)
    window, shape, filters = random_convolution(rng, seed)
    kind, weight_kind = rng.choice([np.uint8, np.int8], 2)
    each = filters[:1] if seed % 4 < 2 else ()
    scales = np.float32(rng.uniform(0.5, 1, each) / 100 / np.prod(filters[1:]) ** 0.5)
    weights = {
        "w": levels(rng, weight_kind, *filters),
        "ws": np.asarray(scales),
        "wz": levels(rng, weight_kind, *each) * weight_kind(seed % 3 > 0),
        "b": rng.integers(-999, 999, filters[0], np.int32),
        "bs": np.asarray(scales * np.float32(0.02)),
        "z": levels(rng, kind),
    }
    text = f"""({CODES[kind]}{shape} x) => ({CODES[kind]} y, float open)
        <float s = {{0.02}}, float t = {{0.05}}> {{
        a = DequantizeLinear(x, s, z) k = DequantizeLinear<axis = 0>(w, ws, wz)
        c = DequantizeLinear<axis = 0>(b, bs) p = Conv<{window}>(a, k, c)
        r = {["Relu(p)", "Clip(p, , t)"][seed % 2]} y = QuantizeLinear(r, t, z)
        open = Conv<{window}>(a, k)
    }}"""
    model, feed = encode(text, **weights), {"x": levels(rng, kind, *shape)}
    session = lowwater.Session(model, threads=3)
    (y, sums), (rounded, exact) = session.run(None, feed), plain_session(model).run(None, feed)
    np.testing.assert_allclose(sums, exact, 1e-4, 1e-4)
    off = np.abs(y.astype(int) - rounded)
    assert off.max() <= 1 and off.sum() <= 1 + off.size / 500
    assert kinds(session).count("ConvInteger") == 2 and not kinds(session, "onnxruntime")


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 7, 5), (13, 64, 48), (200, 1001, 35)])
@pytest.mark.parametrize("kind", CODES)
def test_integer_products_are_exact(rows, depth, columns, kind):
    rng = np.random.default_rng(depth)
    x, w, zeros = (
        levels(rng, np.uint8, 2, rows, depth),
        levels(rng, kind, depth, columns),
        levels(rng, kind, columns),
    )
    text = f"(uint8{list(x.shape)} x) => (int32 y) {{ y = MatMulInteger(x, w, z, wz) }}"
    session = lowwater.Session(encode(text, w=w, z=np.uint8(3), wz=zeros), threads=3)
    expected = (x.astype(int) - 3) @ (w.astype(int) - zeros)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)
    assert kinds(session) == ["MatMulInteger"]


@pytest.mark.parametrize("zero", [0, 30, 128, 255])
@pytest.mark.parametrize(("rows", "share"), [(13, 0), (77, 0.01), (200, 0.02), (50, 0.3)])
def test_products_of_bytes_near_their_zero_are_exact(zero, rows, share):
    rng, depth = np.random.default_rng(rows), 130 + rows
    near = np.clip(zero + rng.integers(-64, 65, (rows, depth)), 0, 255)
    x = np.where(rng.random(near.shape) < share, rng.choice([0, 255], near.shape), near)
    # These would saturate a sum of two products.
    w = rng.choice(np.int8([-128, 127, 5]), (depth, 150))
    text = f"(uint8{list(x.shape)} x) => (int32 y) {{ y = MatMulInteger(x, w, z) }}"
    session = lowwater.Session(encode(text, w=w, z=np.uint8(zero)), threads=1)
    np.testing.assert_array_equal(session.run(None, {"x": np.uint8(x)})[0], (x - zero) @ w)


@pytest.mark.parametrize("trained", ["bfloat16", "float16"])
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_float32_weights_that_fit_16_bits_are_held_in_those(trained, is_spoilt):
    w = noise(603, 300)
    w = (
        w.astype(np.float16).astype("f")
        if trained == "float16"
        else (w.view("i") & -65536).view("f")
    )
    w[-1, -1] = 0.1 if is_spoilt else 0.5
    text = """(int64[n] at) => (float e, float y) {
        e = Gather(w, at) t = Transpose(w) y = MatMul(e, t)
    }"""
    session = lowwater.Session(encode(text, w=w), threads=2)
    for at in ([602], [0, 17, 595, 602], range(40)):
        rows, y = session.run(None, {"at": list(at)})
        np.testing.assert_array_equal(rows, w[at])
        np.testing.assert_allclose(y, w[at].astype(float) @ w.T, 1e-5, 1e-4)
    assert session.footprint.weight_bytes == w.nbytes // (1 if is_spoilt else 2)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.QLinearAdd(x, s, z, row, t, z, t, z)",
        "y = com.microsoft.QLinearMul(one, t, z, x, s, z, t, z)",
        "y = com.microsoft.QLinearSigmoid(x, s, z, s, z)",
        "y = com.microsoft.QLinearGlobalAveragePool<channels_last = 0>(x, s, z, s, z)",
        "f = Flatten<axis = 3>(x) y = com.microsoft.QGemm<transB = 1>(f, s, z, w, s, z, b, big, z)",
        "y = QLinearMatMul(x, s, z, w, s, z, big, z)",
        "k = Unsqueeze(w, ends) c = QLinearConv(x, s, z, k, s, z, big, z, b)"
        " y = com.microsoft.QLinearAdd(c, s, z, x, t, z, t, z)",
        "a = DequantizeLinear(x, s, z) r = DequantizeLinear(row, t, z) m = Mul(a, r)"
        " y = QuantizeLinear(m, big, z)",
        "f = Flatten<axis = 3>(x) a = DequantizeLinear(f, s, z) k = DequantizeLinear(w, s, z)"
        " c = DequantizeLinear(b, tiny) g = Gemm<transB = 1>(a, k, c)"
        " y = QuantizeLinear(g, big, z)",
    ],
)
def test_operators_on_bytes_are_native(nodes):
    rng = np.random.default_rng(0)
    weights = {"w": levels(rng, np.uint8, 20, 20), "row": levels(rng, np.uint8, 20)}
    text = f"""(uint8[n, 20, 3, 20] x) => (uint8 y) <float s = {{0.02}}, float t = {{0.033}},
        float big = {{0.3}}, float tiny = {{0.0004}}, uint8 z = {{120}}, uint8 one = {{150}},
        int64[2] ends = {{2, 3}}>
        {{ {nodes} }}"""
    model = encode(text, b=rng.integers(-9999, 9999, 20, np.int32), **weights)
    session = agree(model, *({"x": levels(rng, np.uint8, n, 20, 3, 20)} for n in (2, 5)), atol=1)
    assert not kinds(session, "onnxruntime") and not {"MatMul", "Mul"} & set(kinds(session))


def test_a_dynamically_quantised_product_is_one_step():
    text = """(float[n, 40] x) => (float y) {
        q, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, z, wz) c = Cast<to = 1>(m)
        both = Mul(s, ws) p = Mul(c, both) y = Add(b, p)
    }"""
    w = levels(np.random.default_rng(0), np.uint8, 40, 30)
    model = encode(text, w=w, wz=w[0].copy(), ws=abs(noise(30)) / 100, b=noise(30))
    session = agree(model, {"x": noise(3, 40)}, {"x": 0 * noise(2, 40)}, {"x": abs(noise(9, 40))})
    assert kinds(session) == ["DynamicQuantizeLinear", "Mul", "MatMulInteger"]


def test_a_published_int8_transformer_runs_natively():
    with download():
        path = onnx_zoo.path_of("minilm_int8")
    tokens = np.random.default_rng(0).integers(30_000, size=(1, 20))
    feed = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    session = lowwater.Session(path)
    [found], [expected] = session.run(None, feed), plain_session(path).run(None, feed)
    # One sum that rounds the other way moves all that follows.
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.99
    assert not kinds(session, "onnxruntime")


@pytest.mark.parametrize(
    ("depth", "columns", "block"), [(64, 16, 32), (96, 320, 32), (1000, 83, 16), (40, 3, 128)]
)
@pytest.mark.parametrize("zeros", ["", ", z"])
def test_four_bit_weights(depth, columns, block, zeros):
    rng, count = np.random.default_rng(depth), -(-depth // block)
    weights = {
        "w": levels(rng, np.uint8, columns, count, block // 2),
        "s": abs(noise(columns * count)) / 50,
        "z": levels(rng, np.uint8, columns * -(-count // 2)),
    }
    text = f"""(float[1, n, {depth}] x) => (float y) {{
        m = com.microsoft.MatMulNBits<K = {depth}, N = {columns}, bits = 4, block_size = {block}>
            (x, w, s {zeros})
        a = Add(m, b) y = Relu(a)
    }}"""
    model = encode(text, b=noise(columns), **weights)
    session = agree(model, {"x": noise(1, 1, depth)}, {"x": noise(1, 9, depth)}, atol=1e-4)
    assert kinds(session) == ["MatMulNBits"]


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("c = Conv<pads = [1, 1, 1, 1]>(x, w) r = Relu(c) y = GlobalMaxPool(r)", (70, 24, 3, 3)),
        ("c = Conv<group = 2>(x, w) s = Softsign(c) y = Add(s, c)", (70, 12, 3, 3)),
        ("y = ConvTranspose<strides = [2, 2]>(x, w)", (24, 70, 2, 2)),
        ("m = MatMul(x, w) f = Cast<to = 1>(m) e = Tanh(f) y = Cast<to = 10>(e)", (600, 70)),
        (
            "t = Transpose(w) m = MatMul(x, t) e = Gather(w, at) s = ReduceSum(e) y = Mul(m, s)",
            (70, 600),
        ),
        ("f = Flatten<axis = 3>(x) g = Gemm<transB = 1>(f, w) y = Gemm(g, w)", (70, 600)),
    ],
)
def test_float16_weights_stay_float16(nodes, shape):
    text = f"(float16[1, 24, n, 600] x) => (float16 y) <int64[1] at = {{5}}> {{ {nodes} }}"
    w = np.float16(noise(*shape) / 25)
    feeds = [{"x": np.float16(noise(1, 24, n, 600))} for n in (3, 5)]
    session = agree(encode(text, w=w), *feeds, rtol=4e-3, atol=4e-3)
    assert w.nbytes <= session.footprint.weight_bytes < w.nbytes + 100
    assert set(kinds(session, "onnxruntime")) <= {"Softsign"}


def test_a_cast_to_float16_rounds():
    text = "(float[1] x) => (float y) { h = Cast<to = 10>(x) n = Neg(h) y = Cast<to = 1>(n) }"
    assert lowwater.Session(encode(text)).run(None, {"x": [0.1]})[0] == -np.float32(np.float16(0.1))


def test_weights_that_are_stored_as_varints():
    w = levels(np.random.default_rng(0), np.int8, 70, 30)
    model = build("(uint8[2, 70] x) => (int32 y) { y = MatMulInteger(x, w) }")
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT8, w.shape, w))
    assert model.graph.initializer[0].int32_data
    x = levels(np.random.default_rng(1), np.uint8, 2, 70)
    [y] = lowwater.Session(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(y, x.astype(int) @ w)
