"""The train and evaluate commands as functions. docs/python.md has an example."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mage_fast.errors import UsageError, unknown_name
from mage_fast.runs.launch import EVALUATION_SETTINGS, PlannedRun, evaluate_source
from mage_fast.settings.config import Config, read_setting
from mage_fast.settings.files import ConfigFile

__all__ = ["Config", "UsageError", "evaluate", "train"]


def train(config: Config) -> Path:
    """Returns the run's folder. A field left at its default follows the others, as a flag left out does."""
    if not isinstance(config, Config):
        raise TypeError(f"train takes a Config, not a {type(config).__name__}")
    unset = asdict(Config())
    chosen = {name: value for name, value in vars(config).items() if value != unset[name]}
    return PlannedRun({}, ConfigFile({}), _checked(chosen), implied=unset).train()


def evaluate(source: str | Path, *, out: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Returns the content of eval.json for a run's folder or a model. `settings` override the run's."""
    for name in settings.keys() - EVALUATION_SETTINGS:
        raise unknown_name("evaluation setting", name, EVALUATION_SETTINGS)
    return evaluate_source(str(source), _checked(settings), None if out is None else Path(out))


def _checked(settings: Mapping[str, object]) -> dict[str, Any]:
    return {
        name: read_setting(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
        for name, value in settings.items()
    }
