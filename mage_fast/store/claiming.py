"""Takes a folder for one run: one that holds nothing else, and that no other run is using."""

import contextlib
import os
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from mage_fast.base import ranks
from mage_fast.base.errors import UsageError
from mage_fast.store.folder import (
    BEST_FOLDER,
    CONFIG_FILE,
    MODEL_FOLDER,
    VALIDATIONS_FILE,
    WRITTEN_BY_VALIDATION,
    WRITTEN_IN_PLACE,
    RunFolder,
    holds_a_run,
    is_best_model,
    is_validation_log,
)
from mage_fast.store.locking import LOCK_FILE, locked
from mage_fast.store.writing import make_folder

_LEFT_BY_A_FAILED_START = {LOCK_FILE, f"{CONFIG_FILE}.partial"}


def check_available(out: str | None, resumes: bool, validates: bool = False) -> None:
    """Refuses what `open_run` would, before a model is loaded."""
    if out is not None and Path(out).exists() and ranks.leads():
        with locked(Path(out)) if Path(out, LOCK_FILE).exists() else contextlib.nullcontext():
            if not resumes:
                _check_unused(Path(out))
            _check_writable(Path(out), validates)


@contextlib.contextmanager
def open_run(out: str | None, resumes: bool, validates: bool = False) -> Iterator[RunFolder]:
    """Holds the folder's lock, which the system lets go of even if the process is killed."""
    with contextlib.ExitStack() as held:

        def claim() -> Path:
            path = Path(out) if out else _new_default_folder()
            make_folder(path)
            held.enter_context(locked(path))
            if not resumes:
                _check_unused(path)
            _check_writable(path, validates)
            return path

        path = ranks.from_leader(claim)
        if not all(ranks.gather((path / LOCK_FILE).exists())):
            raise UsageError(f"not all ranks can see --out {path}: it must be on a shared file system")
        yield RunFolder(path, validates)


def _check_unused(path: Path) -> None:
    if not path.is_dir() or set(os.listdir(path)) - _LEFT_BY_A_FAILED_START:
        or_resume = ", or add --resume" if holds_a_run(str(path)) else ""
        raise UsageError(f"--out {path} is already in use: name a new or empty folder{or_resume}")


def _check_writable(path: Path, validates: bool) -> None:
    """A run folder may come from someone else, and a link in it could lead our writing anywhere."""
    for name in WRITTEN_IN_PLACE + WRITTEN_BY_VALIDATION * validates:
        for entry in (path / name, *(() if name == "wandb" else (path / name).glob("*"))):  # it has its own
            if entry.is_symlink() and entry.parent.name not in (MODEL_FOLDER, BEST_FOLDER):
                raise UsageError(
                    f"{entry} is a link, and a run never writes through one: put its target in its place"
                )
    for name, is_ours in ((BEST_FOLDER, is_best_model), (VALIDATIONS_FILE, is_validation_log)):
        if validates and (path / name).exists() and not is_ours(path / name):
            raise UsageError(f"--eval-every would write over {path / name}, which no run made: rename it")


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
