"""Gives a value from a flag or a file its type."""

import math
from typing import Any, Literal, get_args, get_origin

from mage_fast.errors import UsageError

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def convert(value: object, kind: Any, name: str) -> Any:
    """Reads by way of text, so that YAML's string `1e-6` is a float, and `true` or 2.5 is no integer."""
    if get_origin(kind) is dict:
        return _convert_options(value, name)
    text = str(value).strip()
    is_scalar = isinstance(value, str | int | float)
    if get_origin(kind) is Literal:
        if is_scalar and text in get_args(kind):
            return text
        expected = f"one of {', '.join(get_args(kind))}"
    elif kind is bool:
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        expected = "true or false"
    elif kind is str:
        if is_scalar and text:
            return text
        expected = "some text"
    else:
        expected = "a whole number" if kind is int else "a finite number"
        try:
            if math.isfinite(number := kind(text)):
                return number
        except (ValueError, OverflowError):
            pass
    raise UsageError(f"{name} must be {expected}, got {value!r}")


def _convert_options(value: object, name: str) -> dict[str, object]:
    """From a mapping, or from KEY=VALUE strings."""
    if value is None or isinstance(value, dict):
        pairs = list((value or {}).items())
    else:
        pairs = []
        for entry in value if isinstance(value, list) else [value]:
            key, equals, option = str(entry).partition("=")
            if not equals:
                raise UsageError(f"{name} must be KEY=VALUE, got {entry!r}")
            pairs.append((key, option))
    return {str(key).strip().replace("-", "_"): option for key, option in pairs}
