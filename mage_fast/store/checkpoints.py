"""A run's checkpoints: write, verify, rename, then prune. docs/resuming.md has the format.

Every draw and task is a function of the seed and the iteration, so the iteration is all the random state.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from mage_fast.algorithms.state import State
from mage_fast.base import ranks
from mage_fast.base.errors import UsageError
from mage_fast.base.nesting import parse_json
from mage_fast.model.loading import LoadedModel
from mage_fast.model.offload import to_host
from mage_fast.settings.files import check_format
from mage_fast.settings.resuming import edited_setting
from mage_fast.store import checkpoint_format_1, tensor_files
from mage_fast.store.folder import (
    CHECKPOINTS_FOLDER,
    CONFIG_FILE,
    MANIFEST_FILE,
    MODEL_FOLDER,
    RunFolder,
    has_begun,
)
from mage_fast.store.tensor_files import (
    Index,
    TensorFileError,
    all_shapes,
    read_tensors,
    whole_shapes,
    write_tensors,
)
from mage_fast.store.writing import flush_to_disk, write_json

FORMAT = 2
_READERS = {1: checkpoint_format_1.read_index, 2: tensor_files.read_index}
_POLICY = "policy.weights"


class Checkpoints:
    def __init__(
        self,
        run: RunFolder,
        state: State,
        settings: dict[str, Any],
        inputs: dict[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        """A resumed run must find these `settings` unchanged, and the `inputs` that they only point to."""
        self._settings = settings
        self._run, self._state, self._inputs, self._warn = run, state, inputs, warn
        self._folder = run.path / CHECKPOINTS_FOLDER
        self.newest: int | None = None  # the iteration of the last one that is known to be good

    def save(self, iteration: int) -> None:
        """A failure is a warning: the run is worth more than one checkpoint, and room may be made."""
        if iteration == self.newest:
            return
        partial = self._path(iteration).with_suffix(".partial")
        try:
            ranks.from_leader(self._discard_partials)
            write_tensors(partial, self._state.tensors())
            ranks.from_leader(lambda: self._seal(partial, iteration))
        except TensorFileError as error:
            ranks.from_leader(self._discard_partials)
            self._warn(f"cannot save {self._path(iteration)}: {error}; earlier checkpoints are kept")
        else:
            self.newest = iteration

    def restore(self, last_iteration: int) -> int:
        """Loads the newest good checkpoint, and cuts the logs back to it. Returns its iteration, or 0."""
        iteration, manifest = ranks.from_leader(self._newest_good)
        if iteration > last_iteration:
            raise UsageError(f"--iterations is {last_iteration}, and this run has done {iteration}")
        if manifest:
            self._load(self._path(iteration), manifest)
            self.newest = iteration
        for problem in ranks.from_leader(
            lambda: self._run.cut_logs(iteration, manifest.get("log_bytes", {}))
        ):
            self._warn(problem)
        return iteration

    def _seal(self, partial: Path, iteration: int) -> None:
        final = self._path(iteration)
        try:
            manifest = {
                "format": FORMAT,
                "iteration": iteration,
                "settings": self._settings,
                "inputs": self._inputs,
                "log_bytes": self._run.flush_logs(),
                "sha256": {file.name: file_digest(file) for file in sorted(partial.iterdir())},
            }
            write_json(partial / MANIFEST_FILE, manifest | {"own_sha256": manifest_digest(manifest)})
            shutil.rmtree(final, ignore_errors=True)  # a damaged one, which `restore` passed over
            partial.rename(final)
            flush_to_disk(self._folder)
        except OSError as error:
            raise TensorFileError(str(error)) from error
        self._prune(keep={iteration, self.newest})

    def _newest_good(self) -> tuple[int, dict[str, Any]]:
        saved = sorted((int(path.name) for path in self._ours() if not path.suffix), reverse=True)
        for iteration in saved:
            try:
                return iteration, _verified(self._path(iteration), iteration)
            except TensorFileError as error:
                self._warn(f"{self._path(iteration)} is damaged, and is passed over: {error}")
        if saved or (self._run.path / MODEL_FOLDER).exists():
            raise UsageError(
                f"{self._run.path} has no good checkpoint, and starting again would overwrite it: "
                "name another --out"
            )
        if has_begun(self._run.path):
            self._warn(f"{self._run.path} has no checkpoint, so the run and its logs start again")
        return 0, {}

    def _load(self, path: Path, manifest: dict[str, Any]) -> None:
        if edit := edited_setting(manifest["settings"], self._settings):
            raise UsageError(
                f"cannot resume from {path}, as {CONFIG_FILE} has been edited: {edit}. "
                "Undo that, or give that file as --config with a new --out"
            )
        try:
            _check_inputs(manifest, self._inputs)
            index = _index(path, manifest)
            tensors = self._state.tensors(index)
            _check_shapes(tensors, index)
            read_tensors(index, tensors)
        except TensorFileError as error:
            raise UsageError(f"cannot resume from {path}: {error}") from error
        self._state.loaded()

    def _discard_partials(self) -> None:
        """A killed run's may hold the room that the next checkpoint needs."""
        for path in self._ours():
            if path.suffix:
                shutil.rmtree(path, ignore_errors=True)

    def _prune(self, keep: set[int | None]) -> None:
        for path in self._ours():
            if int(path.stem) not in keep:
                shutil.rmtree(path, ignore_errors=True)

    def _ours(self) -> list[Path]:
        """A copy under another name is the user's."""
        return [
            path
            for path in self._folder.glob("*")
            if path.stem.isdecimal()
            and path.suffix in ("", ".partial")
            and path.stem == self._path(int(path.stem)).name
        ]

    def _path(self, iteration: int) -> Path:
        return self._folder / f"{iteration:06}"


def load_policy(path: Path, model: LoadedModel) -> None:
    """A checkpoint's trained weights, into the model that its run began with."""
    try:
        manifest = ranks.from_leader(lambda: _verified(path))
        _check_inputs(manifest, model_inputs(model))
        index, weights = _index(path, manifest), model.policy.trained_weights(_POLICY)
        _check_shapes(weights, {name: shards for name, shards in index.items() if name.startswith(_POLICY)})
        read_tensors(index, weights)
    except TensorFileError as error:
        raise UsageError(f"cannot load {path}: {error}") from error


def model_inputs(model: LoadedModel) -> dict[str, str]:
    """Digests of what a checkpoint needs from its run's first model."""
    policy, words = model.policy, json.dumps(model.tokenizer.get_vocab(), sort_keys=True).encode()
    inputs = {"vocabulary": hashlib.sha256(words).hexdigest()}
    if policy.frozen:  # it then holds only the adapters
        digest = hashlib.sha256()
        for name in sorted(policy.frozen):
            weight = policy.unrounded.get(name, policy.get_parameter(name))
            digest.update(to_host(weight).float().contiguous().numpy().data)
        inputs["base model"] = digest.hexdigest()
    return inputs


def sample_digest(model: LoadedModel) -> str:
    """Tells a model from another, whatever precision it is held in."""
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.initial.values())).hexdigest()


def _check_inputs(manifest: dict[str, Any], inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if manifest["inputs"].get(name) != value:
            raise TensorFileError(f"the {name} has changed since it was saved")


def _check_shapes(tensors: dict[str, Tensor], index: Index) -> None:
    if differing := sorted(all_shapes(tensors).items() ^ whole_shapes(index).items()):
        raise TensorFileError(f"the model has changed, as in {differing[0][0]}")


def _verified(path: Path, iteration: int | None = None) -> dict[str, Any]:
    """Returns its manifest."""
    try:
        manifest = parse_json((path / MANIFEST_FILE).read_bytes())
        check_format(manifest["format"], FORMAT, str(path))
        if manifest.pop("own_sha256") != manifest_digest(manifest):
            raise TensorFileError(f"its {MANIFEST_FILE} is not what was written")
        digests = {file.name: file_digest(file) for file in path.iterdir() if file.name in manifest["sha256"]}
        for name, digest in manifest["sha256"].items():
            if digests.get(name) != digest:
                raise TensorFileError(f"{name} is missing, or is not what was written")
        if iteration not in (None, manifest["iteration"]):
            raise TensorFileError(f"it holds iteration {manifest['iteration']}")
        logs = {name: int(size) for name, size in manifest["log_bytes"].items()}
        _index(path, manifest)
        records = {"inputs": dict(manifest["inputs"]), "settings": dict(manifest.get("settings", {}))}
        return manifest | {"log_bytes": logs} | records
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise TensorFileError(f"its {MANIFEST_FILE} cannot be read ({error})") from error


def _index(path: Path, manifest: dict[str, Any]) -> Index:
    return _READERS[manifest["format"]](path, manifest["sha256"].keys())


def manifest_digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
