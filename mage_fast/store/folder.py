"""The run folder. docs/runs.md describes its files."""

import contextlib
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mage_fast import __version__
from mage_fast.base.errors import UsageError, one_line
from mage_fast.base.nesting import parse_json
from mage_fast.records import Metrics
from mage_fast.settings.files import MAX_CONFIG_BYTES, ConfigFile, read_config_file
from mage_fast.store.logs import append_lines, cut_back, last_iteration
from mage_fast.store.writing import flush_to_disk, share_as_its_folder, write_json, write_text

CONFIG_FILE, EVAL_FILE, MODEL_FOLDER, REPORT_FILE = "config.json", "eval.json", "model", "report.html"
METRICS_FILE, TRIALS_FILE, TOKENIZER_FILE = "metrics.jsonl", "trials.jsonl", "tokenizer.json"
ADAPTER_FOLDER, _ITERATION_FILE = "adapter", "iteration.txt"
VALIDATIONS_FILE, BEST_FOLDER, _VALIDATION_FILE = "evals.jsonl", "best", "validation.json"
CHECKPOINTS_FOLDER, MANIFEST_FILE = "checkpoints", "manifest.json"
# The other files are replaced whole.
WRITTEN_IN_PLACE = (
    *(METRICS_FILE, TRIALS_FILE, CHECKPOINTS_FOLDER, "tensorboard", "wandb"),
    *(MODEL_FOLDER, f"{MODEL_FOLDER}.partial", f"{MODEL_FOLDER}.replaced"),
)
# Only with --eval-every. In another run, such names may be the user's own.
WRITTEN_BY_VALIDATION = (VALIDATIONS_FILE, BEST_FOLDER, f"{BEST_FOLDER}.partial", f"{BEST_FOLDER}.replaced")


def holds_a_run(out: str | None) -> bool:
    """Even one whose config.json is broken. A model's folder has that file too, and so may the user's own."""
    if out is None:
        return False
    if all(Path(out, name).is_file() for name in (METRICS_FILE, TOKENIZER_FILE)):
        return True
    try:
        with open(Path(out, CONFIG_FILE), "rb") as file:
            return "mage_fast" in parse_json(file.read(MAX_CONFIG_BYTES))["versions"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def read_stored_config(run: Path) -> ConfigFile:
    return replace(read_config_file(run / CONFIG_FILE, is_in_a_run=True), is_stored=True)


def has_begun(run: Path) -> bool:
    return any((run / name).exists() for name in (METRICS_FILE, MODEL_FOLDER, CHECKPOINTS_FOLDER))


def model_iteration(run: Path) -> int | None:
    """The one after which `model/` was saved."""
    try:
        return int((run / MODEL_FOLDER / _ITERATION_FILE).read_text())
    except (OSError, ValueError):
        return None


def is_best_model(folder: Path) -> bool:
    return (folder / _VALIDATION_FILE).is_file() and (folder / _ITERATION_FILE).is_file()


def is_validation_log(path: Path) -> bool:
    """By its first line. A killed run may have left it empty."""
    try:
        with open(path, "rb") as file:
            first = file.readline(MAX_CONFIG_BYTES)
        return not first or {"iteration", "score", "return_by_episode"} <= parse_json(first).keys()
    except (OSError, ValueError, AttributeError):
        return False


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() and not (folder / CONFIG_FILE).exists()


def library_versions() -> dict[str, str]:
    versions = {"mage_fast": __version__, "python": platform.python_version()}
    for name in ("torch", "transformers", "tokenizers", "numpy", "numba", "triton"):
        with contextlib.suppress(PackageNotFoundError):  # Triton is for Linux only
            versions[name] = version(name)
    return versions


class RunFolder:
    """Only the leading rank calls its methods."""

    def __init__(self, path: Path, validates: bool = False) -> None:
        self.path, self._logs = path, [path / METRICS_FILE, path / TRIALS_FILE]
        self._logs += [path / VALIDATIONS_FILE] * validates

    def describe(self, settings: dict[str, Any], tokenizer: Any) -> None:
        """Writes what is needed to repeat the run, and to read its trials."""
        with self._writing():
            write_json(self.path / CONFIG_FILE, settings | {"versions": library_versions()})
            write_text(self.path / TOKENIZER_FILE, tokenizer.backend_tokenizer.to_str())

    def record(self, metrics: Metrics, trial_lines: Sequence[dict[str, Any]]) -> None:
        with self._writing():
            append_lines(self.path / TRIALS_FILE, trial_lines)
            append_lines(self.path / METRICS_FILE, [metrics.line()])

    def record_validation(self, line: dict[str, Any]) -> None:
        with self._writing():
            append_lines(self.path / VALIDATIONS_FILE, [line])

    def discard_validations(self) -> None:
        """Of an earlier start, which may have had other settings."""
        with self._writing():
            if is_validation_log(log := self.path / VALIDATIONS_FILE):
                log.unlink()
            if is_best_model(best := self.path / BEST_FOLDER):
                shutil.rmtree(best)

    def has_validated(self, iteration: int) -> bool:
        return last_iteration(self.path / VALIDATIONS_FILE) == iteration

    def best_score(self) -> float | None:
        """From the model's own folder: a killed run's best may be later than its last checkpoint."""
        try:
            return float(parse_json((self.path / BEST_FOLDER / _VALIDATION_FILE).read_bytes())["score"])
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def flush_logs(self) -> dict[str, int]:
        """Returns their sizes."""
        written = [log for log in self._logs if log.exists()]
        for log in written:
            flush_to_disk(log)
        return {log.name: log.stat().st_size for log in written}

    def cut_logs(self, iteration: int, sizes: dict[str, int]) -> list[str]:
        """Back to a checkpoint, which recorded their `sizes`. Returns what was amiss."""
        with self._writing():
            problems = {log: cut_back(log, iteration, sizes.get(log.name, 0)) for log in self._logs}
        return [f"{log} {problem}" for log, problem in problems.items() if problem]

    def save_model(self, export: Callable[[Path], None], iteration: int) -> None:
        with self._writing():
            with self._replacing_model(MODEL_FOLDER, export, iteration):
                (self.path / EVAL_FILE).unlink(missing_ok=True)  # it would be taken for the new model's
            if (self.path / MODEL_FOLDER / ADAPTER_FOLDER).is_dir():
                self._point_to_adapter()

    def save_best(self, export: Callable[[Path], None], validation: dict[str, Any]) -> None:
        with self._writing(), self._replacing_model(BEST_FOLDER, export, validation["iteration"]) as partial:
            write_json(partial / _VALIDATION_FILE, validation)

    def save_evaluation(self, results: dict[str, Any]) -> None:
        with self._writing():
            write_json(self.path / EVAL_FILE, results)

    @contextlib.contextmanager
    def _replacing_model(self, name: str, export: Callable[[Path], None], iteration: int) -> Iterator[Path]:
        """The earlier model stays until the new one is whole, and hands on the user's files."""
        final = self.path / name
        partial, earlier = final.with_suffix(".partial"), final.with_suffix(".replaced")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            export(partial)
            for weights in partial.rglob("*.safetensors"):
                share_as_its_folder(weights)
            (partial / _ITERATION_FILE).write_text(f"{iteration}\n")
            yield partial
        except Exception:
            shutil.rmtree(partial, ignore_errors=True)  # it may hold the room that a checkpoint needs
            raise
        if final.exists():
            shutil.rmtree(earlier, ignore_errors=True)
            final.rename(earlier)
        partial.rename(final)
        for entry in list(earlier.iterdir()) if earlier.exists() else ():
            if not (final / entry.name).exists() and not entry.match("model*.safetensors*"):
                entry.rename(final / entry.name)
        shutil.rmtree(earlier, ignore_errors=True)

    def _point_to_adapter(self) -> None:
        """With a link, or a copy where the file system has none. A copy of the run may have one too."""
        link, target = self.path / ADAPTER_FOLDER, Path(MODEL_FOLDER, ADAPTER_FOLDER)
        if link.is_symlink():
            link.unlink()
        shutil.rmtree(link, ignore_errors=True)
        try:
            link.symlink_to(target)
        except OSError:
            link.mkdir()
            for file in (self.path / target).iterdir():
                shutil.copyfile(file, link / file.name)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise UsageError(
                f"cannot write to {self.path} ({one_line(error)}): mend that, then add --resume"
            ) from error
