"""The run folder. docs/runs.md describes its files."""

import contextlib
import json
import math
import platform
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from itertools import accumulate, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mage_fast import __version__
from mage_fast.errors import UsageError
from mage_fast.settings.config import FORMAT, Config

if TYPE_CHECKING:  # these import torch, and a used --out should be refused before that
    from mage_fast.credit.advantages import CreditedRow
    from mage_fast.model.loading import LoadedModel
    from mage_fast.trials.records import Trial

CONFIG_FILE, EVAL_FILE, MODEL_FOLDER = "config.json", "eval.json", "model"


def check_unused(out: str | None) -> None:
    if out is not None and Path(out).exists() and (not Path(out).is_dir() or any(Path(out).iterdir())):
        raise UsageError(f"--out {out} is already in use: name a new or empty folder")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create --out {path}: {error.strerror}") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    """By way of another name, so that no reader finds half a file."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")
    partial.replace(path)


def library_versions() -> dict[str, str]:
    versions = {"mage_fast": __version__, "python": platform.python_version()}
    for name in ("torch", "transformers", "tokenizers", "numpy", "numba", "triton"):
        with contextlib.suppress(PackageNotFoundError):  # Triton is for Linux only
            versions[name] = version(name)
    return versions


class RunFolder:
    def __init__(self, path: Path, config: Config) -> None:
        self.path, self._config = path, config

    @classmethod
    def create(cls, config: Config, defaulted: frozenset[str]) -> "RunFolder":
        check_unused(config.out)
        path = Path(config.out) if config.out else _new_default_folder()
        make_folder(path)
        settings = asdict(replace(config, out=str(path)))
        defaults = {name: value for name, value in settings.items() if name in defaulted}
        record = {"format": FORMAT, **settings, "defaults": defaults, "versions": library_versions()}
        write_json(path / CONFIG_FILE, record)
        return cls(path, config)

    def record(
        self, metrics: dict[str, Any], trials: Sequence["Trial"], rows: Sequence["CreditedRow"]
    ) -> None:
        """`rows` are all the trials' rows, in order."""
        starts = [0, *accumulate(len(trial.rows) for trial in trials)]
        wanted = self._config.log_trials
        logged = len(trials) if wanted < 0 else min(wanted, len(trials))
        spread = [index * len(trials) // logged for index in range(logged)]
        lines = [
            _trial_json(metrics["iteration"], trials[i], rows[starts[i] : starts[i + 1]]) for i in spread
        ]
        self._append("trials.jsonl", lines)
        self._append("metrics.jsonl", [{name: _null_unless_finite(value) for name, value in metrics.items()}])

    def save_model(self, model: "LoadedModel") -> None:
        partial = self.path / f"{MODEL_FOLDER}.partial"
        model.save(partial, self._config)
        partial.rename(self.path / MODEL_FOLDER)

    def save_evaluation(self, results: dict[str, Any]) -> None:
        write_json(self.path / EVAL_FILE, results)

    def _append(self, name: str, records: list[dict[str, Any]]) -> None:
        with open(self.path / name, "a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def _new_default_folder() -> Path:
    """Claimed by creating it, so that runs started in the same second do not share one."""
    make_folder(Path("runs"))
    stamp, attempts = time.strftime("%Y%m%d-%H%M%S"), count(2)
    path = Path("runs", stamp)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = Path("runs", f"{stamp}-{next(attempts)}")
        else:
            return path


def _null_unless_finite(value: object) -> object:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _trial_json(iteration: int, trial: "Trial", rows: Sequence["CreditedRow"]) -> dict[str, Any]:
    return {
        "iteration": iteration,
        "group": trial.group,
        "opponent": trial.task.opponent,
        "seat": trial.task.seat,
        "overflowed": trial.episodes[-1].overflowed,
        "rows": [_row_json(credited) for credited in rows],
    }


def _row_json(credited: "CreditedRow") -> dict[str, Any]:
    row = credited.row
    return {
        "kind": row.kind,
        "episode": row.episode,
        "anchor": row.anchor,
        "by_expert": row.by_expert,
        "prompt_ids": row.prompt,
        "reply_ids": row.reply.ids,
        "logprobs": None if row.by_expert else row.reply.logprobs,
        "allowed_ids": row.reply.allowed,
        "reply": row.text,
        "action": row.action,
        "valid": row.valid,
        "stop_reason": row.stop_reason,
        "reward": row.reward,
        "penalty": credited.penalty,
        "return": credited.discounted_return,
        "advantage": credited.advantage,
    }
