"""What each release stored still opens, and what it computed is still computed. These tests stay for good."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from recording import SHORT_RUNS, STORED
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mage_fast import evaluate, report, train
from mage_fast.settings.config import SETTINGS
from mage_fast.settings.files import read_config_file
from running import read, rows_of, run

HERE = Path(__file__).parent
RELEASE = "96aea9f"
RECORDED = read(HERE / f"{RELEASE}.json")
RUNS = [*(f"short/{name}" for name in SHORT_RUNS), *(f"resumed/{name}" for name in STORED)]
each_stored_run = pytest.mark.parametrize("name", STORED)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / RELEASE, tmp_path / RELEASE, symlinks=True))


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, HERE / "recording.py", "outcomes", HERE / RELEASE]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-4000:]
    return json.loads(ended.stdout)


def assert_close(line, recorded):
    """Later releases may add keys, and another processor rounds otherwise."""
    for key, value in recorded.items():
        if not key.endswith("seconds"):
            assert line[key] == (
                pytest.approx(value, rel=1e-3, abs=1e-5) if type(value) is float else value
            ), key


@pytest.mark.xdist_group("outcomes")
@pytest.mark.parametrize("name", RUNS)
def test_weights_trials_and_evaluation_have_the_recorded_hashes(name, outcomes):
    if outcomes["arithmetic"] != RECORDED["arithmetic"]:
        pytest.skip("plain transformers rounds otherwise here than where the hashes were recorded")
    for part in ("weights", "trials", "evaluation"):
        assert outcomes["runs"][name][part] == RECORDED["runs"][name][part], part


@pytest.mark.xdist_group("outcomes")
@pytest.mark.parametrize("name", RUNS)
def test_the_last_metrics_are_the_recorded_ones_on_any_machine(name, outcomes):
    assert_close(outcomes["runs"][name]["last_metrics"], RECORDED["runs"][name]["last_metrics"])


@each_stored_run
@pytest.mark.usefixtures("stored")
def test_a_stored_run_evaluates_as_it_did(name):
    evaluate.main([name, "--out", "again", "--device", "cpu"])
    assert read("again/eval.json") == read(f"{name}/eval.json")


@pytest.mark.usefixtures("stored")
def test_stored_runs_are_reported_alone_and_side_by_side():
    for name in STORED:
        os.remove(f"{name}/report.html")
        report.main([name])
        page = Path(name, "report.html").read_text()
        assert "2 of 2" in page
        assert f"{read(f'{name}/eval.json')['return_by_episode'][-1]:+.3f}" in page
    report.main(list(STORED))
    assert all(name in Path("report.html").read_text() for name in STORED)


@each_stored_run
@pytest.mark.usefixtures("stored")
def test_a_stored_run_repeats_from_its_config(name):
    train.main(["--config", f"{name}/config.json", "--out", "again"])
    then, now = read(f"{name}/config.json"), read("again/config.json")
    assert all(now[key] == value for key, value in then.items() if key not in ("out", "versions"))
    for ours, theirs in zip(rows_of("again"), rows_of(name), strict=True):
        assert (ours["prompt_ids"], ours["reply_ids"]) == (theirs["prompt_ids"], theirs["reply_ids"])
    for lines in zip(read("again/metrics.jsonl"), read(f"{name}/metrics.jsonl"), strict=True):
        split_by_rank = ("rollout_tokens", "update_tokens") if name == "two-ranks" else ()
        assert_close(lines[0], {key: value for key, value in lines[1].items() if key not in split_by_rank})


@each_stored_run
@pytest.mark.usefixtures("stored")
def test_a_checkpoint_of_format_1_holds_the_stored_model_and_goes_on_in_the_new_format(name):
    weights = load_file(f"{name}/model/model.safetensors")
    shutil.rmtree(f"{name}/model")
    train.main(["--resume", "--out", name, "--eval-trials", "0"])
    torch.testing.assert_close(load_file(f"{name}/model/model.safetensors"), weights, rtol=0, atol=1e-7)
    for iterations in ("3", "4"):
        train.main(["--resume", "--out", name, "--iterations", iterations])
    assert_close(read(f"{name}/metrics.jsonl")[-1], RECORDED["runs"][f"resumed/{name}"]["last_metrics"])


@pytest.mark.usefixtures("stored")
def test_a_stored_run_is_read_with_its_old_behaviour_for_each_newer_setting():
    settings = read_config_file(Path("plain/config.json")).settings
    assert settings.keys() == SETTINGS.keys()  # so none follows a default that may change
    assert [settings[name] for name in ("advantage", "loss", "clip_low", "clip_high")] == ["", "", 0.2, 0.2]
    assert (settings["revision"], settings["date"]) == (1, "")
    assert (settings["max_memory_gb"], settings["export_precision"]) == (0, "fp32")
    newest = [settings[name] for name in ("eval_every", "reasoning_tokens", "show_outcome", "prompts")]
    assert newest == [0, 0, True, {}]
    assert [settings[name] for name in ("exploration", "tree_baseline", "optimiser")] == [0, False, "adamw"]


@pytest.mark.usefixtures("stored")
def test_a_bonus_that_is_chosen_again_for_a_stored_config_is_todays():
    run("--config plain/config.json --algo lamer --iterations 0", "again")
    assert [read("again/config.json")[name] for name in ("entropy_coef", "exploration")] == [0, 0.1]


@each_stored_run
@pytest.mark.usefixtures("stored")
def test_a_checkpoint_of_format_1_evaluates_as_its_run_did(name):
    evaluate.main([str(max(Path(name, "checkpoints").iterdir())), "--out", "again", "--device", "cpu"])
    assert read("again/eval.json") == read(f"{name}/eval.json")


@pytest.mark.usefixtures("stored")
def test_a_stored_adapter_gives_the_stored_model():
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "lora/adapter")
    merged, tokens = AutoModelForCausalLM.from_pretrained("lora/model"), torch.arange(20)[None]
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits)
