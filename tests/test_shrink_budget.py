"""`lowwater shrink --budget`, judged by the unmodified TFLite Micro interpreter."""

import numpy as np
import pytest
from command_line import corruptions, in_process
from needs import shared
from shrinking import shrinker
from tflite_models import SAME, VALID, Model, run, schema, table

shrink = pytest.fixture(shrinker, name="shrink")

MOBILENET = "tflite-large/tf2_mobilenet_v2_1.0_224_ptq"
VWW = "tflite/mlperf-tiny/vww_96_int8"
# The arenas that tiling only the first layers, in one grid, gives.
ONE_GRID = {
    MOBILENET: 687_776,
    VWW: 85_120,
    "tflite/tflite-micro/person_detect": 71_312,
    "tflite/mlperf-tiny/pretrainedResnet_quant": 44_288,
}


@pytest.fixture
def fit(shrink, capfd):
    """Shrinks for the host, and runs the result in just the arena that was reported."""
    stock = {}

    def fit(file, budget, *flags):
        answer, shrunk = shrink(file, "--budget", budget, "--word-size", 64, *flags)
        if file not in stock:
            stock[file] = run(file, capfd, invocations=1)
        new = run(shrunk, capfd, invocations=1, arena=answer["arena_bytes"])
        assert new.outputs == stock[file].outputs, answer["regions"]
        assert new.total == answer["used_bytes"] <= stock[file].total
        assert budget == "min" or answer["arena_bytes"] <= budget
        assert answer["added_flash_bytes"] == len(shrunk) - len(file)
        assert set(answer["added_operators"]) == kinds(shrunk) - kinds(file)
        return answer, shrunk

    return fit


def kinds(file):
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    model = schema.Model.GetRootAs(file)
    main = model.Subgraphs(0)
    codes = (
        model.OperatorCodes(main.Operators(i).OpcodeIndex()) for i in range(main.OperatorsLength())
    )
    return {names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())] for code in codes}


@pytest.mark.parametrize("name", ONE_GRID)
def test_the_least_arena_of_real_models(name, fit):
    answer, _ = fit(shared(f"{name}.tflite").read_bytes(), "min")
    assert answer["arena_bytes"] < ONE_GRID[name]


@pytest.mark.parametrize(("name", "budget"), [(MOBILENET, 600_000), (VWW, 80_000)])
def test_budgets_of_real_models(name, budget, fit):
    answer, _ = fit(shared(f"{name}.tflite").read_bytes(), budget)
    assert answer["added_multiplications"] <= 0.15


def window(graph, x, name, factor=1, keeps_size=False):
    rng, image = graph.rng, np.array(graph.shape(x)[1:3])
    kernel = np.minimum(rng.integers(1, 5, 2), image)
    stride = np.ones(2, int) if keeps_size else np.where(image > 8, rng.choice([1, 1, 2, 3], 2), 1)
    dilation = rng.choice([1, 1, 2], 2) if "CONV" in name else np.ones(2, int)
    fits = all((kernel - 1) * dilation < image) and not keeps_size
    padding = rng.choice([SAME, VALID]) if fits else SAME
    return graph.slide(name, x, kernel, stride, dilation, padding, factor)


def reshape(graph, x, shape):
    return graph.op("RESHAPE", [x, graph.constant(shape)], [graph.like(x, shape)])


def random_block(graph, x):
    rng, shape = graph.rng, np.array(graph.shape(x))
    match rng.integers(11):
        case 0 | 1:
            return window(graph, x, "DEPTHWISE_CONV_2D", 2 if shape[3] < 16 else 1)
        case 2:
            return window(graph, x, rng.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"]))
        case 3:
            return window(graph, graph.conv(x, 4, 1), "CONV_2D", rng.integers(12, 40))
        case 4 | 5:
            inner = window(graph, x, "DEPTHWISE_CONV_2D", keeps_size=True)
            return graph.binary(rng.choice(["ADD", "SUB"]), *rng.permutation([x, inner]))
        case 6:
            pads = rng.integers(0, 3, (4, 2)) * [[0], [shape[1] > 1], [1], [0]]
            return graph.op("PAD", [x, graph.constant(pads)], [graph.like(x, shape + pads.sum(1))])
        case 7:
            values = rng.integers(1, 40, shape[rng.integers(2, 4) :])
            return graph.binary("MUL", x, graph.constant(values, graph.types[x]))
        case 8:
            both = [x, graph.slide("MAX_POOL_2D", x, [3, 3], [1, 1], [1, 1], SAME, 1)]
            joined = graph.like(x, shape * [1, 1, 1, 2])
            return graph.conv(
                graph.op("CONCATENATION", both, [joined], "Concatenation", axis=-1), 16, 1
            )
        case 9 if shape[1] == 1:
            # A converter wraps each 1-D convolution in reshapes.
            series = graph.dense(reshape(graph, x, shape[[0, 2, 3]]), shape[3])
            return reshape(graph, series, shape)
        case 9:
            swapped = graph.like(x, shape[[0, 2, 1, 3]])
            return graph.op("TRANSPOSE", [x, graph.constant([0, 2, 1, 3])], [swapped])
        case _:
            return graph.unary("LEAKY_RELU", x)


def random_model(seed, dtype):
    """Narrow at both ends and wide between, in two dimensions or along time."""
    graph = Model(seed).main
    rng = graph.rng
    image = [1, rng.integers(500, 900)] if seed % 4 == 0 else rng.integers(21, 42, 2)
    x = graph.input([1 + (seed % 7 == 6), *image, rng.integers(1, 4)], dtype)
    x = window(graph, x, "CONV_2D", rng.integers(16, 48), keeps_size=seed % 2)
    for _ in range(rng.integers(1, 5)):
        x = random_block(graph, x)
    if seed % 5 == 0:
        mean = graph.like(x, np.array(graph.shape(x))[[0, 3]])
        graph.output(graph.op("MEAN", [x, graph.constant([1, 2])], [mean], "Reducer"))
    else:
        graph.output(window(graph, x, "CONV_2D", 2))
    return graph.model.bytes()


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_tiled_random_models_give_the_same_bits(dtype, fit):
    grids = []
    for seed in range(24):
        file, kernels = random_model(seed, dtype), "reference" if seed % 3 == 2 else "any"
        least, _ = fit(file, "min", "--kernels", kernels)
        looser = (3 * least["arena_bytes"] + least["before_arena_bytes"]) // 4
        answer, _ = fit(file, looser, "--kernels", kernels)
        assert answer["added_work"] <= least["added_work"]
        grids += [region["grid"] for region in least["regions"] + answer["regions"]]
    assert len(grids) >= 36
    assert all(any(grid[axis] > 1 for grid in grids if len(grid) == 4) for axis in (1, 2, 3))


def bottleneck(dtype="int8"):
    graph = Model().main
    x = graph.input([1, 40, 40, 2], dtype)
    if dtype == "uint8":
        x = graph.op("QUANTIZE", [x], [graph.tensor(graph.shape(x), "int8")])
    wide = graph.slide("DEPTHWISE_CONV_2D", graph.conv(x, 32), [3, 3], [1, 1], [1, 1], SAME, 1)
    graph.table.tensors[wide].name = "wide"
    graph.output(graph.conv(wide, 2, 1))
    return graph.model


def test_uint8_inputs_stay_whole(fit):
    answer, _ = fit(bottleneck("uint8").bytes(), 50_000)
    assert answer["regions"][0]["operators"] == [1, 2, 3]


def test_a_budget_that_needs_no_tiles_adds_none(fit):
    file = bottleneck().bytes()
    answer, shrunk = fit(file, 120_000)
    assert shrunk == file and answer["added_work"] == 0


def test_a_missed_budget_gives_the_least_that_works(shrink):
    file = bottleneck().bytes()
    missed, _ = shrink(file, "--budget", "1kB", status=1)
    least = missed["least_bytes"]
    assert f"least that works is {least} bytes" in missed["error"] and "tensor" in missed["error"]
    assert shrink(file, "--budget", least)[0]["arena_bytes"] <= least
    assert shrink(file, "--budget", "min")[0]["arena_bytes"] == least


def test_each_budget_of_a_sweep_fits(shrink, fit, tmp_path):
    file, page = bottleneck().bytes(), tmp_path / "page.html"
    answer, _ = shrink(file, "--sweep", "--word-size", 64, "--budget", "50%", "--report", page)
    budgets, costs = (
        [point[key] for point in answer["sweep"]] for key in ("budget_bytes", "added_cost")
    )
    assert len(budgets) > 3 and budgets == sorted(budgets) and costs == sorted(costs, reverse=True)
    assert (budgets[-1], costs[-1]) == (answer["before_arena_bytes"], 0)
    for budget in budgets:
        fit(file, budget)
        assert str(budget) in page.read_text()


def test_split_weights_are_moved_and_the_rest_of_the_file_stays(fit):
    model = Model()
    main = model.main
    wide = main.conv(main.input([1, 8, 8, 128]), 1024, 1)
    main.output(main.slide("AVERAGE_POOL_2D", wide, [8, 8], [1, 1], [1, 1], VALID, 1))
    ends = [
        [table("TensorMap", name="end", tensorIndex=at[0])]
        for at in (main.table.inputs, main.table.outputs)
    ]
    model.table.signatureDefs = [
        table("SignatureDef", inputs=ends[0], outputs=ends[1], signatureKey="k")
    ]
    model.table.metadata.append(table("Metadata", name="notes", buffer=model.buffer(np.arange(9))))
    answer, shrunk = fit(model.bytes(), 150_000)
    assert answer["regions"][0]["grid"][3] > 1
    assert answer["added_flash_bytes"] < 0.02 * len(shrunk)
    new = schema.ModelT.InitFromPackedBuf(shrunk)
    signature, notes = new.signatureDefs[0], new.metadata[0]
    assert [signature.inputs[0].tensorIndex] == list(new.subgraphs[0].inputs)
    assert [signature.outputs[0].tensorIndex] == list(new.subgraphs[0].outputs)
    assert (notes.name, new.buffers[notes.buffer].data.tobytes()) == (
        b"notes",
        np.arange(9).tobytes(),
    )


@pytest.mark.parametrize("kernels", ["cmsis-nn", "esp-nn"])
def test_a_plan_for_a_library_is_right_with_the_reference_kernels(kernels, shrink, capfd):
    for seed in range(6):
        file = random_model(seed, "int8")
        _, shrunk = shrink(file, "--budget", "min", "--kernels", kernels)
        assert run(shrunk, capfd, 1).outputs == run(file, capfd, 1).outputs


def test_scratch_buffers_are_those_of_the_core(shrink):
    """The sizes are what each library's own function returns for this depthwise convolution."""
    main = Model().main
    x = main.input([1, 10, 10, 16], "int8")
    main.output(main.slide("DEPTHWISE_CONV_2D", x, [5, 5], [1, 1], [1, 1], SAME, 1))
    file = main.model.bytes()
    scratch = {"cortex-m0": 0, "cortex-m4": 800, "cortex-m55": 12_400, "esp32-s3": 4_032}
    for core, expected in scratch.items():
        answer, _ = shrink(file, "--core", core)
        assert set(answer["by_kernels"]) == {"reference", core}
        assert answer["used_bytes"] - answer["tail_bytes"] == 2 * 1600 + expected
    assert (
        "not for that core"
        in shrink(file, "--core", "esp32", "--kernels", "cmsis-nn", status=2)[0]["error"]
    )


def test_a_core_is_known_by_its_own_name(shrink):
    file = bottleneck().bytes()
    for name, kind in {
        "ESP32-C3": "esp32",
        "esp32s3": "esp32-s3",
        "cortex-m0+": "cortex-m0",
    }.items():
        assert set(shrink(file, "--core", name)[0]["by_kernels"]) == {"reference", kind}


def test_kept_inputs_are_tiled_too(fit):
    answer, _ = fit(bottleneck().bytes(), 50_000, "--keep-inputs")
    assert answer["regions"] and answer["variable_bytes"] == 40 * 40 * 2


def test_corrupt_files_never_crash_the_search(tmp_path, capfd):
    main = Model(3).main
    x = main.conv(main.input([1, 24, 24, 1], "int8"), 12, 1)
    pads = main.constant([[0, 0], [1, 1], [1, 1], [0, 0]])
    x = main.op("PAD", [x, pads], [main.like(x, [1, 26, 26, 12])])
    x = main.slide("MAX_POOL_2D", main.binary("ADD", x, x), [2, 2], [2, 2], [1, 1], SAME, 1)
    main.output(main.dense(reshape(main, x, [1, 169, 12]), 1))
    source, tiled = tmp_path / "in.tflite", 0
    for file in corruptions(main.model.bytes(), 300, seed=0):
        source.write_bytes(file)
        answer = in_process(capfd, "shrink", source, "-o", "/dev/null", "--budget", "min")
        assert "internal error" not in (answer["error"] or "")
        tiled += bool(answer.get("regions"))
    assert tiled > 30
