"""The settings of a resumed run: its own, with the few changes that leave it the same run."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mage_fast.errors import UsageError
from mage_fast.settings.config import ENV_EXPERT, Config, flag
from mage_fast.settings.files import ConfigFile

MAY_CHANGE = {
    *("iterations", "out", "resume", "save_every", "log_trials", "tensorboard", "wandb"),
    *("eval_trials", "eval_episodes", "eval_temperature", "eval_top_p", "eval_top_k"),
    *("backend", "attention", "device", "precision", "cuda_graphs", "kv_cache_gb"),
    *("micro_batch_tokens", "gradient_checkpointing", "env_workers", "env_timeout"),
}


def resumed_settings(run: ConfigFile, asked: Config, named: Collection[str]) -> tuple[Config, frozenset[str]]:
    """`named` are the settings that the command gave. Also returns those that nobody chose."""
    given = {name: value for name in named if (value := getattr(asked, name)) is not None}
    stored = Config(**run.settings)
    moved = {
        name for name in given.keys() & {"model", "expert"} if _has_moved(getattr(stored, name), given[name])
    }
    for name in sorted(given.keys() - MAY_CHANGE - moved):
        if not _agrees(given[name], was := getattr(stored, name)):
            raise UsageError(
                f"cannot resume {asked.out} with {flag(name)} {given[name]}, since it began with {was}: "
                "leave that out, or name another --out"
            )
    changes = {name: value for name, value in given.items() if name in MAY_CHANGE | moved}
    changed = {name for name, value in changes.items() if value != getattr(stored, name)}
    return Config(**run.settings | changes), run.defaulted - changed


def _has_moved(stored: str, given: str) -> bool:
    """The checkpoint then tells whether it holds what it did."""
    old, new = Path(stored), Path(given)
    return new.exists() and (old.samefile(new) if old.exists() else stored not in ("tiny", ENV_EXPERT))


def _agrees(given: Any, stored: Any) -> bool:
    if isinstance(given, dict):  # an option is a string from a flag, and typed from a file
        given = json.loads(json.dumps(given, default=str))  # as it was stored
        return all(
            key in stored and str(value).lower() == str(stored[key]).lower() for key, value in given.items()
        )
    return given == stored
