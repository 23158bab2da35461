"""Builds small TFLite models, and runs them in TFLite Micro."""

import re
from typing import NamedTuple

import flatbuffers
import numpy as np
from tflite_micro import runtime
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

TYPES = {name.lower(): code for name, code in vars(schema.TensorType).items() if name.isupper()}
SCALES = {"int8": 1 / 32, "uint8": 1 / 32, "int16": 1 / 4096}
SAME, VALID = 0, 1


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    for field, value in fields.items():
        assert hasattr(made, field), field
        setattr(made, field, value)
    return made


class Model:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.table = table("Model", version=3, operatorCodes=[], subgraphs=[], metadata=[])
        self.table.buffers = [table("Buffer")]
        self.main = Subgraph(self)

    def buffer(self, array):
        self.table.buffers.append(table("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        return len(self.table.buffers) - 1

    def set_plan(self, offsets):
        words = np.array([1, len(self.table.subgraphs), len(offsets), *offsets], np.int32)
        entry = table("Metadata", name="OfflineMemoryAllocation", buffer=self.buffer(words))
        self.table.metadata.append(entry)

    def bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.table.Pack(builder), b"TFL3")
        return bytes(builder.Output())


class Subgraph:
    """Tensors are indices. Each method that adds an operator returns its output."""

    def __init__(self, model):
        self.model, self.rng, self.types = model, model.rng, []
        self.index = len(model.table.subgraphs)
        self.table = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        model.table.subgraphs.append(self.table)

    def shape(self, tensor):
        return self.table.tensors[tensor].shape

    def tensor(self, shape, dtype="float32", scale=None, **fields):
        made = table("Tensor", shape=[int(size) for size in shape], type=TYPES[dtype], **fields)
        if scale := scale or SCALES.get(dtype):
            made.quantization = table("QuantizationParameters", scale=[scale], zeroPoint=[0])
        self.table.tensors.append(made)
        self.types.append(dtype)
        return len(self.types) - 1

    def like(self, tensor, shape=None):
        made = self.tensor(self.shape(tensor) if shape is None else shape, self.types[tensor])
        if self.types[tensor] == "int8":
            self.numbers(made).zeroPoint = self.numbers(tensor).zeroPoint
        return made

    def numbers(self, tensor):
        return self.table.tensors[tensor].quantization

    def input(self, shape, dtype="float32"):
        self.table.inputs.append(self.tensor(shape, dtype))
        return self.table.inputs[-1]

    def output(self, *tensors):
        self.table.outputs.extend(tensors)

    def constant(self, values, dtype="int32", scale=None):
        array = np.asarray(values, dtype)
        return self.tensor(array.shape, dtype, scale, buffer=self.model.buffer(array))

    def op(self, name, inputs, outputs, options=None, custom=None, **fields):
        code = getattr(schema.BuiltinOperator, "CUSTOM" if custom is not None else name)
        codes = self.model.table.operatorCodes
        codes.append(table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
        operator = table("Operator", opcodeIndex=len(codes) - 1, inputs=inputs, outputs=outputs)
        if custom is not None:
            codes[-1].customCode, operator.customOptions = name, list(custom)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = table(f"{options}Options", **fields)
        self.table.operators.append(operator)
        return outputs[0] if outputs else None

    def weights(self, x, shape, fan_in, units, axis=None):
        """A filter and a bias that keep the output about as large as the input.

        An int8 filter has a scale for each channel along `axis`.
        """
        values, dtype = self.rng.uniform(-1, 1, shape), self.types[x]
        gain, offsets = 1.7 / fan_in**0.5, self.rng.uniform(-1, 1, units)
        if dtype == "float32":
            return [self.constant(values * gain, dtype), self.constant(offsets, dtype)]
        bias_type = "int32" if dtype == "int8" else "int64"
        bias = self.constant(offsets * 2000, bias_type, SCALES[dtype] * gain / 127)
        weights = self.constant(values * 127, "int8", gain / 127)
        if axis is not None and dtype == "int8":
            factors = self.rng.uniform(0.5, 1.5, units)
            for numbers, along in (self.numbers(weights), axis), (self.numbers(bias), 0):
                numbers.scale, numbers.zeroPoint = numbers.scale[0] * factors, [0] * units
                numbers.quantizedDimension = along
        return [weights, bias]

    def dense(self, x, units):
        *outer, depth = self.shape(x)
        inputs = [x, *self.weights(x, [units, depth], depth, units, self.rng.choice([0, None]))]
        y = self.like(x, [*outer, units])
        return self.op("FULLY_CONNECTED", inputs, [y], "FullyConnected", keepNumDims=True)

    def unary(self, name, x):
        options = {
            "SOFTMAX": ("Softmax", {"beta": 1.0}),
            "LEAKY_RELU": ("LeakyRelu", {"alpha": 0.5}),
        }
        kind, fields = options.get(name, (None, {}))
        return self.op(name, [x], [self.like(x)], kind, **fields)

    def binary(self, name, x, y):
        options = name.title() if name in ("ADD", "SUB", "MUL") else None
        shape = np.broadcast_shapes(self.shape(x), self.shape(y))
        return self.op(name, [x, y], [self.like(x, shape)], options)

    def slide(self, name, x, kernel, stride, dilation, padding, factor):
        """A convolution to `factor` channels, a depthwise one to that many times, or a pool."""
        batch, *image, depth = self.shape(x)
        reach = (np.array(kernel) - 1) * dilation + 1
        starts = np.array(image) - (0 if padding == SAME else reach - 1)
        fields = {"padding": padding, "strideH": stride[0], "strideW": stride[1]}
        dilated = fields | {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
        taps = np.prod(kernel)
        if name == "CONV_2D":
            units, options, fields = factor, "Conv2D", dilated
            weights = self.weights(x, [units, *kernel, depth], taps * depth, units, 0)
        elif name == "DEPTHWISE_CONV_2D":
            units, options = depth * factor, "DepthwiseConv2D"
            weights = self.weights(x, [1, *kernel, units], taps, units, 3)
            fields = dilated | {"depthMultiplier": factor}
        else:
            units, options, weights = depth, "Pool2D", []
            fields |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
        y = self.like(x, [batch, *-(-starts // stride), units])
        if weights and self.types[x] == "int8":
            self.numbers(y).zeroPoint = [self.rng.integers(-20, 20)]
        return self.op(name, [x, *weights], [y], options, **fields)

    def conv(self, x, channels, size=3):
        return self.slide("CONV_2D", x, [size, size], [1, 1], [1, 1], SAME, channels)

    def bulge(self, x):
        """Two branches, each wide in the middle, in the order that holds the most."""
        depth = self.shape(x)[-1]
        left, right = self.dense(x, 8 * depth), self.dense(x, 6 * depth)
        return self.binary("ADD", self.dense(left, depth), self.dense(right, depth))

    def handle(self, name):
        return self.op(
            "VAR_HANDLE", [], [self.tensor([], "resource")], "VarHandle", sharedName=name
        )


class Run(NamedTuple):
    head: int
    total: int
    # The bytes of every output of every invocation.
    outputs: list[bytes]


def run(file, capfd, invocations=4, arena=1 << 22):
    interpreter = runtime.Interpreter.from_bytes(file, arena_size=arena)
    main = schema.Model.GetRootAs(file).Subgraphs(0)
    rng, outputs = np.random.default_rng(1), []
    for invocation in range(invocations):
        for index in range(main.InputsLength()):
            details = interpreter.get_input_details(index)
            shape, dtype = details["shape"], np.dtype(details["dtype"])
            if dtype.kind in "iu":
                values = rng.integers(-100, 100, shape) * (1 if dtype.itemsize == 1 else 100)
            elif dtype.kind == "b":
                values = np.full(shape, invocation % 2)
            else:
                values = rng.normal(size=shape)
            interpreter.set_input(values.astype(dtype), index)
        interpreter.invoke()
        outputs += [interpreter.get_output(i).tobytes() for i in range(main.OutputsLength())]
    capfd.readouterr()
    interpreter.print_allocations()
    report = capfd.readouterr().err
    head, total = (int(re.search(rf"{part} (\d+) bytes", report)[1]) for part in ("head", "total"))
    return Run(head, total, outputs)
