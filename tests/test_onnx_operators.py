"""Shape inference and folding, on the node cases of the `onnx` package."""

import json
import warnings

import numpy as np
import onnx
import pytest
from command_line import corruptions, in_process
from onnx import helper, numpy_helper, parser
from onnx.backend.test.case.node import collect_testcases

# `Same` needs equal types and shapes. `SameIntegers` also fails on a wrongly folded value, and
# falls back on its declared shape where nothing was folded.
JUDGES = parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]> empty () => () {}
    <domain: "judge", opset_import: ["": 18]>
    Same (found, expected) => (both) {
        front = Constant<value_ints = [0]>()
        a = Unsqueeze(found, front)
        b = Unsqueeze(expected, front)
        both = Concat<axis = 0>(a, b)
    }
    <domain: "judge", opset_import: ["": 18, "judge": 1]>
    SameIntegers (found, expected) => (verdict) <int64[1] verdict> {
        both = judge.Same(found, expected)
        equal = Equal(found, expected)
        ones = Cast<to = 7>(equal)
        least = ReduceMin<keepdims = 0>(ones)
        one = Constant<value_ints = [1]>()
        size = Reshape(least, one)
        verdict = Reshape<allowzero = 1>(one, size)
    }
""").functions

EXACT_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)


def as_tensors(values):
    """`None` unless all are numeric tensors."""
    arrays = (np.ndarray, np.generic)
    tensors = [
        numpy_helper.from_array(np.asarray(v)) if isinstance(v, arrays) else v for v in values
    ]
    is_numeric = all(isinstance(t, onnx.TensorProto) and t.data_type != t.STRING for t in tensors)
    return tensors if is_numeric else None


def self_checking(original, inputs, outputs):
    """The model with constant inputs, no declared shapes, and a judge on each output."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    del graph.value_info[:]
    for declared, tensor in zip(graph.input, inputs, strict=True):
        graph.initializer.append(tensor)
        graph.initializer[-1].name = declared.name
    for declared, tensor in zip(graph.output, outputs, strict=True):
        declared.ClearField("type")
        graph.initializer.append(tensor)
        graph.initializer[-1].name = expected = f"expected {declared.name}"
        judge = "SameIntegers" if tensor.data_type in EXACT_TYPES else "Same"
        graph.node.append(helper.make_node(judge, [declared.name, expected], [], domain="judge"))
    model.functions.extend(JUDGES)
    model.opset_import.append(helper.make_opsetid("judge", 1))
    return model.SerializeToString()


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    found = {case.name: (case.model, *map(as_tensors, case.data_sets[0])) for case in collected}
    return {name: case for name, case in found.items() if None not in case}


@pytest.fixture
def refusal(tmp_path, capfd):
    plan = tmp_path / "plan.json"
    ranks = [{"schedule": [], "peak_bytes": 0}]
    plan.write_text(json.dumps({"format": "lowwater-plan", "version": 1, "ranks": ranks}))

    def refusal(file):
        """Why the model does not load, if it does not. An empty plan saves the search."""
        (tmp_path / "case.onnx").write_bytes(file)
        answer = in_process(capfd, "check", tmp_path / "case.onnx", "--plan", plan)
        return answer["error"] if answer["status"] == 2 else None

    return refusal


def test_every_inferred_type_and_folded_integer_is_right(cases, refusal):
    refusals = {name: refusal(self_checking(*case)) for name, case in cases.items()}
    refused = {name: error for name, error in refusals.items() if error}
    gaps = ("declares no shape", "no size is given", "is not known")
    assert {name: e for name, e in refused.items() if not any(gap in e for gap in gaps)} == {}
    assert len(refused) < 0.1 * len(cases)


def test_the_judges_catch_a_wrong_result(cases, refusal):
    model, inputs, [shape] = cases["test_shape"]
    right = numpy_helper.to_array(shape)
    for wrong in (right + 1, right[1:], right.astype(np.int32)):
        assert refusal(self_checking(model, inputs, as_tensors([wrong])))


def test_corrupt_operators_never_crash(cases, refusal):
    by_operator = {
        case[0].graph.node[0].op_type: case
        for case in cases.values()
        if len(case[0].graph.node) == 1
    }
    verdicts = set()
    for seed, (model, inputs, _) in enumerate(by_operator.values()):
        small = onnx.ModelProto()
        small.CopyFrom(model)
        for declared, tensor in zip(model.graph.input, inputs, strict=True):
            if tensor.ByteSize() < 100:
                small.graph.initializer.append(tensor)
                small.graph.initializer[-1].name = declared.name
        verdicts |= {
            refusal(file) is None for file in corruptions(small.SerializeToString(), 15, seed)
        }
    assert verdicts == {True, False}
