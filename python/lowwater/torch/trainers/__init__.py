"""Where each trainer runs a training step."""

from lowwater.torch.trainers import lightning, transformers
from lowwater.torch.trainers.place import Place


def step_of(trainer: object) -> Place | None:
    """There is none for what is not a trainer. No trainer's package is imported to find out."""
    return transformers.step_of(trainer) or lightning.step_of(trainer)
