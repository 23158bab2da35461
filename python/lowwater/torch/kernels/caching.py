"""What CUDA's caching allocator may charge for a request, after `CUDACachingAllocator.cpp`."""

import re
from functools import cache

from lowwater.torch import compat

_LEAST_BLOCK = 512
_MIB = 1 << 20
# A large block is given whole unless more than this would be left over.
_UNSPLIT = _MIB
# One of `max_split_size_mb` or more is never split, and may be so much too large.
_OVERSIZE_MIB = 20


def charged(requested: int) -> int:
    divisions, most_split, oversize = _read(compat.allocator_settings())
    step = _LEAST_BLOCK
    if divisions > 1 and requested > _LEAST_BLOCK * divisions:
        step = (1 << requested.bit_length() - 1) // divisions
    rounded = -(-requested // step) * step
    if rounded >= most_split:
        return rounded + oversize
    return rounded + _UNSPLIT * (rounded > _UNSPLIT)


@cache
def _read(settings: str) -> tuple[int, float, int]:
    def number(name: str) -> int | None:
        found = re.search(rf"{name}\s*:\s*(\d+)", settings)
        return int(found[1]) if found else None

    # Divisions may be listed by size, and then none rounds further than halves do.
    divisions = number("roundup_power2_divisions") or 2 * ("roundup_power2_divisions" in settings)
    oversize = number("max_non_split_rounding_mb") or _OVERSIZE_MIB
    return divisions, (number("max_split_size_mb") or float("inf")) * _MIB, oversize * _MIB
