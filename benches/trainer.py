"""Fine-tunes a pretrained model with TRL's `SFTTrainer`, as it comes and then in half of that peak.

Usage: trainer.py [MODEL]
"""

import os
import sys
import tempfile
import time
from pydoc_data.topics import topics

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
import trl
from datasets import Dataset
from meter import peak_bytes

import lowwater

STEPS, TOKENS = 6, 1024


def train(name: str, budget: int | None) -> tuple[int, list[float], float]:
    """The highest peak of any step, the losses, and the mean seconds of the later steps."""
    peaks, seconds = [], []

    class Measured(trl.SFTTrainer):
        def training_step(self, model, *args, **kwargs):
            for weight in model.parameters():
                weight.grad = torch.zeros_like(weight)
            step, losses, start = super().training_step, [], time.perf_counter()
            peaks.append(peak_bytes(lambda: losses.append(step(model, *args, **kwargs))))
            seconds.append(time.perf_counter() - start)
            return losses[0]

    # Python's own language reference, which every installation has.
    texts = Dataset.from_dict({"text": [text for text in topics.values() if len(text) > 3000]})
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            max_steps=STEPS,
            max_length=TOKENS,
            per_device_train_batch_size=1,
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Measured(model, settings, train_dataset=texts)
        trainer.remove_callback(transformers.PrinterCallback)
        if budget is not None:
            lowwater.fit(trainer, budget)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return max(peaks), losses, sum(seconds[1:]) / len(seconds[1:])


def show(label: str, peak: int, losses: list[float], seconds: float) -> None:
    curve = " ".join(f"{loss:.5f}" for loss in losses)
    print(f"{label:24} {peak / 2**20:7.1f} MiB {seconds:6.1f} s a step; losses {curve}", flush=True)


if __name__ == "__main__":
    model_name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = train(model_name, None)
    show("its own checkpointing", *theirs)
    show("lowwater.fit", *train(model_name, theirs[0] // 2))
