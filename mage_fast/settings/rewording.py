"""Reads `--prompts`. A run stores the texts and not the file's name, so it keeps its wording."""

import os
from collections.abc import Mapping
from pathlib import Path

from mage_fast.base.errors import UsageError
from mage_fast.base.nesting import parse_yaml, unique_keys

MAX_PROMPTS_SIZE = 2**16  # bytes in the file, and characters in its texts


def read_rewording(value: object) -> dict[str, str]:
    """From a file's name, or from the texts themselves."""
    is_file = isinstance(value, str | os.PathLike) and value != ""
    place = f"--prompts {value}" if is_file else "--prompts"
    try:
        return _texts(_parse(Path(str(value)).expanduser()) if is_file else value or {})
    except OSError as error:
        raise UsageError(f"cannot read {place}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from error


def _parse(path: Path) -> object:
    with open(path, "rb") as file:
        content = file.read(MAX_PROMPTS_SIZE + 1)
    if len(content) > MAX_PROMPTS_SIZE:
        raise ValueError(f"it can have at most {MAX_PROMPTS_SIZE:,} bytes")
    return parse_yaml(content)


def _texts(content: object) -> dict[str, str]:
    if not isinstance(content, Mapping):
        raise ValueError("expected prompts as `name: text`")
    named = unique_keys([(str(name).lower().replace("-", "_"), text) for name, text in content.items()])
    for name, text in named.items():
        if not isinstance(text, str):
            raise ValueError(f"{name} must be text: put it in quotes, or write '' for none")
    if sum(map(len, named.values())) > MAX_PROMPTS_SIZE:
        raise ValueError(f"its texts can have at most {MAX_PROMPTS_SIZE:,} characters")
    return {name: text.strip() for name, text in named.items()}  # YAML ends a block with a line break
