"""Sizes that change between runs, or that depend on the data."""

import subprocess
import sys
import time

import numpy as np
import onnx
import onnx_zoo
import pytest
from command_line import in_process
from needs import download
from onnx_models import agree, build, encode, kinds, noise

import lowwater

PICKED = """(float[n] x) => (float y, int64 places) {
    r = Relu(x) places = NonZero(r) picked = Gather(x, places) e = Exp(picked)
    size = Shape(e) ones = ConstantOfShape<value = float[1] {1}>(size) y = Add(e, ones)
}"""


@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
def test_a_stage_is_planned_when_its_sizes_are_known(executor):
    feeds = [{"x": noise(n)} for n in (9, 1, 0, 30, 9, 20_000, 5, 9000)] + [{"x": -np.ones(4, "f")}]
    session = agree(encode(PICKED), *feeds, feeds[0], executor=executor, threads=2)
    assert "NonZero" in kinds(session) and not kinds(session, "onnxruntime")


@pytest.mark.parametrize("kind", ["float32", "bool", "int64"])
def test_the_places_of_elements_that_are_not_zero(kind):
    text = f"({kind.removesuffix('32')}[a, b, c] x) => (int64 y) {{ y = NonZero(x) }}"
    shapes = (2, 3, 4), (1, 0, 2), (5, 1, 7)
    agree(encode(text), *({"x": noise(*shape).round().astype(kind)} for shape in shapes))


def test_surviving_boxes_are_gathered():
    text = """(float[1, n, 4] boxes, float[1, 1, n] scores) => (float y)
        <int64[1] most = {99}, float[1] overlap = {0.3}, float[1] least = {0}, int64 two = {2}> {
        picks = NonMaxSuppression(boxes, scores, most, overlap, least)
        rows = Gather<axis = 1>(picks, two) y = Gather<axis = 1>(boxes, rows)
    }"""
    agree(encode(text), *({"boxes": noise(1, n, 4), "scores": noise(1, 1, n)} for n in (7, 1, 40)))


def test_a_loop_may_grow_its_state():
    text = """(float[n] x, int64 count) => (float y, float z) <bool on = {1}> {
        r = Tanh(x)
        all, sums = Loop(count, on, x) <body = b (int64 i, bool c, float[k] s)
            => (bool d, float[m] t, float[1] u) {
            d = Identity(c) t = Concat<axis = 0>(s, r) u = ReduceSum(t)
        }>
        y = Mul(all, all) z = Neg(sums)
    }"""
    agree(
        encode(text), *({"x": noise(n), "count": np.array(c)} for n, c in [(2, 3), (5, 1), (2, 9)])
    )


def test_a_computed_condition_picks_among_nested_branches():
    text = """(float[n] x) => (float y)
        <float zero = {0}, int64[1] one = {1}, int64[1] far = {99}> {
        e = Tanh(x) total = ReduceSum<keepdims = 0>(e) up = Greater(total, zero)
        t = If(up) <
            then_branch = a () => (float[k] p) {
                least = ReduceMin<keepdims = 0>(e) all = Greater(least, zero)
                p = If(all) <then_branch = c () => (float[k] r) { r = Concat<axis = 0>(e, x) },
                             else_branch = d () => (float[k] s) { s = Slice(x, one, far) }>
            },
            else_branch = b () => (float[k] q) { q = Neg(e) }>
        y = Exp(t)
    }"""
    rows = [1, 2], [-1, -2, 0], [3, -0.1], [4, 5, 6], [-3], [9, 9, -1], [1, 2]
    agree(encode(text), *({"x": np.float32(row)} for row in rows))


def test_a_random_branch_keeps_its_odds():
    text = """(float[1] x) => (float[1] y) <float half = {0.5}> {
        draw = RandomUniformLike(x) heads = Less(draw, half)
        y = If(heads) <then_branch = a () => (float[1] p) { p = Abs(x) },
                       else_branch = b () => (float[1] q) { q = Neg(x) }>
    }"""
    session = lowwater.Session(encode(text), threads=1)
    tosses = np.array([session.run(None, {"x": [1]})[0][0] for _ in range(400)])
    # Drawing again after each miss would repeat the last branch more often than this.
    assert 130 < np.sum(tosses[1:] == tosses[:-1]) < 270


def test_a_sequence_follows_the_sizes():
    text = """(float[n, 2] x, int64 at) => (float y) {
        rows = SplitToSequence(x) row = SequenceAt(rows, at) more = SequenceInsert(rows, row)
        y = ConcatFromSequence<axis = 1>(more)
    }"""
    runs = (3, 0), (3, 2), (5, 2), (3, 0), (1, -1)
    agree(encode(text), *({"x": noise(n, 2), "at": np.array(at)} for n, at in runs), budget="1MiB")


def decoder(layers, width=16):
    """Each layer attends to its cache, under a mask that is computed from the shapes."""
    lines = [
        "old = Shape<start = 2, end = 3>(k0) new = Shape<start = 2, end = 3>(h0)",
        "all = Add(old, new)",
        "first = Squeeze(old) end = Squeeze(all) seen = Range(zero, end, one)",
        "own = Range(first, end, one) column = Unsqueeze(own, last)",
        "open = LessOrEqual(seen, column) mask = Where(open, free, shut)",
    ]
    for n in range(layers):
        lines += [
            f"q{n} = MatMul(h{n}, w) K{n} = Concat<axis = 2>(k{n}, q{n})",
            f"t{n} = Transpose<perm = [0, 1, 3, 2]>(K{n}) s{n} = MatMul(h{n}, t{n})",
            f"d{n} = Div(s{n}, root) m{n} = Add(d{n}, mask) p{n} = Softmax(m{n})",
            f"a{n} = MatMul(p{n}, K{n}) b{n} = Add(a{n}, h{n}) h{n + 1} = Tanh(b{n})",
        ]
    caches = "".join(f", float[batch, 2, old, {width}] k{n}" for n in range(layers))
    presents = "".join(f", float K{n}" for n in range(layers))
    text = f"""(float[batch, 2, new, {width}] h0 {caches}) => (float h{layers} {presents})
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}, float root = {{4}},
         float free = {{0}}, float shut = {{-1e9}}> {{ {" ".join(lines)} }}"""
    return encode(text, w=noise(width, width) / 4)


def decoder_feed(layers, batch, new, old):
    caches = {f"k{n}": noise(batch, 2, old, 16) + n for n in range(layers)}
    return {"h0": noise(batch, 2, new, 16), **caches}


@pytest.mark.parametrize(
    "options", [{}, {"executor": "parallel", "threads": 3}, {"budget": "2MiB"}, {"budget": "min"}]
)
def test_one_session_decodes_at_any_sizes(options):
    rng = np.random.default_rng(0)
    sizes = [(1, 5, 0), *((1, 1, old) for old in range(12)), (1, 70, 70), (1, 200, 3), (1, 1, 4200)]
    sizes += rng.integers([1, 1, 0], [3, 9, 40], (12, 3)).tolist()
    session = agree(decoder(2), *(decoder_feed(2, *size) for size in sizes), **options)
    assert kinds(session).count("Attention") == 2 and not kinds(session, "onnxruntime")


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_are_safe_as_their_sizes_change(seed):
    rng, lines = np.random.default_rng(seed), ["t0 = Identity(x) rows = Shape<end = 1>(x)"]
    forms = [
        "{t} = Tanh({a})",
        "{t} = Sub({a}, {b})",
        "{t} = Softmax<axis = 0>({a})",
        "{t}m = MatMul({a}, w) {t} = Add({t}m, {b})",
        "{t}c = Concat<axis = 0>({a}, {b}) {t} = Slice({t}c, rows, far)",
        "{t}c = Concat<axis = 0>({a}, {b}) {t}p, {t}q = Split<num_outputs = 2>({t}c)"
        " {t} = Max({t}q, {t}p)",
        "{t}f = Cast<to = 1>(rows) {t} = Div({a}, {t}f)",
        "{t}f = Cast<to = 1>(rows) {t}g = Log({t}f) {t}h = Squeeze({t}f) {t}k = Add({a}, {t}g)"
        " {t} = Clip({t}k, , {t}h)",
        "{t} = Softsign({a})",
        "{t}n = NonZero(x) {t}s = Size({t}n) {t}f = Cast<to = 1>({t}s) {t} = Div({a}, {t}f)",
    ]
    for at in range(1, 20):
        a, b = (f"t{rng.integers(max(0, at - 6), at)}" for _ in range(2))
        lines.append(rng.choice(forms).format(t=f"t{at}", a=a, b=b))
    text = f"""(float[n, 16] x) => (float t17, float t18, float t19)
        <int64[1] far = {{9999}}> {{ {" ".join(lines)} }}"""
    feeds = [{"x": noise(rows, 16)} for rows in (6, 3, 8, 9, 1, 40, 2, 41, 6)]
    agree(encode(text, w=noise(16, 16) / 4), *feeds, atol=1e-4, executor="dataflow")


def test_layers_that_only_look_alike_keep_their_own_sizes_and_weights():
    def layer(n):
        return f"""c{n} = Concat<axis = 0>(x, k{n}) n{n} = Shape<end = 1>(c{n})
            g{n} = Gather(table{n}, n{n}) m{n} = Mul(c{n}, g{n}) p{n} = Pad(m{n}, pads{n})
            y{n} = LeakyRelu<alpha = {0.1 + n // 2}>(p{n})"""

    text = f"""(float[n, 4] x, float[a, 4] k0, float[b, 4] k1, float[c, 4] k2)
        => (float y0, float y1, float y2) {{ {" ".join(map(layer, range(3)))} }}"""
    weights = {f"table{n}": noise(40) + n for n in range(3)}
    weights |= {f"pads{n}": np.int64([n % 2, 0, 1 - n % 2, 0]) for n in range(3)}
    lengths = [(2, 2, 2), (3, 3, 3), (4, 4, 4), (4, 5, 4), (6, 5, 5), (3, 3, 3), (3, 3, 9)]
    feeds = [{f"k{n}": noise(size, 4) for n, size in enumerate(sizes)} for sizes in lengths]
    agree(encode(text, **weights), *({"x": noise(2, 4), **feed} for feed in feeds))


def test_a_new_length_costs_far_less_than_a_plan():
    session, times = lowwater.Session(decoder(30), threads=1), []
    for feed in [decoder_feed(30, 1, 1, old) for old in range(20, 50)]:
        started = time.process_time()
        session.run(None, feed)
        times.append(time.process_time() - started)
    assert np.median(times) < times[0] / 4


def test_only_outputs_that_were_dropped_are_used_again():
    session = lowwater.Session(encode("(float[n] x) => (float y) { y = Neg(x) }"))
    kept, addresses = [], set()
    for length in range(50_000, 50_012):
        [y] = session.run(None, {"x": np.full(length, length, "f")})
        addresses.add(y.ctypes.data)
        assert y.shape == (length,) and (y == -length).all()
        kept += [(y[5:], length)] * (length % 4 == 0)
    assert all((view == -length).all() for view, length in kept)
    assert len(addresses) <= 5


def test_outputs_are_the_callers_own_and_inputs_are_left_alone():
    text = """(float[n] x) => (float y, float same, float view, float w) {
        same = Identity(x) r = Relu(x) y = Neg(r) view = Identity(y)
    }"""
    session, x = lowwater.Session(encode(text, w=noise(3))), noise(100)
    x.flags.writeable = False
    first = session.run(None, {"x": x})
    for at, output in enumerate(first):
        output[...] = at
    assert [output.max() for output in first] == [0, 1, 2, 3]
    second = session.run(None, {"x": x})
    for found, expected in zip(second, [-x.clip(0), noise(100), -x.clip(0), noise(3)], strict=True):
        np.testing.assert_array_equal(found, expected)


GROWTH = """
import sys, numpy, lowwater
def resident(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1024
session = lowwater.Session(sys.argv[1], threads=1, budget=sys.argv[2])
session.run(None, {"x": numpy.ones(2, "f")})
x = numpy.ones(8 << 20, "f")
open("/proc/self/clear_refs", "w").write("5")
before = resident("VmRSS:")
try:
    session.run(None, {"x": x})
except lowwater.BudgetError as error:
    print(error, file=sys.stderr)
print(resident("VmHWM:") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
@pytest.mark.parametrize(
    ("nodes", "budget", "most", "blamed"),
    [
        ("y = Neg(x)", "1MiB", 32, ""),
        ("t = Softsign(x) u = Selu(t) v = Add(t, u) y = Softsign(v)", "80MiB", 112, ""),
        ("t = Sinh(x) y = Cosh(t)", "4MiB", 4, "Sinh_0"),
        ("t = NonZero(x) u = Cast<to = 1>(t) y = ReduceSum(u)", "4MiB", 4, "NonZero_0"),
    ],
)
def test_the_process_grows_by_the_budget_and_the_outputs(tmp_path, nodes, budget, most, blamed):
    onnx.save(build(f"(float[n] x) => (float y) {{ {nodes} }}"), tmp_path / "m.onnx")
    line = [sys.executable, "-c", GROWTH, tmp_path / "m.onnx", budget]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert float(result.stdout) < most + 4
    assert blamed in result.stderr and bool(blamed) == bool(result.stderr)


def test_following_the_refusals_leads_to_a_budget_that_works():
    model, feed, budget, refusals = encode(PICKED), {"x": noise(50_000)}, 1000, 0
    while refusals < 9:
        session = lowwater.Session(model, budget=budget)
        try:
            session.run(None, feed)
            break
        except lowwater.BudgetError as error:
            assert error.least_bytes > budget and "node" in str(error)
            budget, refusals = error.least_bytes, refusals + 1
        assert session.run(None, {"x": [0, 2]})[1].tolist() == [[1]]
    assert 1 < refusals < 9 and session.footprint.arena_bytes <= budget


def test_a_weight_is_held_once_across_stages():
    text = """(int64[n] at) => (float y) {
        e = Gather(w, at) places = NonZero(at) rows = Gather(e, places)
        t = Transpose(w) y = MatMul(rows, t)
    }"""
    session = agree(
        encode(text, w=noise(900, 40)), {"at": np.int64([0, 5, 7])}, {"at": np.int64([3])}
    )
    assert session.footprint.weight_bytes == 900 * 40 * 4


def test_the_command_runs_stages(tmp_path, capfd):
    onnx.save(build(PICKED), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.float32([0, 2, -1, 3]))
    line = ["run", tmp_path / "m.onnx", f"--input=x={tmp_path / 'x.npy'}", "-o", tmp_path / "out"]
    refused = in_process(capfd, *line, "--budget", "8")
    assert refused["status"] == 1 and refused["least_bytes"] > 8
    assert in_process(capfd, *line)["ok"]
    np.testing.assert_allclose(np.load(tmp_path / "out" / "y.npy"), np.exp([[2, 3]]) + 1, 1e-6)


def test_a_published_voice_speaks_alike():
    with download():
        path = onnx_zoo.path_of("piper")
    phonemes = [np.random.default_rng(n).integers(1, 100, (1, n)) for n in (7, 12, 9)]
    without_noise = {"scales": np.float32([0, 1, 0])}
    feeds = [{"input": p, "input_lengths": np.int64([p.size]), **without_noise} for p in phonemes]
    agree(path, *feeds, atol=1e-3, budget="32MiB")


def test_a_large_table_stays_in_the_file(tmp_path):
    onnx.save(
        build("(int64[n] at) => (float y) { y = Gather(w, at) }", w=noise(9000, 256)),
        tmp_path / "m",
    )
    session = agree(tmp_path / "m", {"at": np.int64([8999, -9000, 5])}, {"at": np.int64([1, 2])})
    assert session.footprint.weight_bytes == 0
    (tmp_path / "m").unlink()
    np.testing.assert_array_equal(session.run(None, {"at": [7]})[0], noise(9000, 256)[7:8])
