"""Validation of numeric arguments. NumPy and torch scalars count as numbers."""

import math
from numbers import Integral, Real
from typing import Any

from lfzoo.errors import LFZooTypeError, LFZooValueError


def validate_integer(
    name: str, value: Any, min_value: float = -math.inf, max_value: float = math.inf
) -> int:
    """Return `value` as an `int`.

    Args:
        name: The parameter's name, for the error message.
        value: A Python, NumPy or torch integer. A bool is rejected.
        min_value: The smallest valid value.
        max_value: The largest valid value.

    Raises:
        TypeError: If `value` is not an integer.
        ValueError: If it is out of range.
    """
    return int(_validate_scalar(name, value, Integral, min_value, max_value))


def validate_number(
    name: str, value: Any, min_value: float = -math.inf, max_value: float = math.inf
) -> float:
    """Return `value` as a finite `float`.

    Args:
        name: The parameter's name, for the error message.
        value: A Python, NumPy or torch scalar. A bool is rejected.
        min_value: The smallest valid value.
        max_value: The largest valid value.

    Raises:
        TypeError: If `value` is not a real number.
        ValueError: If it is out of range or not finite.
    """
    return float(_validate_scalar(name, value, Real, min_value, max_value))


def _validate_scalar(
    name: str, value: Any, number_type: type, min_value: float, max_value: float
) -> Any:
    scalar: Any = value.item() if getattr(value, "ndim", None) == 0 else value
    is_valid_type = isinstance(scalar, number_type) and not isinstance(scalar, bool)
    if is_valid_type and math.isfinite(scalar) and min_value <= scalar <= max_value:
        return scalar
    expected = "an integer" if number_type is Integral else "a finite number"
    bounds = [f"at least {min_value}"] if math.isfinite(min_value) else []
    bounds += [f"at most {max_value}"] if math.isfinite(max_value) else []
    if bounds:
        expected += f" of {' and '.join(bounds)}"
    error_type = LFZooValueError if is_valid_type else LFZooTypeError
    raise error_type(f"{name} must be {expected}, got {name}={value!r}")
