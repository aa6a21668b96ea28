"""Validates arguments other than tensors, and converts them to the extension's types.

The `name` parameter of each function is the argument's name in error messages.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import math
import operator
from typing import Any

from attnd import _native
from attnd._errors import invalid_argument_error

_MAX_TIMEOUT_SECONDS = 365 * 24 * 3600


@functools.cache
def get_type_name(dtype: Any) -> str:
    """Returns attnd's name, such as "bf16", for a type name or a NumPy or PyTorch dtype."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return _native.normalize_type_name(name.removeprefix("torch."))


def read_fields(struct: object, dataclass: Any) -> dict[str, Any]:
    """Returns the attributes of `struct` that have the names of the fields of `dataclass`."""
    return {field.name: getattr(struct, field.name) for field in dataclasses.fields(dataclass)}


def _to_iterable(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def to_int(name: str, value: Any) -> int:
    try:
        if abs(number := operator.index(value)) < 2**63:
            return number
    except TypeError:
        pass
    raise invalid_argument_error(f"{name} has {value!r:.80}; expected a 64-bit integer")


def to_int_list(name: str, values: Any) -> list[int]:
    """Converts an iterable, an array or a tensor. None becomes an empty list."""
    if values is None:
        return []
    try:
        return [to_int(name, value) for value in _to_iterable(values)]
    except TypeError:
        message = f"{name} is {values!r:.80}; expected a list of integers"
        raise invalid_argument_error(message) from None


def to_float_list(name: str, values: Any) -> list[float]:
    """Converts an iterable, an array or a tensor. None becomes an empty list."""
    if values is None:
        return []
    try:
        return [float(value) for value in _to_iterable(values)]
    except (TypeError, ValueError):
        message = f"{name} is {values!r:.80}; expected a list of numbers"
        raise invalid_argument_error(message) from None


def to_token_ids(tokens: Any) -> list[int]:
    ids = to_int_list("tokens", tokens)
    if ids and not 0 <= min(ids) <= max(ids) < 2**32:
        raise invalid_argument_error(
            f"tokens has ids from {min(ids)} to {max(ids)}; expected 0 to {2**32 - 1}"
        )
    return ids


def to_timeout(seconds: float) -> datetime.timedelta:
    """Rounds up to whole milliseconds, so that a short timeout does not become zero."""
    if not 0 < seconds <= _MAX_TIMEOUT_SECONDS:
        raise invalid_argument_error(
            f"timeout is {seconds}; expected more than 0 seconds, and at most a year"
        )
    return datetime.timedelta(milliseconds=math.ceil(seconds * 1000))
