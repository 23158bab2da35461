"""The PyTorch front end. `docs/architecture.md` has a map of its files."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError('this needs PyTorch: pip install "lowwater[torch]"', name="torch")

from lowwater.torch.api.entry import fit, plan_of
from lowwater.torch.api.within import within
from lowwater.torch.fx.segmenting import segment

__all__ = ["fit", "plan_of", "segment", "within"]
