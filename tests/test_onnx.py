"""Planning ONNX models."""

import json

import numpy as np
import onnx
import pytest
from command_line import command, corruptions, in_process
from needs import shared
from onnx import helper, numpy_helper, parser

# The least arena known, with in-place reuse where it helps.
BEST_KNOWN = {
    "hrnet_w18_small": 4_014_080,
    "inception_v3": 8_297_856,
    "minilm": 2_031_616,
    "nasnetalarge": 25_485_680,
    "pnasnet5large": 25_042_208,
}

HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'


def parse(text):
    return parser.parse_model(HEADER + text)


@pytest.fixture
def plan(tmp_path, capfd):
    """The answer for a model, and the plan if there is one."""

    def plan(model, *options):
        source, target = tmp_path / "model.onnx", tmp_path / "plan.json"
        source.write_bytes((parse(model) if isinstance(model, str) else model).SerializeToString())
        answer = in_process(capfd, "plan", source, "-o", target, *options)
        return answer | (json.loads(target.read_text())["ranks"][0] if answer["ok"] else {})

    return plan


def sizes(answer):
    assert answer["ok"], answer["error"]
    return {place.get("tensor"): place["bytes"] for place in answer["placements"]}


def offsets(answer):
    return {place.get("tensor"): place["offset"] for place in answer["placements"]}


@pytest.mark.parametrize("name", BEST_KNOWN)
def test_real_models_without_their_weights(name, tmp_path):
    path, output = shared(f"onnx/{name}.onnx"), tmp_path / "plan.json"
    assert command("plan", path, "-o", output)["ranks"][0]["arena_bytes"] <= BEST_KNOWN[name]
    command("check", path, "--plan", output)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False)).graph
    declared = {
        value.name: value.type.tensor_type
        for value in [*graph.value_info, *graph.input, *graph.output]
    }
    for place in json.loads(output.read_text())["ranks"][0]["placements"]:
        tensor = declared[place["tensor"]]
        width = helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        assert place["bytes"] == width * np.prod([size.dim_value for size in tensor.shape.dim])


def test_shape_arithmetic_is_folded_for_the_given_dimensions(plan):
    model = """
        heads (float[batch, length, 12] x, float[?] unnamed) => (y, unnamed) {
            shape = Shape(x)
            zero = Constant<value_ints = [0]>()
            two = Constant<value_ints = [2]>()
            outer = Slice(shape, zero, two)
            width = Gather(shape, two)
            three = Constant<value_ints = [3]>()
            size = Div(width, three)
            split = Concat<axis = 0>(outer, three, size)
            heads = Reshape(x, split)
            keys = Transpose<perm = [0, 2, 3, 1]>(heads)
            queries = Transpose<perm = [0, 2, 1, 3]>(heads)
            y = MatMul(queries, keys)
        }"""
    answer = plan(model, "--dim", "batch=2", "--dim", "length=5", "--dim", "unnamed[0]=7")
    assert sizes(answer) == {"x": 480, "unnamed": 28, "keys": 480, "queries": 480, "y": 600}
    assert len(answer["schedule"]) == 4
    assert "--dim 'length=N' --dim 'unnamed[0]=N'" in plan(model, "--dim", "batch=2")["error"]
    assert 'dimension "bach": is not in the model' in plan(model, "--dim", "bach=2")["error"]


def test_declared_shapes_serve_where_inference_cannot(plan):
    model = """
        g (float[8] x) => (y) <float[3, 8] fused, int64[2, found] hits> {
            fused = local.Fused(x)
            hits = NonZero(fused)
            y = Transpose(hits)
        }"""
    assert sizes(plan(model, "--dim", "found=5")) == {"x": 32, "fused": 96, "hits": 80, "y": 80}
    assert "depends on the data" in plan(model)["error"]
    undeclared = plan(model.replace("float[3, 8] fused, ", ""))["error"]
    assert "(local.Fused): the operator is not known" in undeclared


BRANCHES = """
    g (float[1, 2, 8] x) => (low, high) {
        a = Softmax(x)
        wide = Transpose<perm = [0, 1, 2]>(x)
        b = Relu(wide)
        both = Concat<axis = AXIS>(a, b)
        low, high = Split<axis = AXIS, num_outputs = 2>(both)
    }"""


def test_outputs_share_storage_only_where_they_may(plan):
    model = BRANCHES.replace("AXIS", "1")
    nested = plan(model)
    at = offsets(nested)
    assert nested["arena_bytes"] == 128
    assert at["x"] == at["a"] == at["both"] == at["low"] == at["high"] - 64 == at["b"] - 64
    assert plan(model, "--keep-inputs")["arena_bytes"] == 192
    assert plan(model, "--no-sharing")["arena_bytes"] == 256
    assert plan(BRANCHES.replace("AXIS", "2"))["arena_bytes"] == 256, "rows interleave"


@pytest.mark.parametrize(("axis", "step", "offset"), [(0, 1, 32), (0, 2, None), (1, 1, None)])
def test_only_a_contiguous_slice_stays_in_its_input(plan, axis, step, offset):
    answer = plan(f"""
        g (float[4, 8] x) => (y)
        <int64[1] start = {{1}}, int64[1] end = {{4}}, int64[1] axes = {{{axis}}},
         int64[1] steps = {{{step}}}>
        {{ y = Slice(x, start, end, axes, steps) }}""")
    shift = offsets(answer)["y"] - offsets(answer)["x"]
    assert (shift if answer["arena_bytes"] == 128 else None) == offset


def test_a_view_keeps_its_storage_from_being_reused(plan):
    answer = plan("g (float[4, 4] x) => (flat, y) { flat = Flatten(x) y = Relu(x) }")
    assert answer["arena_bytes"] == 128


CONTROL_FLOW = """
    g (float[4] x, bool test) => (chosen, last, history) <int64 count = {3}> {
        outer = Neg(x)
        chosen = If(test) <
            then_branch = a () => (yes) {
                wide = Concat<axis = 0>(x, outer, x, x)
                yes = ReduceMax(wide)
            },
            else_branch = b () => (no) { no = ReduceMin(x) }
        >
        last, history = Loop(count, "", x) <
            body = c (i, going, carried) => (going, next, carried) {
                next = local.Twice<by = 2.0>(carried)
            }
        >
    }
    <domain: "local", opset_import: ["": 18]>
    Twice <by> (a) => (b) {
        factor = Constant<value_float: float = @by>()
        b = Mul(a, factor)
    }"""


def test_subgraphs_hold_what_they_capture_and_make(plan):
    model = parse(CONTROL_FLOW)
    # Out of order, as editing tools leave them.
    model.graph.node.append(model.graph.node.pop(0))
    answer = plan(model)
    places = {(p.get("tensor"), p.get("step")): p["bytes"] for p in answer["placements"]}
    made, chosen = (answer["schedule"].index(name) for name in ("Neg_2", "If_0"))
    assert made < chosen
    assert places[None, chosen] == 64 + 4
    assert sizes(answer)["history"] == 3 * 16
    assert offsets(answer)["outer"] != offsets(answer)["x"]


def test_a_branch_on_a_shape_is_decided(plan):
    model = """
        g (float[n] x) => (y) <int64 one = {1}> {
            size = Size(x)
            single = Equal(size, one)
            y = If(single) <
                then_branch = a () => (yes) { yes = Neg(x) },
                else_branch = b () => (no) { no = Concat<axis = 0>(x, x) }
            >
        }"""
    assert [max(sizes(plan(model, "--dim", f"n={n}")).values()) for n in (1, 4)] == [4, 32]


def test_the_bound_on_a_size_decides_no_branch(plan):
    model = parse("""
        g (float[256] x) => (float[1] y) <int64[1, found] at> {
            at = NonZero(x)
            copy = Neg(at)
            count = Size(copy)
            zero = Constant<value_int = 0>()
            none = Equal(count, zero)
            y = If(none) <
                then_branch = t () => (float[1] a) {
                    times = Constant<value_ints = [1000]>()
                    wide = Tile(x, times)
                    a = ReduceSum(wide)
                },
                else_branch = e () => (float[1] b) { b = ReduceSum(x) }
            >
        }""")
    answer = plan(model, "--dim", "found=256")
    assert answer["ranks"][0]["arena_bytes"] > 1000 * 256 * 4
    assert {"count", "none"} <= offsets(answer).keys()


def test_a_loop_that_may_stop_early_has_its_results_counted_in_the_run(plan):
    model = """
        g (float[4] x, bool go) => (count) {
            most = Constant<value_int = 9>()
            rows = Loop(most, go) <body = b (int64 step, bool on) => (bool again, float[4] row) {
                again = Not(on)
                row = Neg(x)
            }>
            count = Size(rows)
        }"""
    found = sizes(plan(model))
    assert (found["rows"], found["count"]) == (9 * 4 * 4, 8)


def test_sequences_become_splits_and_concatenations(plan):
    answer = plan("""
        g (float[3, 4] x) => (stacked) <int64 last = {-1}, int64 first = {0}> {
            rows = SplitToSequence<axis = 0, keepdims = 0>(x)
            row = SequenceAt(rows, last)
            negative = Neg(row)
            fewer = SequenceErase(rows, first)
            more = SequenceInsert(rows, negative)
            stacked = ConcatFromSequence<axis = 1, new_axis = 1>(more)
        }""")
    assert (sizes(answer)["negative"], sizes(answer)["stacked"]) == (16, 64)


def test_a_budget_recomputes(plan):
    model = """
        g (float[1, 4] x) => (y) <int64[2] tall = {64, 4}> {
            skip = Expand(x, tall)
            a = Transpose(skip)
            b = Transpose(a)
            c = ReduceMax(b)
            y = Add(skip, c)
        }"""
    assert plan(model)["arena_bytes"] == 3 * 1024
    refused = plan(model, "--budget", "2000")
    assert refused["status"] == 1 and refused["ranks"][0]["proved"]
    least = refused["ranks"][0]["least_bytes"]
    fitted = plan(model, "--budget", least)
    assert fitted["arena_bytes"] == least == 2 * 1024 + 16
    assert fitted["schedule"].count("Expand_0") == 2


def with_external_shape(location):
    model = parse("""
        g (float[4, 6] x) => (float[8, 3] y) <int64[1] rows = {3}, int64[1] rest = {-1}> {
            shape = Concat<axis = 0>(rows, rest)
            turned = Reshape(x, shape)
            y = Transpose(turned)
        }""")
    rows = model.graph.initializer[0]
    rows.ClearField("int64_data")
    rows.data_location = rows.EXTERNAL
    rows.external_data.add(key="location", value=location)
    return model


def test_weight_files_never_change_a_plan(plan, tmp_path):
    model = with_external_shape("weights.bin")
    assert "declares no shape" in plan(model)["error"]
    model.graph.value_info.append(helper.make_tensor_value_info("turned", 1, [3, 8]))
    without = plan(model)
    del model.graph.value_info[:]
    (tmp_path / "weights.bin").write_bytes(np.int64(3).tobytes())
    assert without["ok"] and plan(model) == without


@pytest.mark.parametrize(
    "location", ["../w.bin", "/w.bin", "a/../../w.bin", "..\\w.bin", "C:w.bin"]
)
def test_external_data_stays_in_the_folder(plan, location):
    assert "outside the model's folder" in plan(with_external_shape(location))["error"]


def test_a_link_does_not_lead_out_of_the_folder(plan, tmp_path, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "weights.bin"
    elsewhere.write_bytes(np.int64(3).tobytes())
    (tmp_path / "link.bin").symlink_to(elsewhere)
    assert "leads out of the model's folder" in plan(with_external_shape("link.bin"))["error"]


def with_sparse_pads():
    model = parse("g (float[4, 6] x) => (y) { y = Pad(x, pads) }")
    values = numpy_helper.from_array(np.array([2, 3]), "pads")
    indices = numpy_helper.from_array(np.array([0, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    return model


def test_sparse_initializers_are_read(plan):
    assert sizes(plan(with_sparse_pads()))["y"] == 4 * 6 * 9


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("g (float[2] x, float[3] z) => (y) { y = Add(x, z) }", "(Add): shapes [2] and [3]"),
        ("g (float[2] x) => (y) { y = Relu(lost) }", 'needs "lost"'),
        ("g (float[2] x) => (y) { y = Add(x, z) z = Relu(y) }", "cycle"),
        ("g (float[2] x) => (y) { y = Relu(x) y = Neg(x) }", "defined twice"),
        ("g (string[2] x) => (x) {}", "strings have no fixed size"),
        ("g (float[4294967296, 4294967296] x) => (x) {}", "over the limit"),
        (
            """g (float[2] x) => (y) { y = local.Again(x) }
            <domain: "local", opset_import: ["local": 1]>
            Again (a) => (b) { b = local.Again(a) }""",
            "nest deeper",
        ),
        (
            """g (float[2] x, int64 n) => (y) { y = Loop(n, "", x) <
                body = b (i, going, old) => (going, new) { new = Concat<axis = 0>(old, x) }> }""",
            "has no fixed size",
        ),
    ],
    ids=lambda text: text[-20:],
)
def test_bad_models_are_named(plan, model, expected):
    answer = plan(model)
    assert answer["status"] == 2 and expected in answer["error"]


def test_every_truncation_is_refused(tmp_path, capfd):
    data, path = parse(BRANCHES.replace("AXIS", "1")).SerializeToString(), tmp_path / "cut.onnx"
    # Without its last import, which it does not use, the model is whole.
    for length in range(data.rindex(b"local") - 4):
        path.write_bytes(data[:length])
        assert "not a valid ONNX file: at byte" in in_process(capfd, "plan", path)["error"]


def test_corrupt_files_never_crash(tmp_path, capfd):
    path, statuses = tmp_path / "damaged.onnx", set()
    for model in (parse(CONTROL_FLOW), with_sparse_pads(), with_external_shape("weights.bin")):
        for file in corruptions(model.SerializeToString(), 300, seed=0):
            path.write_bytes(file)
            statuses.add(in_process(capfd, "plan", path)["status"])
    assert statuses == {0, 2}


def test_a_back_end_without_sub_tensors_needs_a_larger_pool(plan, tmp_path, capfd):
    model = """
        g (float[1, 64] x) => (y) <int64[1] flat = {-1}> {
            a = Relu(x) b = Neg(a) c = Concat<axis = 1>(a, b) v = Reshape(c, flat) y = ReduceSum(v)
        }"""
    backends = tmp_path / "backends.toml"
    for setting, pool_bytes in [("true", 512), ("false", 1024)]:
        text = f"[[backend]]\nname = 'npu'\nunsupported = ['ReduceSum']\nsub_tensors = {setting}"
        backends.write_text(text)
        assert plan(model, "--backends", backends)["ranks"][0]["pool_bytes"]["npu"] == pool_bytes
        line = ["check", tmp_path / "model.onnx", "--plan", tmp_path / "plan.json"]
        assert in_process(capfd, *line)["ok"]


def test_an_output_that_is_a_constant_stays_with_the_weights(plan):
    model = """
        g (float[2, 3] x) => (y, size, size, kept) <float[2] w = {1, 2}> {
            y = Relu(x) size = Shape(x) kept = Dropout(w)
        }"""
    assert sizes(plan(model)) == {"x": 24, "y": 24}


def test_no_output_replaces_a_file_of_weights(tmp_path):
    text = (
        '<ir_version: 9, opset_import: ["": 18]> g (float[4] x) => (float[4] y) { y = Add(x, w) }'
    )
    model, path, weights = parser.parse_model(text), tmp_path / "m.onnx", tmp_path / "m.onnx.data"
    model.graph.initializer.append(numpy_helper.from_array(np.ones(4, np.float32), "w"))
    onnx.save(model, path, save_as_external_data=True, location=weights.name, size_threshold=0)
    command("plan", path, "-o", tmp_path / "plan.json")
    for line in ("plan", "-o"), ("check", "--plan", tmp_path / "plan.json", "--report"):
        assert "is also an input" in command(*line, weights, path, status=2)["error"]
    assert weights.read_bytes() == np.ones(4, np.float32).tobytes()
