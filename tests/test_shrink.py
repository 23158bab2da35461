"""`lowwater shrink`, judged by the unmodified TFLite Micro interpreter."""

import re
import subprocess
import sys

import numpy as np
import pytest
from command_line import command, corruptions, in_process
from flatbuffers import flexbuffers
from needs import shared
from shrinking import shrinker
from tflite_micro import runtime
from tflite_models import SAME, VALID, Model, Subgraph, run, schema

# The least head known with any kernels, and with the reference kernels.
BEST_KNOWN = {
    "micro-wake-word/alexa_v1": (14_224, 14_224),
    "micro-wake-word/okay_nabu": (2_944, 2_944),
    "mlperf-tiny/ad01_int8": (768, 768),
    "mlperf-tiny/kws_ref_model": (16_000, 9_792),
    "mlperf-tiny/pretrainedResnet": (196_608, 196_608),
    "mlperf-tiny/pretrainedResnet_quant": (49_152, 33_312),
    "mlperf-tiny/vww_96_int8": (55_296, 36_880),
    "tflite-micro/audio_preprocessor_int8": (3_040, 3_040),
    "tflite-micro/dtln_noise_suppression": (1_424, 1_424),
    "tflite-micro/hello_world_int8": (32, 32),
    "tflite-micro/keyword_scrambled": (672, 672),
    "tflite-micro/micro_speech_quantized": (5_968, 4_176),
    "tflite-micro/person_detect": (55_296, 36_880),
    "tflite-micro/simple_add_model": (49_152, 49_152),
    "tflite-micro/trained_lstm_int8": (1_536, 1_536),
}


shrink = pytest.fixture(shrinker, name="shrink")


def is_too_small(file, arena):
    """Asks in another process, since the interpreter may crash when it runs out of room."""
    load = f"runtime.Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size={arena})"
    script = f"import sys; from tflite_micro import runtime; {load}"
    failed = subprocess.run([sys.executable, "-c", script], input=file, capture_output=True)
    return failed.returncode != 0 and re.search(rb"Failed to allocate|Too many", failed.stderr)


@pytest.fixture
def heads(shrink, capfd):
    """The head as stock, with any kernels and with the reference ones, once each is verified."""

    def heads(file):
        stock = run(file, capfd)
        found = [stock.head]
        for kernels in ("any", "reference"):
            answer, shrunk = shrink(file, "--kernels", kernels, "--word-size", 64)
            new = run(shrunk, capfd, arena=answer["arena_bytes"])
            assert new.outputs == stock.outputs, kernels
            assert (answer["before_bytes"], answer["after_bytes"]) == (stock.head, new.head), (
                kernels
            )
            assert answer["used_bytes"] == new.total <= stock.total, kernels
            found.append(new.head)
        return found

    return heads


@pytest.mark.parametrize("name", BEST_KNOWN)
def test_real_models(name, heads, shrink):
    file = shared(f"tflite/{name}.tflite").read_bytes()
    _, *found = heads(file)
    assert all(head <= best for head, best in zip(found, BEST_KNOWN[name], strict=True)), found
    host, shrunk = shrink(file, "--word-size", 64)
    less = host["arena_bytes"] - 16
    assert less < host["used_bytes"] or is_too_small(shrunk, less)
    default, _ = shrink(file)
    assert default["after_bytes"] <= BEST_KNOWN[name][0] and not default["regions"]
    for figures in default["by_kernels"].values():
        assert figures["arena_bytes"] <= figures["before_arena_bytes"]


def random_layer(graph, x):
    rng, (_, *image, _) = graph.rng, graph.shape(x)
    name = rng.choice(["CONV_2D", "DEPTHWISE_CONV_2D"] * 2 + ["MAX_POOL_2D", "AVERAGE_POOL_2D"])
    kernel, stride = rng.integers(1, 5, 2), rng.choice([1, 1, 2, 3], 2)
    dilation = rng.choice([1, 1, 2, 3], 2) if "CONV" in name else np.ones(2, int)
    fits = all((kernel - 1) * dilation < image)
    padding = rng.choice([SAME, VALID]) if fits else SAME
    factor = rng.integers(1, 20 if name == "CONV_2D" else 4)
    return graph.slide(name, x, kernel, stride, dilation, padding, factor)


def random_other(graph, x):
    rng, shape, dtype = graph.rng, graph.shape(x), graph.types[x]
    match rng.integers(7):
        case 0:
            pads = rng.integers(0, 3, (4, 2)) * [[0], [1], [1], [1]]
            return graph.op("PAD", [x, graph.constant(pads)], [graph.like(x, shape + pads.sum(1))])
        case 1:
            return graph.dense(x, rng.integers(1, 20))
        case 2:
            swapped = [shape[0], shape[2], shape[1], shape[3]]
            return graph.op("RESHAPE", [x, graph.constant(swapped)], [graph.like(x, swapped)])
        case 3:
            return graph.binary(rng.choice(["ADD", "SUB"]), x, graph.conv(x, shape[3]))
        case 4:
            row = graph.constant(rng.integers(1, 3, shape[3:]), dtype)
            return graph.binary(rng.choice(["ADD", "MAXIMUM"]), row, x)
        case 5 if dtype == "float32":
            return graph.unary(rng.choice(["TANH", "LOGISTIC", "SOFTMAX", "HARD_SWISH", "ABS"]), x)
        case 5:
            real = graph.op("DEQUANTIZE", [x], [graph.tensor(shape)])
            return graph.op("QUANTIZE", [graph.unary("NEG", real)], [graph.like(x)])
        case _:
            return graph.unary("LEAKY_RELU", x)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_overlap_under_odd_windows(dtype, heads):
    gains = 0
    for seed in range(40):
        graph = Model(seed).main
        x = graph.input(graph.rng.integers([1, 3, 3, 1], [3, 12, 12, 9]), dtype)
        # A lone operator is packed at exactly its lead, where any error shows.
        for _ in range(1 if seed % 2 else 4):
            x = (random_layer if graph.rng.random() < 0.6 else random_other)(graph, x)
        graph.output(x)
        _, apart, overlapped = heads(graph.model.bytes())
        gains += overlapped < apart
    assert gains >= 30


UNARY = [
    "CEIL",
    "COS",
    "ELU",
    "EXP",
    "FLOOR",
    "LOG",
    "RELU",
    "RELU6",
    "ROUND",
    "RSQRT",
    "SIN",
    "SQRT",
    "SQUARE",
]
BINARY = ["DIV", "MAXIMUM", "MINIMUM", "MUL", "PRELU", "SQUARED_DIFFERENCE"]
CASTS = [("int8", "float32"), ("float32", "int8"), ("int16", "float32")]


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_elementwise_kernels_work_in_place(name, heads):
    main = Model().main
    x = main.input([1, 4, 6, 8])
    main.output(main.binary(name, x, main.input([6, 8])) if name in BINARY else main.unary(name, x))
    _, apart, overlapped = heads(main.model.bytes())
    assert apart - overlapped == 4 * 6 * 8 * 4


@pytest.mark.parametrize(("source", "target"), CASTS)
def test_a_cast_overlaps_only_through_bytes(source, target, heads):
    main = Model().main
    main.output(main.op("CAST", [main.input([320], source)], [main.tensor([320], target)]))
    _, apart, overlapped = heads(main.model.bytes())
    assert apart - overlapped == (320 if "int8" in (source, target) else 0)


def branchy(model, *shapes):
    graph = Subgraph(model)
    x, *_ = [graph.input(shape) for shape in shapes]
    graph.output(graph.bulge(x))
    return graph


def add_loop(graph, x, condition=None):
    """Applies a branchy body three times."""
    if condition is None:
        condition = Subgraph(graph.model)
        count, _ = condition.input([1], "int32"), condition.input(graph.shape(x))
        limit = condition.constant([3])
        condition.output(condition.op("LESS", [count, limit], [condition.tensor([1], "bool")]))
    body = Subgraph(graph.model)
    count, carried = body.input([1], "int32"), body.input(graph.shape(x))
    body.output(body.binary("ADD", count, body.constant([1])), body.bulge(carried))
    outputs = [graph.tensor([1], "int32"), graph.like(x)]
    callees = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    graph.op("WHILE", [graph.constant([0]), x], outputs, "While", **callees)
    return outputs[1], condition


def add_if(graph, test, x, then, otherwise):
    callees = {"thenSubgraphIndex": then.index, "elseSubgraphIndex": otherwise.index}
    return graph.op("IF", [test, x], [graph.like(x)], "If", **callees)


def control_flow():
    model = Model()
    main, looping = model.main, Subgraph(model)
    test, x = main.input([1], "bool"), main.input([4, 8])
    looping.output(add_loop(looping, looping.input([4, 8]))[0])
    chosen = add_if(main, test, main.bulge(x), looping, branchy(model, [4, 8]))
    main.output(main.binary("ADD", chosen, x))
    return model


def shared_and_uncalled_subgraphs():
    model = Model()
    main = model.main
    x = main.input([4, 8])
    once, condition = add_loop(main, x)
    main.output(main.binary("ADD", add_loop(main, once, condition)[0], x))
    branchy(model, [1, 2])
    return model


def resource_variables():
    """Reading `sum` late, or assigning it early, would save memory and change the result."""
    model = Model()
    main, start = model.main, Subgraph(model)
    start.op(
        "ASSIGN_VARIABLE", [start.handle("sum"), start.constant(np.ones((4, 8)), "float32")], []
    )
    main.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.index)
    x = main.input([4, 8])
    old = main.op("READ_VARIABLE", [main.handle("sum")], [main.like(x)])
    new = main.bulge(x)
    main.op("ASSIGN_VARIABLE", [main.handle("sum"), new], [])
    late = main.bulge(main.op("READ_VARIABLE", [main.handle("sum")], [main.like(x)]))
    main.output(main.binary("SUB", late, old))
    return model


def add_filter(graph, x, state=None):
    """An SVDF, which keeps state in a variable tensor and needs a scratch buffer."""
    batch, depth = graph.shape(x)
    state = graph.tensor([batch, 3 * depth], isVariable=True) if state is None else state
    features, bias = graph.weights(x, [depth, depth], depth, depth)
    times = graph.constant(graph.rng.normal(size=(depth, 3)), "float32")
    return graph.op(
        "SVDF", [x, features, times, bias, state], [graph.like(x)], "SVDF", rank=1
    ), state


def variable_tensors():
    """The interpreter looks up a callee's variable among the main subgraph's offsets."""
    model = Model()
    main, callee = model.main, Subgraph(model)
    x, test = main.input([4, 8]), main.input([1], "bool")
    state = callee.tensor([4, 24], isVariable=True)
    callee.output(add_filter(callee, callee.input([4, 8]), state)[0])
    first, state = add_filter(main, x)
    second = main.bulge(add_filter(main, x, state)[0])
    main.output(first, add_if(main, test, second, callee, branchy(model, [4, 8])))
    return model


def unused_tensors():
    main = Model().main
    x, _ = main.input([4, 8]), main.input([3])
    main.tensor([100]), main.tensor([200]), main.dense(x, 5)
    main.output(main.bulge(x), x)
    return main.model


@pytest.mark.parametrize(
    "build",
    [
        control_flow,
        shared_and_uncalled_subgraphs,
        resource_variables,
        variable_tensors,
        unused_tensors,
    ],
)
def test_subgraphs_and_state(build, heads):
    stock, apart, _ = heads(build().bytes())
    assert apart < stock


def with_scratch(graph, name, x):
    shape, axes = graph.shape(x), graph.constant([1, 2])
    if name in ("MEAN", "SUM", "REDUCE_MAX"):
        return graph.op(
            name, [x, axes], [graph.like(x, [1, 1, 1, shape[3]])], "Reducer", keepDims=True
        )
    if name == "ADD_N":
        return graph.op(name, [x] * 5, [graph.like(x)])
    if name == "MIRROR_PAD":
        pads = graph.constant([[0, 0], [1, 1], [0, 0], [0, 0]])
        return graph.op(name, [x, pads], [graph.like(x, [1, 8, 6, 4])], "MirrorPad")
    weights, bias = graph.weights(x, [3, 2, 2, 4], 4, 3)
    inputs, y = [graph.constant([1, 12, 12, 3]), weights, x, bias], graph.like(x, [1, 12, 12, 3])
    return graph.op(name, inputs, [y], "TransposeConv", strideH=2, strideW=2)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    "name", ["MEAN", "SUM", "REDUCE_MAX", "ADD_N", "MIRROR_PAD", "TRANSPOSE_CONV"]
)
def test_scratch_buffers_are_counted(name, dtype, heads):
    main = Model().main
    main.output(with_scratch(main, name, main.input([1, 6, 6, 4], dtype)))
    heads(main.model.bytes())


def with_records(graph, name, x):
    """An operator whose kernel keeps something that depends on its tensors."""
    constant, like = graph.constant, graph.like
    match name:
        case "BATCH_MATMUL":
            other = graph.input([1, 6, 4, 9], graph.types[x])
            return graph.op(name, [x, other], [like(x, [1, 6, 6, 9])], "BatchMatMul")
        case "CUMSUM":
            return graph.op(name, [x, constant(1)], [like(x)], "Cumsum")
        case "EMBEDDING_LOOKUP":
            return graph.op(name, [constant([0, 0]), x], [like(x, [2, 6, 6, 4])])
        case "GATHER":
            return graph.op(name, [x, constant([0, 2])], [like(x, [1, 2, 6, 4])], "Gather", axis=1)
        case "GATHER_ND":
            return graph.op(name, [x, constant([[0, 2]])], [like(x, [1, 6, 4])])
        case "SPACE_TO_DEPTH":
            return graph.op(name, [x], [like(x, [1, 3, 3, 16])], "SpaceToDepth", blockSize=2)
    y = graph.unary(name, x)
    if graph.types[x] != "float32":
        outputs = {"SOFTMAX": (1 / 32768, 0), "LOG_SOFTMAX": (1 / 16, 127)}
        graph.numbers(y).scale, graph.numbers(y).zeroPoint = ([it] for it in outputs[name])
    return y


KEEPERS = ["BATCH_MATMUL", "CUMSUM", "EMBEDDING_LOOKUP", "GATHER", "GATHER_ND", "SPACE_TO_DEPTH"]


@pytest.mark.parametrize("name", [*KEEPERS, "LOG_SOFTMAX", "SOFTMAX"])
def test_the_records_of_kernels_are_counted(name, heads):
    for dtype in ("float32", "int16" if name == "SOFTMAX" else "int8"):
        main = Model().main
        main.output(with_records(main, name, main.input([1, 6, 6, 4], dtype)))
        heads(main.model.bytes())


def test_the_scratch_of_detection_is_counted(heads):
    main = Model().main
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 5}
    options |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.5}
    options |= dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], 5.0)
    anchors = main.constant(main.rng.uniform(1, 9, (20, 4)), "float32")
    inputs = [main.input([1, 20, 4]), main.input([1, 20, 6]), anchors]
    outputs = [main.tensor(shape) for shape in ([1, 3, 4], [1, 3], [1, 3], [1])]
    main.op("TFLite_Detection_PostProcess", inputs, outputs, custom=flexbuffers.Dumps(options))
    main.output(*outputs)
    heads(main.model.bytes())


def test_a_wasteful_plan_is_replaced(heads, shrink):
    model = unused_tensors()
    model.set_plan([2048 * index for index in range(len(model.main.types))])
    _, apart, _ = heads(model.bytes())
    assert apart == heads(unused_tensors().bytes())[1]
    _, shrunk = shrink(model.bytes())
    assert schema.Model.GetRootAs(shrunk).MetadataLength() == 1
    assert shrink(shrunk)[1] == shrunk


def test_a_plan_for_the_reference_kernels_is_made_safe_for_any(shrink):
    main = Model().main
    main.output(main.conv(main.input([1, 8, 8, 4]), 4))
    _, overlapped = shrink(main.model.bytes(), "--kernels", "reference")
    assert shrink(overlapped, "--kernels", "reference")[1] == overlapped
    answer, _ = shrink(overlapped)
    assert answer["before_bytes"] < answer["after_bytes"] == 2048
    assert "overlaps" in answer["wrote"]


def test_nothing_crosses_an_unknown_operator(shrink):
    main = Model().main
    x = main.input([4, 8])
    wide = main.dense(x, 64)
    main.output(
        main.bulge(main.op("Mystery", [x], [main.like(x)], custom=b"")), main.dense(wide, 1)
    )
    answer, shrunk = shrink(main.model.bytes())
    operators = schema.ModelT.InitFromPackedBuf(shrunk).subgraphs[0].operators
    order = [operator.opcodeIndex for operator in operators]
    assert order[:2] == [0, 1] and order != sorted(order)
    assert answer["unknown_operators"] == ["Mystery"]


def test_models_that_depend_on_addresses_are_left_alone(shrink):
    twice, resized, compiled = (unused_tensors() for _ in range(3))
    twice.main.op("TANH", [0], [0])
    gathered = [0, resized.main.constant([0, 1])]
    resized.main.op("GATHER", gathered, [resized.main.tensor([1, 8])], "Gather")
    compiled.main.op("ethos-u", [0], [compiled.main.like(0)], custom=b"")
    compiled.set_plan([0] * len(compiled.main.types))
    for model, reason in [(twice, "written before"), (resized, "size"), (compiled, "compiled in")]:
        answer, shrunk = shrink(model.bytes())
        assert shrunk == model.bytes() and reason in answer["wrote"]


def test_a_plan_of_a_tflite_model_passes_its_check(tmp_path):
    model, plan = tmp_path / "model.tflite", tmp_path / "plan.json"
    model.write_bytes(control_flow().bytes())
    planned = command("plan", model, "--kernels", "reference", "-o", plan)["ranks"][0]
    checked = command("check", model, "--kernels", "reference", "--plan", plan)["ranks"][0]
    assert checked["arena_bytes"] == planned["arena_bytes"]
    command("check", model, "--plan", plan, status=1)


def test_bad_input_is_named_and_nothing_is_written(tmp_path):
    dangling, endless, open_shape = (control_flow() for _ in range(3))
    dangling.table.subgraphs[1].operators[0].inputs[1] = 99
    endless.table.subgraphs[1].operators[0].builtinOptions.bodySubgraphIndex = 1
    open_shape.main.shape(1)[0] = -1
    cases = [
        (b"", "not a valid TFLite file"),
        (control_flow().bytes()[:5000], "truncated"),
        (dangling.bytes(), "subgraph 1: operator 0: refers to tensor 99"),
        (endless.bytes(), "limit of 64 levels"),
        (open_shape.bytes(), "subgraph 0: tensor 1: shape [-1, 8]"),
    ]
    source = tmp_path / "in.tflite"
    for file, expected in cases:
        source.write_bytes(file)
        error = command("shrink", source, "-o", tmp_path / "out.tflite", status=2)["error"]
        assert error.startswith(str(source)) and expected in error
    assert list(tmp_path.iterdir()) == [source]


def one_operator(name, dtype):
    main = Model().main
    x = main.input([1, 4, 4, 4], dtype)
    if name == "SLICE":
        corners = [main.constant([0] * 4), main.constant([1, 2, 4, 4])]
        main.output(main.op(name, [x, *corners], [main.like(x, [1, 2, 4, 4])]))
    elif "POOL" in name:
        main.output(main.slide(name, x, [2, 2], [1, 1], [1, 1], SAME, 1))
    else:
        main.output(main.binary(name, x, x) if name in [*BINARY, "ADD"] else main.unary(name, x))
    return main.model.bytes()


@pytest.mark.parametrize("name", [*UNARY, "ADD", "DIV", "MAXIMUM", "SLICE", "MAX_POOL_2D", "GELU"])
def test_a_model_is_refused_if_the_interpreter_refuses_it(name, shrink):
    for dtype in ("float32", "int8", "int16", "uint8", "int64"):
        file = one_operator(name, dtype)
        try:
            interpreter = runtime.Interpreter.from_bytes(file, arena_size=1 << 16)
            interpreter.set_input(np.ones([1, 4, 4, 4], dtype), 0)
            interpreter.invoke()
        except RuntimeError:
            error = shrink(file, status=2)[0]["error"]
            assert f"cannot run this model: operator 0 ({name}) of subgraph 0" in error
        else:
            shrink(file)


def test_an_unknown_builtin_and_hybrid_weights_are_named(shrink):
    unknown, hybrid = Model(), Model()
    unknown.main.output(unknown.main.unary("TANH", unknown.main.input([4])))
    unknown.table.operatorCodes[0].builtinCode = 999
    assert (
        "(builtin 999) of subgraph 0 has no kernel" in shrink(unknown.bytes(), status=2)[0]["error"]
    )
    main = hybrid.main
    inputs = [main.input([1, 4]), main.constant(np.ones((4, 4)), "int8")]
    main.output(main.op("FULLY_CONNECTED", inputs, [main.tensor([1, 4])], "FullyConnected"))
    assert "float32 with weights of int8" in shrink(hybrid.bytes(), status=2)[0]["error"]


def test_a_small_model_needs_more_to_load_than_to_run(shrink, capfd):
    main = Model().main
    x = main.input([1, 4])
    for _ in range(30):
        x = main.dense(x, 4)
    main.output(x)
    answer, shrunk = shrink(main.model.bytes(), "--word-size", 64)
    assert run(shrunk, capfd, arena=answer["arena_bytes"]).total < answer["arena_bytes"] * 0.8
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_bytes(shrunk, arena_size=answer["arena_bytes"] - 16)


@pytest.mark.parametrize("widths", [[600, 2], [400, 3, 300, 300, 3], [8, 900, 8, 500]])
def test_the_arena_is_the_least_in_which_wide_layers_prepare(widths, shrink, capfd):
    """Each fetch of a filter copies its zero points, which outweigh an image of one pixel."""
    main = Model().main
    x = main.input([1, 1, 1, 2], "int8")
    for width in widths:
        x = main.conv(x, width, 1)
    main.output(x)
    answer, shrunk = shrink(main.model.bytes(), "--word-size", 64)
    assert run(shrunk, capfd, arena=answer["arena_bytes"]).total < answer["arena_bytes"] * 0.9
    assert is_too_small(shrunk, answer["arena_bytes"] - 16)


def test_kept_inputs_lie_under_nothing(shrink, capfd):
    """A mean has scratch buffers, which the interpreter would put over a dead input."""
    main = Model().main
    x = main.input([1, 6, 6, 4], "int8")
    main.output(with_scratch(main, "MEAN", main.conv(main.conv(x, 4), 4)))
    stock = run(main.model.bytes(), capfd)
    values = main.rng.integers(-100, 100, main.shape(x)).astype("int8")
    for flags in [], ["--keep-inputs"]:
        answer, shrunk = shrink(main.model.bytes(), "--word-size", 64, *flags)
        new = run(shrunk, capfd, arena=answer["arena_bytes"])
        assert (new.outputs, new.total) == (stock.outputs, answer["used_bytes"])
        # A second run sees whatever the first left of the input.
        interpreter, outputs = runtime.Interpreter.from_bytes(shrunk, arena_size=1 << 16), set()
        interpreter.set_input(values, 0)
        for _ in range(2):
            interpreter.invoke()
            outputs.add(interpreter.get_output(0).tobytes())
        assert (len(outputs) == 1) == bool(flags)


def fuzzing_seed():
    """Small weights, so that most damage lands on structure."""
    main = Model().main
    x = main.input([1, 4, 4, 1], "int8")
    y = main.slide("DEPTHWISE_CONV_2D", main.conv(x, 2), [2, 2], [2, 1], [1, 2], SAME, 2)
    y = main.slide("MAX_POOL_2D", y, [2, 2], [1, 1], [1, 1], VALID, 1)
    z = add_filter(main, add_loop(main, main.input([1, 1]))[0])[0]
    spectrum = main.op(
        "SignalRfft", [z], [main.like(z)], custom=flexbuffers.Dumps({"fft_length": 8})
    )
    main.op("ASSIGN_VARIABLE", [main.handle("state"), spectrum], [])
    main.output(with_scratch(main, "MEAN", y), z)
    main.model.set_plan([-1] * sum(len(graph.tensors) for graph in main.model.table.subgraphs))
    return main.model.bytes()


def test_corrupt_files_never_crash(tmp_path, capfd):
    source, statuses = tmp_path / "in.tflite", []
    for file in corruptions(fuzzing_seed(), 600, seed=0):
        source.write_bytes(file)
        answer = in_process(capfd, "shrink", source, "-o", "/dev/null", "--kernels", "reference")
        assert "internal error" not in (answer["error"] or "")
        statuses.append(answer["status"])
    assert set(statuses) == {0, 2}
