import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from running import read, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
WITH_CAVEAT = "--env unsafe_envs:Tidy --env-workers 0 --groups 3"


def test_tensorboard_gets_each_iteration_once():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run("--tensorboard")
    run("--resume --iterations 3")
    points = events.EventAccumulator("run/tensorboard").Reload().Scalars("return_by_episode/3")
    logged = [(line["iteration"], line["return_by_episode"][2]) for line in read("run/metrics.jsonl")]
    assert [(point.step, point.value) for point in points] == logged


def test_a_validation_joins_its_iteration_before_that_is_committed(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    run("--wandb --eval-every 2 --eval-trials 8")
    calls = wandb.init.return_value.log.call_args_list
    assert [tuple(call.kwargs.values()) for call in calls] == [(0, True), (1, True), (2, False), (2, True)]
    assert [calls[n].args[0]["validation/score"] for n in (0, 3)] == [
        line["score"] for line in read("run/evals.jsonl")
    ]


def test_tensorboard_gets_the_caveat():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(f"--tensorboard {WITH_CAVEAT}")
    (text,) = events.EventAccumulator("run/tensorboard").Reload().Tensors("caveat/text_summary")
    assert text.tensor_proto.string_val == [b"Made-up data."]


def test_weights_and_biases_gets_the_metrics_offline(monkeypatch, tmp_path, capsys):
    wandb = pytest.importorskip("wandb")
    places = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("UPDATE", "CACHE", "DATA")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **places}.items():
        monkeypatch.setenv(name, value)
    try:
        run(f"--wandb {WITH_CAVEAT}")
    finally:
        wandb.teardown()
    assert "--wandb failed" not in capsys.readouterr().err
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"return_by_episode/3" in record.read_bytes()
    assert b"Made-up data." in record.read_bytes()


def fail(*_, **__):
    raise ConnectionError("no route")


def succeed(*_, **__):
    pass


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (None, "pip install wandb"),
        (SimpleNamespace(init=fail), "no route"),
        (SimpleNamespace(init=lambda **_: SimpleNamespace(log=fail, finish=succeed)), "no route"),
        (SimpleNamespace(init=lambda **_: SimpleNamespace(log=succeed, finish=fail)), "no route"),
    ],
)
def test_a_failing_sink_never_stops_a_run(module, cause, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", module)
    assert len(read(run("--wandb") + "/metrics.jsonl")) == 2
    assert capsys.readouterr().err.count(cause) == 1


@pytest.mark.parametrize("crashes", [False, True])
def test_weights_and_biases_is_told_how_the_run_ended(crashes, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    if crashes:
        monkeypatch.setattr("mage_fast.update.learner.Learner.backward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) if crashes else nullcontext():
        run("--wandb")
    wandb.init.return_value.finish.assert_called_once_with(exit_code=int(crashes))
