"""The examples run, and train as eager does."""

from pydoc_data.topics import topics

import finetune_distilgpt2
import pytest
import trainer_with_lora
from huggingface_hub import hf_hub_download
from needs import download
from training import assert_same

import lowwater


@pytest.mark.parametrize("lora", [True, False])
def test_the_trainer_ends_with_eagers_weights(lora):
    fitted, eager = (trainer_with_lora.train(budget, lora) for budget in ("6MiB", None))
    assert_same(fitted.parameters(), eager.parameters())
    assert lowwater.plan_of(fitted).peak_bytes <= 6 << 20


def test_distilgpt2_learns_its_text(tmp_path):
    with download():
        hf_hub_download(finetune_distilgpt2.MODEL, "config.json")
    (tmp_path / "text").write_text(topics["assert"][:400], encoding="utf-8")
    small = ["--steps", "3", "--batch", "1", "--tokens", "64", "--budget", "300MiB"]
    losses = finetune_distilgpt2.main([str(tmp_path / "text"), *small])
    assert losses[-1] < losses[0] < 7
