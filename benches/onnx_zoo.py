"""Well-known models as ONNX files, with random weights where none can be downloaded."""

import os
import sys
from pathlib import Path

CACHE = Path(os.environ.get("LOWWATER_MODELS", Path.home() / ".cache" / "lowwater" / "onnx"))
IMAGE_SIZES = {
    "resnet50": 224,
    "mobilenet_v2": 224,
    "regnet_y_400mf": 224,
    "efficientnet_b0": 224,
    "densenet121": 224,
    "inception_v3": 299,
    "vit_b_32": 224,
}
MINILM = "Xenova/all-MiniLM-L6-v2"
DOWNLOADS = {
    "minilm": (MINILM, "onnx/model.onnx"),
    "minilm_int8": (MINILM, "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
# A function of `onnx_exports`, and the model that it starts from.
CONVERSIONS = {
    "mobilenet_v2_int8": ("int8", "mobilenet_v2"),
    "regnet_int8": ("int8", "regnet_y_400mf"),
    "minilm_float16": ("float16", "minilm"),
    "merged_decoder": ("merged_decoder", "distilgpt2_decoder"),
}
EXPORTS = ["distilgpt2_decoder", "smollm2", "whisper_encoder", "whisper_decoder", "ssdlite", "unet"]
NAMES = [*IMAGE_SIZES, *DOWNLOADS, *EXPORTS, *CONVERSIONS]


def path_of(name):
    """The model's file, which is made or downloaded on first use."""
    if name in DOWNLOADS:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*DOWNLOADS[name]))
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        import onnx_exports
        import torch

        torch.manual_seed(0)
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        if name in IMAGE_SIZES:
            onnx_exports.classifier(name, IMAGE_SIZES[name], draft)
        elif name in CONVERSIONS:
            function, source = CONVERSIONS[name]
            getattr(onnx_exports, function)(path_of(source), draft)
        else:
            getattr(onnx_exports, name)(draft)
        draft.rename(path)
    return path


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(path_of(name), flush=True)
