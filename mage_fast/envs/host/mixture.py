"""Reads the file of `--env mix:FILE`."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from mage_fast.base.errors import UsageError, unknown_name
from mage_fast.base.nesting import parse_yaml, unique_keys
from mage_fast.base.secrets import without_secrets
from mage_fast.settings.config import mixture_file
from mage_fast.settings.options import read_options
from mage_fast.settings.values import convert

MAX_ENVIRONMENTS, _MAX_BYTES = 256, 2**20
_KEYS = ("env", "weight", "options", "held_out")
_EXAMPLE = "- {env: lock, weight: 2}"


class Entry(NamedTuple):
    env: str
    options: dict[str, object]
    weight: float  # 0 if it is held out
    place: str

    def label(self) -> str:
        shown = ", ".join(f"{key}={value}" for key, value in without_secrets(self.options).items())
        return f"{self.env} ({shown})" if shown else self.env


def read_mixture(path: Path) -> dict[str, Entry]:
    """By the name that the results give it: its `env`, with its options if that alone would not do."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"a mixture's file can have at most {_MAX_BYTES:,} bytes")
        listed = parse_yaml(content)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error
    if not isinstance(listed, list):
        raise UsageError(f"{path} must be a list of environments, with lines such as `{_EXAMPLE}`")
    if len(listed) > MAX_ENVIRONMENTS:
        raise UsageError(f"{path} lists {len(listed):,} environments, and the limit is {MAX_ENVIRONMENTS}")
    entries = [
        _entry(each, f"{path}, entry {n}") for n, each in enumerate(listed, start=1) if each is not None
    ]
    if not any(entry.weight for entry in entries):
        raise UsageError(f"{path} has no environment to train on")
    uses, named = Counter(entry.env for entry in entries), dict[str, Entry]()
    for entry in entries:
        if (name := entry.label() if uses[entry.env] > 1 else entry.env) in named:
            raise UsageError(
                f"{entry.place} repeats {name}: list it once, with the weight that it should have"
            )
        named[name] = entry
    return named


def _entry(written: object, place: str) -> Entry:
    try:
        fields = {"env": written} if isinstance(written, str) else written
        if not isinstance(fields, dict):
            raise UsageError(f"expected something like `{_EXAMPLE}`")
        fields = unique_keys([(key.lower().replace("-", "_"), value) for key, value in fields.items()])
        for key in (key for key in fields if key not in _KEYS):
            raise unknown_name("key", key, _KEYS)
        given = {key: value for key, value in fields.items() if value is not None}
        if "env" not in given:
            raise UsageError("it has no env")
        env = os.path.expanduser(convert(given["env"], str, "env"))
        if mixture_file(env):
            raise UsageError("a mixture cannot hold another")
        weight = convert(given.get("weight", 1), float, "weight", 0, 10**12)
        is_held_out = convert(fields.get("held_out", False), bool, "held_out")
        if not (weight or is_held_out):
            raise UsageError("weight must be above 0; for one that is only evaluated, set held_out: true")
        return Entry(env, read_options(given.get("options"), "options"), 0 if is_held_out else weight, place)
    except (UsageError, ValueError) as error:
        raise UsageError(f"{place}: {error}") from None
