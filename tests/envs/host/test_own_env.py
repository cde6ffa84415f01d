"""A user's environment: the shipped example, its page, and the mistakes that are easy to make in it."""

import re
import shlex
import shutil
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest

from mage_fast import doctor
from mage_fast.base.errors import UsageError
from mage_fast.envs.host.instances import reset
from mage_fast.envs.host.loading import load_env
from mage_fast.records import Task
from places import ROOT
from running import exits, read, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
EXAMPLE, PAGE = (ROOT / "examples/doors.py").read_text(), (ROOT / "docs/own-environment.md").read_text()
TURNS, DRAW = "max_turns = 1", "random.Random(seed).choice(self.doors)"
COUNTING = DRAW, f"{DRAW}; self.count = map(str, range(9))"
RESTART = '"""Starts the next episode of the same task."""'


def edited(*changes):
    source = EXAMPLE
    for right, wrong in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    Path("doors.py").write_text(source)
    return "--env doors.py:Doors"


def test_the_page_shows_the_example():
    assert re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) == [EXAMPLE]


@pytest.mark.slow
def test_the_pages_commands_work(capsys):
    shutil.copytree(ROOT / "examples", "examples")
    commands = re.findall(r"^    python -m (mage_fast\.\w+) (.*)", PAGE, re.MULTILINE)
    for module, flags in commands:
        shorter = " --iterations 100 --decay-iterations 100 --eval-trials 400" * module.endswith("train")
        import_module(module).main([*shlex.split(flags + shorter), "--device", "cpu"])
    assert capsys.readouterr().out.count(" ok ") == 7

    first, _, last = read("runs/doors/eval.json")["return_by_episode"]
    assert first < 0.65 < 0.95 < last


def test_a_class_may_take_any_option():
    flags = edited("doors: int = 3", "doors: int = 3, **more")
    assert read(run(f"{flags} --env-option colour=red") + "/config.json")["env_option"] == {"colour": "red"}


def test_a_file_runs_in_workers_too():
    assert read(run(f"{edited()} --env-workers 2") + "/metrics.jsonl")[-1]["trials"] == 8


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ('.", legal_actions=self.doors', '.", legal_actions=("left")', "tuple of strings"),
        ('.", legal_actions=self.doors', '.", legal_actions=(0, 1)', "tuple of strings"),
        ("reward=float(won)", "reward=None", "reward of None"),
        ("reward=float(won)", 'reward=float("nan")', "reward of nan"),
        ("return self.restart()", 'return "Pick."', "must return a mage_fast.Step"),
        ('"A prize!" if won else "Empty."', "None", "must be strings"),
        ("seed: int, split: Split", "seed", "reset(self, seed, split)"),
        (TURNS, "population = dict(a=1)", "reset(self, seed, split, opponent, seat)"),
        (TURNS, "population = ['a']", "population must be a dict"),
        (TURNS, "max_turns = None", "max_turns must be a positive integer"),
        (TURNS, "default_workers = -1", "default_workers must be 0 or a positive integer"),
        (TURNS, "def rules(self): ...", "rules must be a string"),
        ("doors: int = 3", "doors: int = 1", "doors must be at least 2"),
    ],
)
def test_a_mistake_is_named(right, wrong, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        run(edited(right, wrong))


@pytest.mark.parametrize(
    ("changes", "check", "cause"),
    [
        ((DRAW, "random.choice(self.doors)"), "same seed", "from its seed alone"),
        ((DRAW, "self.doors[0]"), "other seeds", "ignore its seed"),
        ((DRAW, "random.Random(0).choice(self.doors)"), "other seeds", "ignore its seed"),
        (
            (
                "return self.restart()",
                "first = self.restart(); self.fresh = True; return first",
                RESTART,
                'self.prize = random.choice(self.doors) if hasattr(self, "fresh") else self.prize',
            ),
            "restart",
            "draw any new chance from reset's seed",
        ),
        (
            ('.", legal_actions', '.", task=next(self.count), legal_actions', *COUNTING),
            "restart",
            "keep the task",
        ),
        ((DRAW, "self.doors[seed]"), "steps", "IndexError"),
        ((TURNS, "max_turns = 2", "done=True", "done=won"), "steps", "every step must"),
        (
            (TURNS, "variants = ({'doors': 4},)", DRAW, f"{DRAW}; 1 / (4 - len(self.doors))"),
            "held out",
            "doors=4",
        ),
        ((DRAW, f"{DRAW}; self.rules = str(random.random())"), "same seed", "from its seed alone"),
        (("reward=float(won)", 'reward=float("inf") if won else 0.0'), "steps", "reward of inf"),
        (("reward=float(won)", "reward=1 / (not won)"), "steps", "doors.py"),
        ((DRAW, "self.doors[hash(str(seed)) % 3]"), "other process", "hash()"),
        ((f"self.prize = {DRAW}", f"type(self).prize = {DRAW}"), "side by side", "disturb each other"),
        (("return self.prize", "return 'left'"), "expert", "'left' was refused"),
    ],
)
def test_the_doctor_finds_a_mistake(changes, check, cause, capsys):
    with exits(1):
        doctor.main(edited(*changes).split())
    printed = capsys.readouterr().out
    assert re.findall(r"^(.*?) +FAILED", printed, re.MULTILINE) == [check]
    assert cause in printed


@pytest.mark.parametrize(
    ("changes", "change"),
    [
        (
            (
                f"self.prize = {DRAW}",
                "self.rng = random.Random(seed)",
                RESTART,
                "self.prize = self.rng.choice(self.doors)",
            ),
            "text was",
        ),
        (('.", legal_actions', '.", hint=next(self.count), legal_actions', *COUNTING), "hint was"),
        (None, "text was 'Card"),
    ],
)
def test_the_doctor_notes_chance_that_a_restart_draws_anew(changes, change, capsys):
    doctor.main((edited(*changes) if changes else "--env kuhn --env-option redeal=true").split())
    assert re.search(f"^restart +note .*not for a new task.*{change}", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('"red door " * 50_000', r"says 100,0\d\d tokens before its first turn"),
        ('"x" * 2**23', "at most 4,194,304 characters"),
    ],
)
def test_a_giant_observation_is_refused_before_the_run_starts(text, cause):
    with pytest.raises(UsageError, match=cause):
        run(edited("""f"Pick a door: {', '.join(self.doors)}.\"""", text))
    assert not Path("run").exists()


def test_the_doctor_finds_a_task_in_the_rules(capsys):
    doctor.main(edited(DRAW, 'self.doors[0]; self.rules = f"Room {seed}."').split())
    assert "FAILED" not in capsys.readouterr().out


def test_a_bug_in_the_constructor_keeps_its_traceback():
    with pytest.raises(UsageError, match="cannot create environment") as error:
        run(edited("range(doors)", "range(None)"))
    assert 'doors.py", line' in error.value.trace


def test_a_file_may_import_its_neighbours_and_define_dataclasses(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("task").mkdir()
    Path("task/prizes_beside.py").write_text("PRIZE = 7.0")
    more = (
        "from prizes_beside import PRIZE\nfrom dataclasses import *\n@dataclass\nclass Note:\n    text: 'str'"
    )
    edited("import random", f"import random\n{more}", "float(won)", "PRIZE")
    shutil.move("doors.py", "task")
    out = run("--env task/doors.py:Doors --env-workers 1 --iterations 1")
    assert read(f"{out}/metrics.jsonl")[0]["return_by_episode"] == [7, 7, 7]


def test_an_edit_reaches_no_worker_of_a_run_that_has_begun():
    edited("float(won)", "1.0")
    with closing(load_env("doors.py:Doors", {}, workers=1)) as env:
        edited("float(won)", "-5.0")

        def play(instance):
            yield from reset(Task(0, "train"), instance)
            return (yield from instance.call("step", "0")).reward

        assert env.run([env.using(play)]) == [1]
    env = load_env("doors.py:Doors", {})
    assert env.run([env.using(play)]) == [-5]


def test_the_doctor_finds_instances_that_cannot_share_a_worker(capsys):
    changes = (TURNS, f"{TURNS}; thread_safe = True", f"self.prize = {DRAW}", f"type(self).prize = {DRAW}")
    with exits(1):
        doctor.main(f"{edited(*changes)} --env-workers 2".split())
    assert re.findall(r"^(.*?) +FAILED", capsys.readouterr().out, re.MULTILINE) == ["threads"]


def test_the_doctor_names_a_missing_method():
    with pytest.raises(UsageError, match="has no restart"):
        doctor.main(edited("def restart", "def begin").split())


@pytest.mark.parametrize("env", ["kuhn", "tictactoe", "sokoban", "minesweeper"])
def test_the_doctor_passes_the_games(env, capsys):
    doctor.main(["--env", env])
    assert capsys.readouterr().out.count(" ok ") >= 6
