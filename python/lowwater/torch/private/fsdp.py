"""The sizes of FSDP2's units."""

from typing import Any


def _gathered_bytes(weight: Any, ranks: int) -> int:
    types = (
        weight.sharded_param.dtype,
        weight.mp_policy.param_dtype,
        weight.mp_policy.reduce_dtype,
    )
    widest = max(dtype.itemsize for dtype in types if dtype)
    return int(weight.padded_sharded_param_size.numel() * ranks * widest)


def sharded_units() -> list[tuple[int, bool, int]]:
    """For each unit: its gathered bytes, whether it reshards after its forward, and its ranks."""
    from torch.distributed._composable_state import _module_state_mapping

    units = []
    for state in {id(s): s for ref in _module_state_mapping.values() if (s := ref())}.values():
        groups = getattr(state, "_fsdp_param_groups", None) or [
            getattr(state, "_fsdp_param_group", None)
        ]
        for group in filter(None, groups):
            ranks = getattr(group.mesh_info, "shard_mesh_size", 1)  # `replicate` has no shards.
            size = sum(_gathered_bytes(weight, ranks) for weight in group.fsdp_params)
            units.append((size, group._reshard_after_forward, ranks))
    return units
