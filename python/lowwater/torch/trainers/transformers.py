"""Transformers' `Trainer`, and those built on it, such as TRL's."""

from typing import Any

from lowwater.torch.trainers import trl
from lowwater.torch.trainers.place import Place, is_instance


def step_of(trainer: Any) -> Place | None:
    if not is_instance(trainer, "transformers.trainer", "Trainer"):
        return None

    def optimizers() -> list[Any]:
        # Accelerate has wrapped it, if this is not the trainer's first run.
        return [getattr(trainer.optimizer, "optimizer", trainer.optimizer)]

    def references() -> list[Any]:
        return [getattr(trainer, "ref_model", None)]

    # It has every forward of a step, both of DPO's among them, and evaluation has no gradients.
    return Place(
        trainer, "compute_loss", "create_optimizer", optimizers, references, trl.narrower_tiles
    )
