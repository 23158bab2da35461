"""Transformers' `Trainer`, and those built on it, such as TRL's."""

from lowwater.torch.trainers import trl
from lowwater.torch.trainers.place import Place, is_instance


def step_of(trainer: object) -> Place | None:
    # It has every forward of a step, both of DPO's among them, and evaluation has no gradients.
    is_ours = is_instance(trainer, "transformers.trainer", "Trainer")
    return Place(trainer, "compute_loss", around=trl.narrower_tiles) if is_ours else None
