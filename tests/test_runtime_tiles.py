"""Regions of a network that run in tiles, to meet a budget."""

import numpy as np
import onnx
import pytest
from command_line import in_process
from onnx_models import build, encode, kinds, noise

import lowwater

SAME = "pads = [1, 1, 1, 1]"
UPSAMPLINGS = [
    'Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(d, , twice)',
    'Resize<mode = "linear">(d, , twice)',
    "ConvTranspose<strides = [2, 2]>(d, up)",
]


def weights(**shapes):
    return {
        name: noise(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)
        for name, shape in shapes.items()
    }


def unet(upsampling, channels=3):
    text = f"""(float[n, {channels}, h, w] x) => (float y) <float[4] twice = {{1, 1, 2, 2}}> {{
        s = Sub(x, mean) a = Conv<{SAME}>(s, first) skip = Relu(a)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(skip)
        c = Conv<{SAME}>(p, k) e = Add(c, p) d = Tanh(e) u = {upsampling}
        both = Concat<axis = 1>(u, skip) y = Conv<{SAME}>(both, last)
    }}"""
    shapes = {"first": (16, channels, 3, 3), "k": (16, 16, 3, 3), "last": (channels, 32, 3, 3)}
    return build(text, **weights(mean=(channels, 1, 1), up=(16, 16, 2, 2), **shapes))


def check(model, feed, share):
    """In a share of the plain arena, the same results. Returns the session that has the budget."""
    plain = lowwater.Session(model)
    expected = plain.run(None, feed)
    budget = int(plain.footprint.arena_bytes * share)
    tight = lowwater.Session(model, budget=budget, threads=2)
    for found, wanted in zip(tight.run(None, feed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)
    assert tight.footprint.arena_bytes <= budget
    assert tight.footprint.weight_bytes < 1.2 * plain.footprint.weight_bytes + 20_000
    return tight


@pytest.mark.parametrize("upsampling", UPSAMPLINGS)
@pytest.mark.parametrize(("shape", "share"), [((1, 3, 96, 130), 0.1), ((2, 1, 70, 38), 0.3)])
def test_a_unet_runs_in_tiles(upsampling, shape, share):
    session = check(unet(upsampling, shape[1]).SerializeToString(), {"x": noise(*shape)}, share)
    assert "Tiled" in kinds(session)


@pytest.mark.parametrize("seed", range(12))
def test_random_windows_give_the_same_results_in_tiles(seed):
    rng, lines, shapes = (
        np.random.default_rng(seed),
        ["t0 = Conv(x, wide)"],
        {"wide": (24, 2, 1, 1)},
    )
    for at in range(1, 5):
        kernel, strides, dilations = (
            rng.integers(1, top, 2).tolist() for top in (5, 2 + at % 2, 3)
        )
        pads = [int(rng.integers(size)) for size in kernel * 2]
        window = f"kernel_shape = {kernel}, strides = {strides}, pads = {pads}"
        operator = rng.choice(["Conv", "Conv", "MaxPool", "AveragePool"])
        groups = int(rng.choice([1, 24]))
        shapes[f"k{at}"] = (24, 24 // groups, *kernel)
        lines.append(
            f"t{at} = Conv<{window}, dilations = {dilations}, group = {groups}>(t{at - 1}, k{at})"
            if operator == "Conv"
            else f"t{at} = {operator}<{window}, ceil_mode = {seed % 2}>(t{at - 1})"
        )
    text = f"""(float[1, 2, 150, 131] x) => (float y) {{
        {" ".join(lines)} narrow = Conv(t4, thin) y = Softmax(narrow)
    }}"""
    model = encode(text, **weights(thin=(2, 24, 1, 1), **shapes))
    assert "Tiled" in kinds(check(model, {"x": noise(1, 2, 150, 131)}, 0.2))


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        (
            (1, 2, 90, 77),
            f'p = Pad<mode = "reflect">(x, pads) a = Conv(p, wide) e = Elu(a)'
            f" c = Conv<{SAME}>(e, k) d = DepthToSpace<blocksize = 2>(c) y = Conv(d, thin)",
        ),
        (
            (1, 2, 9000),
            "a = Conv<strides = [2]>(x, long) r = Relu(a) y = Conv<pads = [3, 1]>(r, short)",
        ),
        (
            (1, 2, 60, 50),
            "a = Conv(x, wide) t = Transpose<perm = [0, 2, 3, 1]>(a) n = LayerNormalization(t, row)"
            " m = MatMul(n, square) s = Add(m, t) y = MatMul(s, narrow)",
        ),
        (
            (24, 40, 2),
            "q = MatMul(x, lift) t = Transpose<perm = [0, 2, 1]>(q) s = MatMul(q, t) p = Softmax(s)"
            " a = MatMul(p, q) r = Add(a, q) y = MatMul(r, narrow)",
        ),
    ],
)
def test_sound_batches_rows_and_mirrored_borders_are_cut_too(shape, nodes):
    shapes = {"wide": (32, 2, 5, 5), "k": (32, 32, 3, 3), "thin": (1, 8, 1, 1), "row": (32,)}
    shapes |= {"long": (32, 2, 5), "short": (1, 32, 5), "lift": (2, 32)}
    shapes |= {"square": (32, 32), "narrow": (32, 2)}
    text = f"(float{list(shape)} x) => (float y) {{ {nodes} }}"
    model = encode(text, pads=np.int64([0, 0, 2, 2] * 2), **weights(**shapes))
    assert "Tiled" in kinds(check(model, {"x": noise(*shape)}, 0.2))


def test_one_budget_serves_any_size_or_names_one_that_does():
    model = unet(UPSAMPLINGS[0]).SerializeToString()
    session, plain = lowwater.Session(model, budget="300KiB"), lowwater.Session(model)
    for side in (16, 200, 64, 200):
        feed = {"x": noise(1, 3, side, side)}
        np.testing.assert_array_equal(session.run(None, feed)[0], plain.run(None, feed)[0])
        assert session.footprint.arena_bytes <= 300 << 10
    with pytest.raises(lowwater.BudgetError) as refusal:
        lowwater.Session(model, budget=500).run(None, feed)
    assert refusal.value.least_bytes < 300 << 10
    assert lowwater.Session(model, budget=refusal.value.least_bytes).run(None, feed)


def test_the_command_tiles_between_its_input_and_output(tmp_path, capfd):
    model, x = unet(UPSAMPLINGS[1]), noise(1, 3, 128, 128)
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    flags = [f"--input=x={tmp_path / 'x.npy'}", "-o", tmp_path, "--budget=700KiB"]
    assert in_process(capfd, "run", tmp_path / "m.onnx", *flags)["arena_bytes"] <= 700 << 10
    [expected] = lowwater.Session(tmp_path / "m.onnx").run(None, {"x": x})
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)
