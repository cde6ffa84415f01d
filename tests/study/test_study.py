"""The study's plan is made of commands that run, and its tables say what they wrote."""

import importlib
import json
from dataclasses import replace
from statistics import fmean

import pytest

import running
from mage_fast.base.errors import UsageError
from running import read
from study.jobs import commands, make_runs, results_file, run_folder
from study.plan import EXPERIMENTS, Run

SHORT = " --iterations 1 --eval-trials 12"


def shortened(run):
    return replace(
        run, flags=run.flags + SHORT, test_flags=run.test_flags and run.test_flags + " --eval-trials 12"
    )


@pytest.mark.slow
@pytest.mark.parametrize("experiment", EXPERIMENTS, ids=lambda experiment: experiment.title)
def test_an_experiment_runs_on_equal_budgets_and_fills_its_table(experiment, tmp_path):
    pytest.importorskip("matplotlib")
    from study.findings import draw_curves, table

    seeds, episodes = (1, 2), set()
    for seed in seeds:
        for run in experiment.runs:
            for module, *arguments in commands(tmp_path, seed, shortened(run)):
                importlib.import_module(module).main(arguments)
            config = read(run_folder(tmp_path, seed, run.name) / "config.json")
            samples = (
                config["group_size"] if config["algo"] in ("mage", "lamer", "gigpo", "grpo", "rloo") else 1
            )
            if not any(other.start == run.name for other in experiment.runs):
                episodes.add(config["groups"] * samples * config["episodes"])
    assert len(episodes) == 1

    _, _, *lines = (line.strip("| ").split(" | ") for line in table(experiment, seeds, tmp_path).splitlines())
    assert [line[0] for line in lines] == [run.label for run in experiment.runs]
    first = [read(results_file(tmp_path, seed, experiment.runs[0])) for seed in seeds]
    for cell, reading in zip(lines[0][1:], experiment.columns.values(), strict=True):
        assert float(cell.split(" ± ")[0]) == pytest.approx(fmean(map(reading, first)), abs=5.01e-4)
    (axes,) = draw_curves([experiment], seeds, tmp_path).axes
    assert len(axes.get_legend().get_texts()) >= 2


@pytest.mark.slow
def test_a_stopped_study_keeps_the_runs_that_ended_and_repeats_the_others(tmp_path):
    first = Run("first", "", "--iterations 1 --groups 2 --eval-trials 0")
    second = replace(first, name="second", start="first")
    with pytest.raises(UsageError, match=r"second ended with status 2: see .*second\.log"):
        make_runs([first, replace(second, flags="--groups 0")], [1], tmp_path)
    kept, begun = (run_folder(tmp_path, 1, name) / "metrics.jsonl" for name in ("first", "second"))
    written = kept.stat().st_mtime_ns
    begun.parent.mkdir()
    begun.write_text("cut short")

    make_runs([first, second], [1], tmp_path)
    assert kept.stat().st_mtime_ns == written
    assert json.loads(begun.read_text())["iteration"] == 1
    with pytest.raises(UsageError, match="was made by other commands"):
        make_runs([replace(first, flags="--iterations 2")], [1], tmp_path)


def test_the_picture_is_drawn_from_a_run_of_kuhn_poker(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    from study import picture

    monkeypatch.setattr("sys.argv", ["", running.run(out=f"{tmp_path}/run"), f"{tmp_path}/picture.png"])
    picture.main()
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_that_the_study_did_not_make_is_left_alone(tmp_path):
    folder = run_folder(tmp_path, 1, "mine")
    folder.mkdir(parents=True)
    for _ in range(2):
        with pytest.raises(UsageError, match="is not this study's"):
            make_runs([Run("mine", "", "")], [1], tmp_path)
    assert folder.exists()
