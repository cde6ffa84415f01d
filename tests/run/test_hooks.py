"""The seams, from one outside file, in whole runs."""

import io
import os
import re
import shutil
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from mage_fast import Episode, Row, Trial, evaluate, play, train
from mage_fast.api import Config, UsageError
from mage_fast.api import train as train_with
from mage_fast.base.errors import run_command
from places import SUPPORT
from running import ending, exits, read, rows_of, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
HOOKS = "--advantage mine.py:advantage --loss mine.py:loss --memory mine.py:memory"
SIZES = {"groups": 2, "group_size": 4, "iterations": 4, "eval_trials": 0, "log_trials": -1, "device": "cpu"}


@pytest.fixture(autouse=True)
def _users_file(in_an_empty_folder):
    shutil.copy(SUPPORT / "hooks.py", "mine.py")


def written(source):
    Path("own.py").write_text(source)
    return "own.py:f"


def test_each_hook_shapes_the_run_and_its_evaluation(capsys):
    out = run(f"{HOOKS} --eval-trials 8")
    assert "Method   mage, with --advantage mine.py:advantage --loss mine.py:loss" in capsys.readouterr().out
    decode = AutoTokenizer.from_pretrained(f"{out}/model").decode
    for trial in read(f"{out}/trials.jsonl"):
        episodes = [[row for row in trial["rows"] if row["episode"] == number] for number in range(3)]
        rewards = [sum(row["reward"] for row in rows) for rows in episodes]
        assert [row["advantage"] for row in trial["rows"]] == [
            rewards[2] + r["episode"] for r in trial["rows"]
        ]
        first, second = (f"[{'/'.join(r['action'] for r in episodes[n])} {rewards[n]:+g}]" for n in (0, 1))
        assert f"\nRound 1: {first}\nRound 2: {second}\nRound 3: Card" in decode(episodes[2][0]["prompt_ids"])
    without_loss = run(f"{HOOKS} --loss=", "other")
    assert read(f"{out}/metrics.jsonl")[0]["loss"] != read(f"{without_loss}/metrics.jsonl")[0]["loss"]
    evaluate.main([out, "--out", "again", "--device", "cpu"])
    assert read("again/eval.json") == read(f"{out}/eval.json")
    assert list(read("again/eval.json")["without"]) == ["memory"]


def test_a_built_in_method_can_be_written_as_a_hook():
    grpo = written(
        "import numpy as np\ndef f(group):\n"
        "    scores = [np.array([5 * t.episodes[0].reward - row.penalty for row in t.rows]) for t in group]\n"
        "    every = np.concatenate(scores)\n"
        "    return [(each - every.mean()) / (every.std(ddof=1) + 1e-6) for each in scores]"
    )
    ours, theirs = rows_of(run("--algo grpo", "ours")), rows_of(run(f"--algo grpo --advantage {grpo}"))
    assert [row["advantage"] for row in theirs] == pytest.approx([row["advantage"] for row in ours])
    assert any(row["advantage"] for row in ours)


def test_hooks_are_given_read_only_records(monkeypatch):
    groups = []
    monkeypatch.setattr(
        "hooks.noise", lambda group: groups.append(group) or [[1] * len(t.rows) for t in group]
    )
    logged = read(run("--advantage hooks:noise --memory both --iterations 1") + "/trials.jsonl")
    assert [len(group) for group in groups] == [4, 4]
    for trial, line in zip(groups[0] + groups[1], logged, strict=True):
        assert (type(trial), trial.opponent, trial.seat) == (Trial, line["opponent"], line["seat"])
        assert trial.rows == tuple(row for episode in trial.episodes for row in episode.rows)
        for row, stored in zip(trial.rows, line["rows"], strict=True):
            names = ("kind", "episode", "anchor", "reply", "action", "valid", "reward", "penalty")
            assert all(getattr(row, name) == stored[name] for name in names)
            assert list(row.reply_ids) == stored["reply_ids"]
    episode, row = trial.episodes[0], trial.rows[0]
    assert (type(episode), type(row)) == (Episode, Row)
    for record, name in ((trial, "episodes"), (episode, "reward"), (row, "penalty")):
        with pytest.raises(FrozenInstanceError):
            setattr(record, name, 0)


def test_a_run_keeps_its_hooks_and_bounds_across_a_resume_and_a_move():
    flags = f"{HOOKS} --updates-per-iteration 2"
    run(f"{flags} --iterations 4", "unbroken")
    run(flags)
    run("--resume --iterations 3", sizes="")
    with pytest.raises(
        UsageError, match=r"--advantage mine\.py:noise, since it began with mine\.py:advantage"
    ):
        run("--resume --advantage mine.py:noise", sizes="")
    os.rename("mine.py", "moved.py")
    run(f"--resume --iterations 4 {HOOKS.replace('mine', 'moved')}", sizes="")
    assert ending("run") == ending("unbroken")

    bounds = "--clip-low 0.01 --clip-high 0.02 --updates-per-iteration 2"
    run(bounds, "clipped")
    run("--resume --iterations 4", "clipped", sizes="")
    assert ending("clipped") == ending(run(f"{bounds} --iterations 4", "clipped-unbroken"))
    usual = run("--updates-per-iteration 2 --iterations 4", "usual")
    tight, wide = (
        sum(line["clip_fraction"] for line in read(f"{o}/metrics.jsonl")) for o in ("clipped", usual)
    )
    assert tight > wide


# With two groups, two steps and 16 remembered episodes an iteration, each fails within the third.
@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("advantage:5:raises", "raised KeyError: 'oops'"),
        ("advantage:4:shape", "must return a list for each of the 4 trials, got a list of 3"),
        ("advantage:4:nan", "returned NaN for a row of trial 0"),
        ("loss:4:shape", "must return a loss for each token"),
        ("loss:5:raises", "raised KeyError: 'oops'"),  # after a step has changed the weights
        ("loss:5:nan", "returned NaN or infinity"),
        ("memory:40:raises", "raised KeyError: 'oops'"),
        ("memory:32:shape", "must return a string, got None"),
    ],
)
def test_a_failing_hook_is_named_and_the_run_goes_on_from_where_it_was(fault, problem, monkeypatch, capsys):
    flags, name = f"{HOOKS} --updates-per-iteration 2 --iterations 4 --save-every 0", fault.split(":")[0]
    with monkeypatch.context() as patch, exits(2):
        patch.setenv("FAULT", fault)
        run_command(lambda: run(flags))
    printed = capsys.readouterr()
    *trace, last = printed.err.splitlines()
    assert last.startswith(f"error: --{name} mine.py:{name} {problem}")
    assert any("mine.py" in line for line in trace) == ("raises" in fault)
    assert "Iteration 2 is saved" in printed.out
    assert os.listdir("run/checkpoints") == ["000002"]
    assert ending(run(f"{flags} --resume")) == ending(run(flags, "unbroken"))


def test_a_failing_loss_also_undoes_the_discriminators_step(monkeypatch):
    flags = "--algo stepagent-inverse --env tictactoe --loss mine.py:loss --iterations 3"
    monkeypatch.setenv("FAULT", "loss:1:raises")
    with pytest.raises(UsageError, match="raised KeyError"):
        run(flags)
    monkeypatch.delenv("FAULT")
    assert ending(run(f"{flags} --resume")) == ending(run(flags, "unbroken"))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("pass", "must return a list for each of the 4 trials, got None"),
        ("return [1.0] * len(group)", "must return a list with an advantage for each of the"),
        ("return [[0.0] for trial in group]", "rows of trial 0, got a list of 1"),
        ("return [['1'] * len(trial.rows) for trial in group]", "returned '1' for a row of trial 0"),
        ("return [[1e39] * len(trial.rows) for trial in group]", "returned 1e+39 for a row of trial 0"),
        ("group.reverse(); return [[1] * len(trial.rows) for trial in group]", "changed the list"),
        ("raise SystemExit", "raised SystemExit"),
    ],
)
def test_advantages_that_cannot_be_trusted_are_refused(body, problem):
    with pytest.raises(UsageError, match=f"--advantage own.py:f .*{re.escape(problem)}"):
        run("--advantage " + written(f"def f(group):\n    {body}"))


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--advantage mine.py:advantage --reward-scale 2", "--reward-scale has no effect on the advantages"),
        ("--loss mine.py:loss --clip-high 0.3", "--clip-high has no effect with --loss"),
        ("--memory mine.py:memory --episodes 1 --eval-episodes 2", "--memory has no effect on training"),
        ("--clip-high 0.3", "--clip-high has no effect with --updates-per-iteration 1"),
        ("--config mine.yaml", "--clip-low has no effect with --updates-per-iteration 1"),
        ("--loss own.py:g", "--loss own.py:g gave no token a gradient"),
        ("--loss own.py:f", "--loss own.py:f gave no token a gradient"),
    ],
)
def test_a_hook_that_leaves_something_idle_gets_a_warning(flags, warning, capsys):
    written(
        "def f(tokens): return -tokens.advantage * tokens.logp.detach()\n"
        "def g(tokens): return tokens.old_logp * tokens.old_logp.clone().requires_grad_()"
    )
    Path("mine.yaml").write_text("clip_low: 0.1")
    run(flags)
    assert capsys.readouterr().err.count(warning) == 1


def test_what_a_hook_keeps_does_not_reach_the_next_run_of_the_process():
    counting = "calls = []\ndef f(group): calls.append(1); return [[len(calls)] * len(t.rows) for t in group]"
    for out in ("first", "second"):
        assert {row["advantage"] for row in rows_of(run(f"--advantage {written(counting)}", out))} == {
            1,
            2,
            3,
            4,
        }


def test_a_memory_that_is_named_from_another_folder_is_the_same_memory(monkeypatch, capsys):
    run("--memory mine.py:memory")
    monkeypatch.chdir("run")
    with pytest.raises(
        UsageError, match=rf"--memory mine\.py:memory: there is no file mine\.py in {os.getcwd()}"
    ):
        evaluate.main(["."])
    capsys.readouterr()
    evaluate.main([".", "--memory", "../mine.py:memory", "--eval-trials", "2"])
    assert not capsys.readouterr().err


def test_an_expert_and_a_person_are_shown_the_users_memory(monkeypatch, capsys):
    flags = "--env toy_envs:Taught --episodes 2 --memory mine.py:memory"
    last = rows_of(run(f"{flags} --algo sft"))[-1]
    assert "Round 1: [go/go +2]" in AutoTokenizer.from_pretrained("run/model").decode(last["prompt_ids"])
    monkeypatch.setattr("sys.stdin", io.StringIO("go\nstay\n"))
    play.main(flags.split())
    assert "Round 1: [go/stay +1]" in capsys.readouterr().out


def test_on_iteration_hears_each_line_and_may_end_the_run_which_can_then_go_on():
    heard = []

    def listen(metrics):
        heard.append(metrics)
        return metrics["iteration"] == 2

    config = Config(**SIZES | {"eval_trials": 8}, out="run", resume=True)
    train_with(config, on_iteration=listen)
    assert heard == read("run/metrics.jsonl")
    assert ending("run") == ending(run("--eval-trials 8", "two"))
    assert (os.listdir("run/checkpoints"), Path("run/model/iteration.txt").read_text()) == (["000002"], "2\n")
    train_with(config, on_iteration=listen)
    assert heard == read("run/metrics.jsonl")
    assert ending("run") == ending(run("--eval-trials 8 --iterations 4", "four"))


def test_an_on_iteration_that_raises_is_named_and_its_iteration_is_saved():
    def watch(metrics):
        return metrics["iteration"] == 3 and metrics["missing"]

    with pytest.raises(UsageError, match="on_iteration watch raised KeyError: 'missing'") as raised:
        train_with(Config(**SIZES, out="run"), on_iteration=watch)
    assert isinstance(raised.value.__cause__, KeyError)
    assert os.listdir("run/checkpoints") == ["000003"]
    train.main(["--resume", "--out", "run"])
    assert ending("run") == ending(run("--iterations 4", "unbroken"))
