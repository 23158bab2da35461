"""Checks the counts that callers pass."""

import sys
from numbers import Integral
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, but is {value!r}")
    return min(int(value), sys.maxsize)
