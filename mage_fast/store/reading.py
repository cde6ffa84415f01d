"""Reads what a run has written so far. It loads neither the model nor the environment's code."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mage_fast.base.errors import UsageError, one_line
from mage_fast.base.nesting import parse_json
from mage_fast.base.secrets import without_secrets
from mage_fast.settings.config import FORMAT
from mage_fast.settings.files import check_format
from mage_fast.store.folder import (
    EVAL_FILE,
    METRICS_FILE,
    MODEL_FOLDER,
    TOKENIZER_FILE,
    TRIALS_FILE,
    VALIDATIONS_FILE,
    holds_a_run,
    is_validation_log,
    model_iteration,
    read_stored_config,
)

_LATE_TRIALS = 4


@dataclass(frozen=True)
class StoredRun:
    name: str
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluation: dict[str, Any] | None
    trials: list[dict[str, Any]]  # the first that was logged, and the last few
    tokenizer: Tokenizer | None
    evaluated_iteration: int | None
    validations: list[dict[str, Any]]


def read_run(folder: Path) -> StoredRun:
    if not holds_a_run(str(folder)):
        raise UsageError(f"{folder} is not a run's folder")
    settings, evaluation = read_stored_config(folder).settings, None
    settings["env_option"] = without_secrets(settings.get("env_option", {}))  # earlier releases stored them
    try:
        if (folder / EVAL_FILE).is_file():
            evaluation = _parse(str(folder / EVAL_FILE), (folder / EVAL_FILE).read_bytes())
            check_format(evaluation.get("format", FORMAT), FORMAT, str(folder / EVAL_FILE))
        metrics = list(read_metrics(folder))
        log = folder / VALIDATIONS_FILE
        validations = [_parse(*line) for line in _lines(log)] if is_validation_log(log) else []
        lines = _lines(folder / TRIALS_FILE)
        trials = [_parse(*line) for line in (*islice(lines, 1), *deque(lines, _LATE_TRIALS))]
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    return StoredRun(
        str(folder),
        settings,
        metrics,
        evaluation,
        trials,
        _tokenizer(folder),
        model_iteration(folder),
        validations,
    )


def read_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    return (_parse(*line) for line in _lines(folder / METRICS_FILE))


def last_validation(folder: Path) -> dict[str, Any] | None:
    return next((_parse(*line) for line in deque(_lines(folder / VALIDATIONS_FILE), 1)), None)


def _lines(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each with its place. A last line that is still being written is left out."""
    if path.is_file():
        with open(path, "rb") as file:
            for number, line in enumerate(file, start=1):
                if line.strip() and (line.endswith(b"\n") or _is_whole(line)):
                    yield f"{path}, line {number}", line


def _is_whole(line: bytes) -> bool:
    try:
        parse_json(line)
    except ValueError:
        return False
    return True


def _parse(place: str, content: bytes) -> dict[str, Any]:
    try:
        record = parse_json(content)
    except ValueError as error:
        raise UsageError(f"{place}: not JSON ({error})") from error
    if not isinstance(record, dict):
        raise UsageError(f"{place}: expected an object")
    return record


def _tokenizer(folder: Path) -> Tokenizer | None:
    for path in (folder / TOKENIZER_FILE, folder / MODEL_FOLDER / TOKENIZER_FILE):
        if path.is_file():
            try:
                return Tokenizer.from_file(str(path))
            except Exception as error:  # tokenizers raises nothing narrower
                raise UsageError(f"cannot read {path}: {one_line(error)}") from error
    return None
