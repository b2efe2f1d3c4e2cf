"""Checks of single values, such as parameters.

Each `check_` function takes the name to use in its error, and returns the value as a plain Python
one. So `np.int64(3)` and `3` give the same parameters.
"""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_integer(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return int(value)


def check_number(name: str, value: Any, *, positive: bool, most: float = math.inf) -> float:
    """Check for a finite number up to `most`. It must be above 0 if `positive`, or else >= 0."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (math.isfinite(number) and 0 <= number <= most) or (positive and number == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if most == math.inf else f"at most {most:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, not {value}")
    return abs(number)  # This turns -0.0 into 0.0.


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def require(condition: Any, message: str) -> None:
    """Like `assert`, but for data that was read from a file, so it raises ValueError."""
    if not condition:
        raise ValueError(message)
