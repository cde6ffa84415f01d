"""`--env mix:FILE`."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from mage_fast import api, doctor, train
from mage_fast.base.errors import UsageError
from mage_fast.envs.host.loading import load_env
from mage_fast.envs.host.mixture import read_mixture
from mage_fast.envs.host.tasks import training_tasks
from places import ROOT
from running import ending, read, rows_of, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
THREE = "- {env: kuhn, weight: 3}\n- env: bandit\n- {env: lock, held_out: true}"


def mixed(text, flags="", out="run"):
    Path("games.yaml").write_text(text)
    return run(f"--env mix:games.yaml --groups 4 {flags}", out)


def test_environments_come_up_by_weight_and_each_deals_its_own_tasks_evenly():
    Path("games.yaml").write_text(THREE)
    env = load_env("mix:games.yaml", {})
    tasks = [task for iteration in range(1, 25) for task in training_tasks(env, 0, iteration, 4)]
    assert tasks == training_tasks(env, 0, 1, 96)
    assert Counter(task.env for task in tasks) == {"kuhn": 72, "bandit": 24}
    assert set(Counter((t.opponent, t.seat, t.seed % 6) for t in tasks if t.env == "kuhn").values()) == {2}
    assert len({task.seed % 24 for task in tasks if task.env == "bandit"}) == 24


def test_a_run_names_each_trials_environment_and_evaluates_each(capsys):
    mixed(THREE, "--eval-trials 24")
    trials = read("run/trials.jsonl")
    assert len({(trial["iteration"], trial["group"], trial["env"]) for trial in trials}) == 2 * 4
    assert {trial["env"]: trial["opponent"] is None for trial in trials} == {"kuhn": False, "bandit": True}
    assert read("run/metrics.jsonl")[0]["return_by_env"].keys() == {"kuhn", "bandit"}
    results = read("run/eval.json")
    assert ([*results["by_env"]], [*results["held_out"]], results["trials"]) == (
        ["kuhn", "bandit"],
        ["lock"],
        24,
    )
    assert results["held_out"]["lock"] == api.evaluate("run", env="lock")
    assert results["by_env"]["kuhn"] == api.evaluate("run", env="kuhn")
    assert api.evaluate("run") == results
    assert re.search(r"lock \(held out\) +24 ", capsys.readouterr().out)
    assert "return in bandit" in Path("run/report.html").read_text()


@pytest.mark.parametrize("algo", ["mage", "rloo"])
def test_the_size_of_one_environments_rewards_changes_neither_the_update_nor_the_best_model(algo):
    for scale in (1, 1024):
        text = f"- drift\n- {{env: bandit, options: {{scale: {scale}}}}}"
        mixed(text, f"--algo {algo} --no-show-outcome --eval-every 1 --eval-trials 16", f"by{scale}")
    small, large = ([row["advantage"] for row in rows_of(out)] for out in ("by1", "by1024"))
    assert any(small)
    assert small == large
    assert ending("by1")[1]["model/model.safetensors"] == ending("by1024")[1]["model/model.safetensors"]
    assert any(line["score"] for line in read("by1/evals.jsonl"))
    assert [line["score"] for line in read("by1/evals.jsonl")] == [
        e["score"] for e in read("by1024/evals.jsonl")
    ]


@pytest.mark.parametrize("flags", ["", f"--advantage {ROOT}/examples/last_episode.py:advantages"])
def test_advantages_are_as_large_in_each_even_if_one_pays_much_for_nothing(flags):
    Path("generous.py").write_text(
        "from dataclasses import replace\nfrom mage_fast.envs.suite import Drift\n"
        "class Generous(Drift):\n"
        "    def step(self, action): return replace(s := super().step(action), reward=s.reward + 99)"
    )
    mixed("[bandit, 'generous.py:Generous']", f"--iterations 1 --group-size 8 {flags}")
    for env in ("bandit", "generous.py:Generous"):
        rows = [row for trial in read("run/trials.jsonl") if trial["env"] == env for row in trial["rows"]]
        assert sum(row["advantage"] ** 2 for row in rows) == pytest.approx(len(rows))


def test_one_that_is_held_out_does_not_change_the_defaults():
    outs = mixed("[lock]", out="alone"), mixed("[lock, {env: tictactoe, held_out: true}]", out="beside")
    assert read(f"{outs[0]}/config.json")["defaults"] == read(f"{outs[1]}/config.json")["defaults"]


def test_each_keeps_its_turn_limit_unless_the_flag_is_given():
    text, flags = "[bandit, pennies]", "--actions text --max-reply-tokens 1 --episodes 1"
    turns = [
        {trial["env"]: len(trial["rows"]) for trial in read(f"{mixed(text, flags + more, out)}/trials.jsonl")}
        for more, out in (("", "own"), (" --max-turns 2", "given"))
    ]
    assert turns == [{"bandit": 1, "pennies": 3}, {"bandit": 2, "pennies": 2}]


def test_experts_workers_and_choice_options_work_within_it():
    mixed("[tictactoe, sokoban]", "--algo sft --env-workers 1 --iterations 1")
    assert {trial["env"] for trial in read("run/trials.jsonl")} == {"tictactoe", "sokoban"}
    assert read("run/metrics.jsonl")[0]["unusable_expert_rows"] == 0


def test_a_league_joins_the_games_for_two_and_it_resumes_unless_the_file_has_changed():
    flags = "--league 1 --league-every 1 --mix-opponents"
    mixed(THREE, f"{flags} --iterations 3", "whole")
    assert "kuhn: snapshot-2" in read("whole/metrics.jsonl")[-1]["return_by_opponent"]
    mixed(THREE, flags)
    Path("games.yaml").write_text(THREE.replace("3", "2"))
    with pytest.raises(UsageError, match="the mixture has changed"):
        train.main(["--resume", "--out", "run", "--iterations", "3"])
    Path("games.yaml").write_text(f"# Only a comment is new.\n{THREE}")
    train.main(["--resume", "--out", "run", "--iterations", "3"])
    assert ending("run") == ending("whole")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it(encoding):
    typed = "# Mine\r\n\r\n- Env: kuhn\r\n  Weight: '3'\r\n  options:\r\n"
    typed += "- bandit\r\n-\r\n- {env: lock, held-out: yes}"
    Path("typed.yaml").write_bytes(typed.encode(encoding))
    Path("clean.yaml").write_text(THREE)
    typed, clean = (read_mixture(Path(name)) for name in ("typed.yaml", "clean.yaml"))
    assert [(name, *entry[:3]) for name, entry in typed.items()] == [(n, *e[:3]) for n, e in clean.items()]


def test_the_same_environment_twice_is_told_apart_by_its_options():
    Path("games.yaml").write_text("- lock\n- {env: lock, options: {scale: 2, api_key: hunter2}}")
    assert [*read_mixture(Path("games.yaml"))] == ["lock", "lock (scale=2, api_key=<secret>)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a list"),
        ("kuhn: 1", "must be a list"),
        ("- [", "games.yaml: line"),
        ("- lock\n- {env: kuhn, wieght: 2}", "entry 2: unknown key 'wieght': did you mean weight"),
        ("- {weight: 2}", "entry 1: it has no env"),
        ("- {env: lock, weight: 0}", "entry 1: weight must be above 0"),
        ("- {env: lock, weight: -1}", "entry 1: weight must be at least 0"),
        ("- env: lock\n  weight: 0,5", "entry 1: weight must be a finite number"),
        ("- {env: lock, held_out: true}", "no environment to train on"),
        ("- env: lock\n  held_out:", "entry 1: held_out must be true or false"),
        ("[lock, lock]", "entry 2 repeats lock"),
        ("[lock, khun]", "entry 2: unknown environment 'khun'"),
        ("- {env: lock, options: {size: 3}}", "entry 1: unknown environment option 'size'"),
        ("- mix:games.yaml", "cannot hold another"),
        ("- lock\n" * 300, "the limit is 256"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_named_with_its_entry(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        mixed(text)
    assert not Path("run").exists()


def test_flags_that_do_not_suit_it_are_refused():
    with pytest.raises(UsageError, match="does not reach into a mixture"):
        mixed(THREE, "--env-option scale=2")
    with pytest.raises(UsageError, match="needs an expert, and lock, in mix"):
        mixed("[tictactoe, lock]", "--algo sft")
    with pytest.raises(UsageError, match="moves_per_turn=3, of sokoban, needs --actions text"):
        mixed("- {env: sokoban, options: {moves_per_turn: 3}}", "--actions choice")


def test_code_that_a_strangers_mixture_names_is_vetted():
    run()
    Path("run/game.py").write_text("open('ran', 'w')")
    Path("run/games.yaml").write_text("[kuhn, 'run/game.py:Game']")
    Path("run/config.json").write_text(json.dumps(read("run/config.json") | {"env": "mix:run/games.yaml"}))
    with pytest.raises(UsageError, match="is inside the run's folder"):
        api.evaluate("run")
    assert not Path("ran").exists()


def test_a_module_called_mix_still_loads(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("mix.py").write_text("from mage_fast.envs.suite import Lock")
    assert load_env("mix:Lock", {}).max_turns == 2


def test_the_doctor_checks_each(capsys):
    Path("games.yaml").write_text("[bandit, {env: lock, held_out: true}]")
    doctor.main(["--env", "mix:games.yaml"])
    assert re.findall(r"\n(\w+)\nsteps +ok", capsys.readouterr().out) == ["bandit", "lock"]
