"""Input just past each limit of docs/formats.md is refused by name, in little time and memory."""

import json
import sys

import numpy as np
import pytest
from command_line import command
from onnx import TensorProto, helper, parser
from process import run
from tflite_models import Model

CPU_SECONDS = 20
MIB = 1536
HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
COLUMNS = "id,lower,upper,size"


def graph(tensors=(), ops=(), **fields):
    whole = {"format": "lowwater-graph", "version": 1, "tensors": tensors, "ops": ops}
    return json.dumps(whole | fields)


def op(name="a", **fields):
    return {"name": name, "reads": [], "writes": [], **fields}


def halves(**fields):
    """Two operators that pass 2^62 together."""
    [(field, half)] = fields.items()
    return graph(ops=[op("a", **{field: half}), op("b", **{field: half + 1})])


def onnx(text):
    return parser.parse_model(HEADER + text).SerializeToString()


def identity(shape):
    return onnx(f"g (float[{shape}] x) => (y) {{ y = Relu(x) }}")


def functions(depth, innermost, calls=2):
    """Each of `depth` functions calls the one before, once or twice."""
    head = '<domain: "local", opset_import: ["": 18, "local": 1]> f{} (x) => (y) {{ {} }}'
    body = "t = local.f{0}(x) y = local.f{0}(t)" if calls == 2 else "y = local.f{0}(x)"
    bodies = [innermost, *(body.format(level) for level in range(depth - 1))]
    main = f"g (float[1] x) => (y) {{ y = local.f{depth - 1}(x) }}"
    return onnx(main + "".join(head.format(*pair) for pair in enumerate(bodies)))


def nested_messages(depth):
    """The fields graph, node, attribute and graph again, which protobuf itself would refuse."""

    def field(number, content):
        # A length may be padded to a fixed width.
        return bytes([number << 3 | 2, len(content) & 127 | 128, len(content) >> 7]) + content

    inner = b""
    for _ in range(depth // 3 + 1):
        inner = field(1, field(5, field(6, inner)))
    return field(7, inner)


def many_nodes():
    """A thousand and one calls of a function of a thousand nodes."""
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    empty = helper.make_function("local", "e", [], [], [], opsets)
    calls = [helper.make_node("e", [], [], domain="local")] * 999
    inner = helper.make_function("local", "f", [], [], calls, opsets)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    main = helper.make_graph([helper.make_node("f", [], [], domain="local")] * 1001, "g", [x], [x])
    model = helper.make_model(main, functions=[empty, inner], opset_imports=opsets)
    return model.SerializeToString()


def tflite(build):
    model = Model()
    build(model.main)
    return model.bytes()


def many_tensors(main):
    main.table.tensors += [main.table.tensors[main.tensor([1])]] * 49_999


def many_operands(main):
    main.op("ADD_N", np.full(1_000_000, main.input([1]), np.int32), [main.tensor([1])])


def large_arena(main):
    main.output(*(main.unary("RELU", main.input([1 << 28])) for _ in range(3)))


def calls(depth, branches, operands=1):
    """Each subgraph runs the next `branches` times, and the last has one wide operator."""

    def build(subgraph):
        for _ in range(depth):
            callee = type(subgraph)(subgraph.model)
            for _ in range(branches):
                subgraph.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=callee.index)
            subgraph = callee
        subgraph.op("ADD_N", [subgraph.input([1])] * operands, [subgraph.tensor([1])])

    return tflite(build)


def npy_header(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header


def case(line, make, words):
    """The input is named by the last word of `line`. A number makes a file of that many zeros."""
    return pytest.param(line, make, words, id=f"{line[:30]}-{words}")


POOLS = "".join(f"--pool p{index} " for index in range(257))
RUN = "run -o out"
SHRINK = "shrink -o out m.tflite"
CASES = [
    *(
        case(f"{line} large", lambda: (4 << 30) + 1, "limit of 4 GiB")
        for line in ("plan", "pack", "explain", "plan g.json --backends")
    ),
    case("plan g.json --budget 18446744073709551616 g.json", graph, "overflows 64 bits"),
    case("pack --capacity 16EiB t.csv", lambda: COLUMNS, "overflows 64 bits"),
    case("plan g.json", lambda: graph(ops=[{}] * 1_000_001), "more than 1000000 operators"),
    case("plan g.json", lambda: halves(workspace=2**61), f"bytes overflow the limit of {2**62}"),
    case("plan g.json", lambda: halves(cost=2**61), f"costs overflow the limit of {2**62}"),
    case("plan g.json", lambda: halves(flops=2**61), f"FLOPs overflow the limit of {2**62}"),
    case("plan g.json", lambda: graph([{"name": "a", "bytes": 2**64}]), "tensors[0].bytes"),
    case("plan g.json", lambda: graph([{"name": "a", "bytes": 2**60 + 1}]), "2^60"),
    case("plan g.json", lambda: graph(ops=[op(phase=2**32)]), "ops[0].phase"),
    case("plan g.json", lambda: graph(ops=[op("a" * 65_537)]), "limit of 65536 bytes"),
    case("plan g.json", lambda: graph(pools=[{"name": "a" * 257}]), "limit of 256 bytes"),
    case(
        "plan g.json",
        lambda: graph(pools=[{"name": str(index)} for index in range(257)]),
        "more than 256 pools",
    ),
    case("plan g.json", lambda: graph(far={"link_cost_per_mib": 2**48 + 1}), str(2**48)),
    case("pack t.csv", lambda: f"{COLUMNS}\n" + "a,0,1,1\n" * 1_000_001, "1000000 buffers"),
    case("pack t.csv", lambda: f"{COLUMNS}\na,0,1,{2**60}\n", "2^60"),
    case("pack t.csv", lambda: COLUMNS + ",x" * 997, "1000 columns"),
    case("pack t.csv", lambda: "title\n" * 51 + COLUMNS, "first 51 rows"),
    case(f"pack {POOLS} t.csv", lambda: COLUMNS, "256 pools"),
    case("plan m.onnx", many_nodes, "more than 1000000 nodes"),
    case("plan m.onnx", lambda: functions(49, "y = Relu(x)", calls=1), "limit of 48"),
    case("plan m.onnx", lambda: nested_messages(100), "limit of 100"),
    case(
        "plan m.onnx",
        lambda: functions(18, f'y = Relu<note = "{"a" * 100_000}">(x)'),
        "limit of 256 MiB",
    ),
    case(
        "plan m.onnx",
        lambda: functions(18, f"{'a' * 100_000} = Relu(x) y = Relu(x)"),
        "with functions inlined",
    ),
    case("plan m.onnx", lambda: identity(", ".join("1" * 33)), "limit of 32"),
    case("plan m.onnx", lambda: identity(2**48 + 1), "limit of 2^48"),
    case(f"plan --dim n={2**64 - 1} m.onnx", lambda: identity("n"), "limit of 2^48"),
    case(
        "plan m.onnx",
        lambda: onnx("g (float[4097] x) => (x) { parts = SplitToSequence(x) }"),
        "limit of 4096",
    ),
    case(
        "plan m.onnx",
        lambda: onnx(
            "g (float[1, 1, 1] x) => (y) {"
            f"y = MaxPool<kernel_shape = [1], strides = [{2**31 + 1}]>(x) }}"
        ),
        "2^31",
    ),
    case(
        f"{RUN} --threads 1025 m.onnx",
        lambda: onnx("g () => (y) { y = Constant<value_float = 1.0>() }"),
        "the most is 1024",
    ),
    case(
        f"{RUN} m.onnx",
        lambda: onnx(
            f"g () => (y) {{ size = Constant<value_ints = [{2**40}]>() one = "
            "Constant<value_float = 1.0>() y = Expand(one, size) }"
        ),
        f"reserve {2**42} bytes",
    ),
    case(SHRINK, lambda: (2 << 30) + 1, "limit of 2 GiB"),
    case(SHRINK, lambda: tflite(many_tensors), "limit of 50000 tensors"),
    case(SHRINK, lambda: tflite(many_operands), "limit of 1000000 operands"),
    case(SHRINK, lambda: tflite(lambda main: main.input([1] * 17)), "rank 16"),
    case(SHRINK, lambda: tflite(lambda main: main.input([1 << 29])), "or 2 GiB"),
    case(SHRINK, lambda: tflite(large_arena), "arena passes the limit of 2 GiB"),
    case(SHRINK, lambda: calls(65, 1), "limit of 64 levels"),
    case(SHRINK, lambda: calls(19, 2), "limit of 1000000 operator runs"),
    case(SHRINK, lambda: calls(17, 2, 20_000), "limit of 20000000 operands"),
    case("mst p.npy", lambda: npy_header((2_000_000_001, 2)), "the limit is 2000000000"),
    case("cluster p.npy", lambda: npy_header((2**64 - 1, 1)), "the limit is 2000000000"),
    case("mst -k 4 p.csv", lambda: "x\n0.5\n1.5\n3.5\n", "number of points, 3"),
]


@pytest.mark.parametrize(("line", "make", "words"), CASES)
def test_the_command_refuses(line, make, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "g.json").write_text(graph())
    content = make()
    with open(line.split()[-1], "wb") as file:
        if isinstance(content, int):
            file.truncate(content)
        else:
            file.write(content.encode() if isinstance(content, str) else content)
    result = run(sys.executable, "-m", "lowwater", *line.split(), cpu_seconds=CPU_SECONDS, mib=MIB)
    assert (result.status, result.stdout) == (2, ""), result.stderr
    assert words in result.stderr
    assert len(result.stderr) < 1000
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("Session('m.onnx', dims={'n': 1}, threads=1025)", "the most is 1024"),
        ("Session('m.onnx', dims={'n': 2**48 + 1})", "limit of 2^48"),
        ("Session('m.onnx', dims={'n': 1}, budget='16EiB')", "overflows 64 bits"),
        ("cluster.mst([[0.0], [1.0]], k=3)", "number of points, 2"),
    ],
)
def test_python_raises(call, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    (tmp_path / "m.onnx").write_bytes(identity("n"))
    script = f"from lowwater import Session, cluster\n{call}"
    result = run(sys.executable, "-c", script, cpu_seconds=CPU_SECONDS, mib=MIB)
    assert result.status == 1
    assert words in result.stderr.splitlines()[-1]


def test_a_stored_graph_past_the_limits_of_planning_is_still_checked(tmp_path):
    name, pools = "a" * 65_537, [{"name": str(index) * 257} for index in range(257)]
    plan = {
        "format": "lowwater-plan",
        "version": 1,
        "ranks": [{"schedule": [name], "peak_bytes": 0}],
    }
    (tmp_path / "g.json").write_text(graph(ops=[op(name)], pools=pools))
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert command("check", tmp_path / "g.json", "--plan", tmp_path / "plan.json")["ok"]
