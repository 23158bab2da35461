"""`fit(trainer)` with the real packages: the same final weights, in less memory."""

import lightning
import pyarrow
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from meter import peak_bytes
from tokenizers import Tokenizer, models, pre_tokenizers
from training import assert_same, mean_square, mlp

import lowwater

WORDS = 300


def decoder():
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=6, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def arguments(kind, folder, **more):
    quiet = {
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "optim": "sgd"}
    return kind(folder, num_train_epochs=1, per_device_train_batch_size=2, **quiet | plain | more)


def tokenizer():
    vocabulary = Tokenizer(models.WordLevel({str(i): i for i in range(WORDS)}, "0"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="0", eos_token="1"
    )


def texts(length):
    return [" ".join(map(str, row)) + " " for row in torch.randint(2, WORDS, (6, length)).tolist()]


def dataset(**columns):
    return Dataset(pyarrow.table(columns), fingerprint="texts")


def plain_trainer(folder):
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(WORDS, (6, 256))]
    settings = arguments(transformers.TrainingArguments, folder)
    trainer = transformers.Trainer(decoder(), settings, train_dataset=data)
    return trainer, trainer.model, trainer.train


def supervised(folder):
    settings, data = arguments(trl.SFTConfig, folder), dataset(text=texts(256))
    trainer = trl.SFTTrainer(decoder(), settings, train_dataset=data, processing_class=tokenizer())
    return trainer, trainer.model, trainer.train


def preferences(folder):
    data = dataset(prompt=texts(32), chosen=texts(128), rejected=texts(100))
    settings = arguments(trl.DPOConfig, folder)
    trainer = trl.DPOTrainer(
        decoder(), decoder(), settings, train_dataset=data, processing_class=tokenizer()
    )
    return trainer, trainer.model, trainer.train


class Task(lightning.LightningModule):
    def __init__(self, is_automatic):
        super().__init__()
        self.net, self.automatic_optimization = mlp(depth=12), is_automatic

    def training_step(self, x, _index):
        self.log("loss", loss := mean_square(self.net, x))
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def lightning_trainer(folder, is_automatic=True):
    task, loader = Task(is_automatic), torch.utils.data.DataLoader(torch.randn(3 * 2048, 64), 2048)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        enable_checkpointing=False,
        default_root_dir=folder,
        **quiet,
    )
    return trainer, task, lambda: trainer.fit(task, loader)


def manual_lightning_trainer(folder):
    return lightning_trainer(folder, is_automatic=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build", [plain_trainer, supervised, preferences, lightning_trainer, manual_lightning_trainer]
)
def test_a_trainer_keeps_the_budget_and_its_results(build, tmp_path):
    torch.manual_seed(0)
    _, eager, train = build(tmp_path)
    budget = peak_bytes(train) // 2

    torch.manual_seed(0)
    trainer, model, train = build(tmp_path)
    assert lowwater.fit(trainer, budget) is trainer
    gradients_and_a_batch = sum(weight.nbytes for weight in model.parameters()) + (1 << 20)
    assert peak_bytes(train) <= budget + gradients_and_a_batch
    assert lowwater.plan_of(trainer).measured_bytes <= budget
    tolerance = 1e-6 if lowwater.plan_of(trainer).split else 0
    assert_same(model.parameters(), eager.parameters(), tolerance)


def saving_trainer(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=3, tie_word_embeddings=True, **sizes
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(WORDS, (12, 32))]
    more = {"optim": "adamw_torch_fused", "gradient_accumulation_steps": 2, "warmup_steps": 1}
    more |= {"save_strategy": "steps", "save_steps": 2}
    settings = arguments(transformers.TrainingArguments, folder, **more)
    return transformers.Trainer(transformers.LlamaForCausalLM(config), settings, train_dataset=data)


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_within_a_total_saves_and_resumes(tmp_path):
    eager = saving_trainer(tmp_path / "eager")
    eager.train()
    for checkpoint in (None, str(tmp_path / "fitted/checkpoint-2")):
        trainer = saving_trainer(tmp_path / "fitted")
        lowwater.fit(trainer, total="8MiB", offload=tmp_path, exact=True)
        trainer.train(checkpoint)
        assert "trained weights 7.8 MiB, of which" in str(lowwater.plan_of(trainer))
        assert_same(trainer.model.parameters(), eager.model.parameters())


class WideTask(Task):
    def __init__(self):
        super().__init__(is_automatic=True)
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 512), mlp(4, 512))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.filterwarnings("ignore")
def test_lightning_within_a_total(tmp_path):
    tasks, loader = [], torch.utils.data.DataLoader(torch.randn(48, 64), 16)
    for total in (None, 5 << 20):
        torch.manual_seed(0)
        tasks.append(WideTask())
        trainer = lightning_trainer(tmp_path)[0]
        trainer.gradient_clip_val = 0.001
        if total:
            lowwater.fit(trainer, total=total, offload=tmp_path)
        trainer.fit(tasks[-1], loader)
    assert lowwater.plan_of(trainer).offloaded_bytes > 12 << 20
    assert_same(*(task.parameters() for task in tasks))
