"""Run folders that were edited by hand, and file systems that lack something."""

import errno
import fcntl
import json
import os
import socket
import stat
import subprocess
import time
from pathlib import Path

import pytest

from mage_fast import evaluate, report
from mage_fast.base.errors import UsageError
from mage_fast.store import locking, logs
from running import ending, read, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lr": 0.5}, "--lr was 0.0025, and is now 0.5"),
        ({"seed": 1}, "--seed was 0, and is now 1"),
        ({"revision": 1}, "--revision was 3, and is now 1"),
        ({"env_option": {"redeal": True}}, "--env-option was {}, and is now {'redeal': True}"),
    ],
)
def test_an_edit_of_config_json_is_named(changes, cause):
    config = read(run() + "/config.json")
    Path("run/config.json").write_text(json.dumps(config | changes))
    with pytest.raises(UsageError, match=f"config.json has been edited: {cause}"):
        run("--resume", sizes="")
    Path("run/config.json").write_text(json.dumps(config | {"iterations": 3}))
    assert len(read(run("--resume", sizes="") + "/metrics.jsonl")) == 3


@pytest.mark.parametrize(
    "command", [lambda: run("--resume"), lambda: report.main(["run"]), lambda: evaluate.main(["run"])]
)
def test_a_broken_config_json_is_named(command):
    os.truncate(run() + "/config.json", 99)
    with pytest.raises(UsageError, match=r"run/config.json: .* line \d+"):
        command()


@pytest.mark.parametrize("name", ["metrics.jsonl", "trials.jsonl"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\n\n"),
        bytes.strip,
        lambda text: text + b'{"iteration":3,"lo',
    ],
)
def test_a_log_that_an_editor_saved_is_mended(name, resave, capsys):
    run("--iterations 3", "unbroken")
    log = Path(run(), name)
    log.write_bytes(resave(log.read_bytes()))
    assert ending(run("--resume --iterations 3")) == ending("unbroken")
    assert "warning" not in capsys.readouterr().err


def test_a_log_that_was_cut_loses_only_its_broken_line(capsys):
    log = Path(run(), "metrics.jsonl")
    log.write_bytes(cut := log.read_bytes()[:-40])
    run("--resume --iterations 3")
    assert "metrics.jsonl has lost lines" in capsys.readouterr().err
    assert [line["iteration"] for line in read(log)] == [1, 3]
    assert Path("run/metrics.jsonl.damaged").read_bytes() == cut
    report.main(["run"])


def test_the_default_log_stays_small_and_one_that_was_asked_for_is_whole(monkeypatch):
    sizes = "--groups 2 --iterations 1 --eval-trials 0 --env toy_envs:Walk --env-option length=30"
    whole = read(run("--log-trials 4", "asked", sizes) + "/trials.jsonl")
    tokens = sum(len(row["prompt_ids"] + row["reply_ids"]) for row in whole[0]["rows"])
    monkeypatch.setattr(logs, "DEFAULT_LOG_TOKENS", 2 * tokens)
    assert read(run("", "two", sizes) + "/trials.jsonl") == whole[:2]

    monkeypatch.setattr(logs, "DEFAULT_LOG_TOKENS", tokens - 1)
    for trial in read(run("--resume --iterations 2", run("", "part", sizes), "") + "/trials.jsonl"):
        assert (len(trial["rows"]), trial["rows_left_out"]) == (89, 1)
    assert "1 more rows were not logged" in Path("part/report.html").read_text()
    assert len(read(run("--resume --iterations 2", "asked", "") + "/trials.jsonl")) == 8


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.fixture
def without_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))


@pytest.mark.usefixtures("without_locks")
def test_a_run_works_without_links_modes_locks_or_a_folders_fsync(monkeypatch, capsys):
    fsync = os.fsync
    for name in ("symlink", "link", "chmod", "fchmod"):
        monkeypatch.setattr(os, name, refusing(errno.EPERM))
    monkeypatch.setattr(
        os,
        "fsync",
        lambda file: (refusing(errno.EINVAL) if stat.S_ISDIR(os.fstat(file).st_mode) else fsync)(file),
    )
    run("--lora-rank 2 --save-every 1 --iterations 3")
    run("--resume --iterations 4")
    assert "warning" not in capsys.readouterr().err
    assert sorted(os.listdir("run/checkpoints")) == ["000003", "000004"]
    assert not list(Path("run").glob("model.*"))
    name = "adapter/adapter_model.safetensors"
    assert Path("run", name).read_bytes() == Path("run/model", name).read_bytes()


@pytest.mark.usefixtures("without_locks")
def test_a_lease_keeps_others_out_and_ends_with_its_holder(monkeypatch):
    def is_free():
        try:
            with locking.locked(Path()):
                return True
        except UsageError:
            return False

    lock, long_ago = Path(locking.LOCK_FILE), (time.time() - locking.LEASE_SECONDS - 1,) * 2
    monkeypatch.setattr(locking, "_RENEWAL_SECONDS", 0.01)
    with locking.locked(Path()):
        os.utime(lock, long_ago)
        while lock.stat().st_mtime < long_ago[0] + 1:
            time.sleep(0.01)
        assert not is_free()
    assert is_free()

    lock.write_text("1\nanother-host\n")
    assert not is_free()
    os.utime(lock, long_ago)
    assert is_free()

    with subprocess.Popen(["true"]) as dead:
        dead.wait()
    lock.write_text(f"{dead.pid}\n{socket.gethostname()}\n")
    assert is_free()


def test_an_evaluation_that_could_not_be_written_is_refused_before_it_is_played(monkeypatch, capsys):
    os.mkdir("out")
    monkeypatch.setattr("tempfile.TemporaryFile", refusing(errno.EROFS))
    with pytest.raises(UsageError, match="cannot write to --out out: Read-only file system"):
        evaluate.main(["tiny", "--out", "out"])
    assert not capsys.readouterr().out
