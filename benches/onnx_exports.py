"""Makes the kinds of ONNX file that people run: decoders with a cache, detectors, quantised models.

The decoders and Whisper have their published weights, and the others random ones. Each function
writes one file.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
import torchvision
import transformers
from zoo import UNet


def export(model, examples, path, open_axes=None, outputs=None):
    """`examples` are the inputs by name, and `open_axes` the dimensions that may change."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            tuple(examples.values()),
            path,
            dynamo=False,
            opset_version=17,
            input_names=list(examples),
            output_names=outputs,
            dynamic_axes=open_axes,
        )


def settled(model, images):
    """As initialised, activations die away or a head is zero, and any runtime would agree."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
        elif isinstance(module, torch.nn.Linear) and not module.weight.any():
            module.reset_parameters()
    with torch.no_grad():
        model.train()(images)
    return model


def classifier(name, size, path):
    options = {"aux_logits": False, "init_weights": False} if name == "inception_v3" else {}
    images = torch.randn(2, 3, size, size)
    export(settled(torchvision.models.get_model(name, **options), images), {"x": images[:1]}, path)


def unet(path):
    images = torch.randn(2, 3, 64, 64)
    export(settled(UNet(), images), {"x": images[:1]}, path, {"x": {2: "height", 3: "width"}})


def ssdlite(path):
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    images = torch.rand(2, 3, 320, 320)
    settled(torch.nn.Sequential(model.backbone), images)
    with torch.no_grad():
        model.head.train()(list(model.backbone(images).values()))
    export(model, {"x": images[:1]}, path)


class Decoder(torch.nn.Module):
    """A language model whose cache is a flat list of inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
            cache.layers[layer].keys, cache.layers[layer].values = pair
        seen = torch.arange(mask.shape[1])
        is_open = (seen <= seen[mask.shape[1] - tokens.shape[1] :, None]) & (
            mask[:, None, None] > 0
        )
        bias = torch.where(is_open, 0.0, torch.finfo(torch.float32).min)
        logits = self.model(
            tokens, attention_mask=bias, position_ids=positions, past_key_values=cache
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def pretrained(kind, name):
    return kind.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)


def decoder(name, path, past_length=3):
    model = pretrained(transformers.AutoModelForCausalLM, name)
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = 1, heads, past_length, config.hidden_size // config.num_attention_heads
    parts = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in "kv"]
    examples = {
        "input_ids": torch.zeros(1, 2, dtype=torch.int64),
        "attention_mask": torch.ones(1, past_length + 2, dtype=torch.int64),
        "position_ids": torch.arange(2)[None],
    }
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "all"}, "position_ids": {1: "new"}}
    for part in parts:
        examples[f"past.{part}"], axes[f"past.{part}"] = torch.randn(shape), {2: "old"}
    export(Decoder(model), examples, path, axes, ["logits", *(f"present.{p}" for p in parts)])


def distilgpt2_decoder(path):
    decoder("distilbert/distilgpt2", path)


def smollm2(path):
    decoder("HuggingFaceTB/SmolLM2-135M-Instruct", path)


def merged_decoder(source, path):
    """Two branches that share their weights, of which one ignores the cache that it is given."""
    model = onnx.load(source)
    graph, helper = model.graph, onnx.helper
    pasts = [port.name for port in graph.input if port.name.startswith("past.")]

    def branch(prefix, nodes):
        made = {name for node in [*nodes, *graph.node] for name in node.output}
        renamed = [onnx.NodeProto.FromString(n.SerializeToString()) for n in [*nodes, *graph.node]]
        for index, node in enumerate(renamed):
            own = made - set(pasts) if index < len(nodes) else made
            node.input[:] = [prefix + name if name in own else name for name in node.input]
            node.output[:] = [prefix + name for name in node.output]
        outputs = [helper.make_tensor_value_info(prefix + o.name, 1, None) for o in graph.output]
        return helper.make_graph(renamed, prefix, [], outputs)

    emptied = [helper.make_node("Slice", [name, "zero", "zero", "two"], [name]) for name in pasts]
    branches = {"then_branch": branch("cached/", []), "else_branch": branch("first/", emptied)}
    choice = helper.make_node("If", ["use_cache"], [o.name for o in graph.output], **branches)
    del graph.node[:]
    graph.node.append(choice)
    graph.input.append(helper.make_tensor_value_info("use_cache", onnx.TensorProto.BOOL, [1]))
    for name, number in (("zero", 0), ("two", 2)):
        graph.initializer.append(onnx.numpy_helper.from_array(np.int64([number]), name))
    onnx.save(model, path)


class WhisperPart(torch.nn.Module):
    def __init__(self):
        super().__init__()
        kind = transformers.WhisperForConditionalGeneration
        self.whisper = pretrained(kind, "openai/whisper-tiny")

    def forward(self, first, heard=None):
        if heard is None:
            return self.whisper.model.encoder(first).last_hidden_state
        bias = torch.full((first.shape[1], first.shape[1]), -1e9).triu(1)[None, None]
        said = self.whisper.model.decoder(first, bias, heard, use_cache=False)
        return self.whisper.proj_out(said.last_hidden_state)


def whisper_encoder(path):
    export(WhisperPart(), {"x": torch.randn(1, 80, 3000)}, path)


def whisper_decoder(path):
    examples = {"input_ids": torch.zeros(1, 3, dtype=torch.int64), "x": torch.randn(1, 1500, 384)}
    export(WhisperPart(), examples, path, {"input_ids": {1: "tokens"}})


def int8(source, path):
    """Quantised by ONNX Runtime's tool, in its default QDQ form."""
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        left = iter(np.random.default_rng(1).standard_normal((4, 1, 3, 224, 224), np.float32))

        def get_next(self):
            return next(({"x": image} for image in self.left), None)

    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, path, Images())


def float16(source, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)
