"""Lightning's `Trainer`."""

from typing import Any

from lowwater.torch.trainers.place import Place, is_instance


def step_of(trainer: Any) -> Place | None:
    packages = ("lightning.pytorch", "pytorch_lightning")
    if not any(is_instance(trainer, package, "Trainer") for package in packages):
        return None
    # The trainer meets its module only in `fit`, and calls it through the strategy.
    strategy = trainer.strategy
    return Place(
        strategy,
        "training_step",
        "setup_optimizers",
        lambda: strategy.optimizers,
        lambda: [strategy.lightning_module],
    )
