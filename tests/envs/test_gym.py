"""Gymnasium-style environments: a user's own, and GEM's."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mage_fast import doctor
from mage_fast.base.errors import UsageError
from mage_fast.base.user_code import pinned_files
from mage_fast.envs.gym import Gem, Gym
from mage_fast.envs.host.finding import env_factory
from mage_fast.envs.host.loading import load_env
from places import ROOT
from running import exits, read, rows_of, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
engines = pytest.mark.engines

# Like GEM's and TextArena's games, it seeds and draws from the process-wide generators.
DICE = """
import random

import numpy as np

random.seed(1)


class Dice:
    rules = "Stop when the sum is even."
    max_turns = 4

    def __init__(self, sides: int = 1000):
        self.sides, self.bonus, self.closed = sides, random.randrange(sides), False

    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        np.random.seed(seed)
        self.seed = seed
        return self.roll(), {"legal_actions": ["roll", "stop"]}

    def step(self, action):
        if action == "stop":
            return "Stopped.", np.float32(self.total % 2 == 0), np.True_, False, {}
        return self.roll(), 0, False, False, {"legal_actions": ["roll", "stop"], "suffix": "Again?"}

    def roll(self):
        self.total = self.bonus + random.randrange(self.sides) + np.random.randint(self.sides)
        return f"Sum {self.total}"

    def close(self):
        self.closed = True
"""
GUESS = "game:GuessTheNumber-v0-easy"
SUMS = "rg:chain_sum"


def dice(right="", wrong="", **options):
    assert right in DICE
    Path("dice.py").write_text(DICE.replace(right, wrong))
    return env_factory("gym:dice.py:Dice", options)()


def life(make, seed, actions):
    """A trial, one call at a time."""
    env = make()
    yield None
    yield env.reset(seed, "train")
    for _ in range(2):
        for action in actions:
            yield env.step(action)
        yield env.restart()


def shared_draws():
    return random.random(), random.gauss(), np.random.random(), np.random.normal()


def seed_shared(seed):
    random.seed(seed)
    np.random.seed(seed)


SLIDES = ["left", "down", "right", "up"] * 2


@pytest.mark.parametrize(
    ("make", "actions"),
    [
        (dice, ["roll"] * 4),
        pytest.param(lambda: Gem("game:Game2048-v0-hard"), SLIDES, marks=engines),
        pytest.param(lambda: Gem("game:Sokoban-v0-easy"), SLIDES, marks=engines),
        pytest.param(lambda: Gem("game:Minesweeper-v0-hard"), ["flag 0 0", "reveal 4 4"], marks=engines),
    ],
)
def test_interleaved_instances_disturb_neither_each_other_nor_the_trainer(make, actions):
    alone = [list(life(make, seed, actions)) for seed in range(3)]
    assert alone[0] != alone[1] != alone[2]
    episode = len(actions) + 1
    assert all(steps[1 : 1 + episode] == steps[1 + episode : -1] for steps in alone)
    seed_shared(5)
    undisturbed = [shared_draws() for _ in alone[0]]

    seed_shared(5)
    together, draws = [], []
    for steps in zip(*(life(make, seed, actions) for seed in range(3)), strict=True):
        together.append(steps)
        draws.append(shared_draws())
    assert together == list(zip(*alone, strict=True))
    assert draws == undisturbed


@engines
def test_without_the_adapter_one_gem_game_does_disturb_another():
    import gem

    def boards(with_neighbour):
        env, neighbour = gem.make("game:Game2048-v0-hard"), gem.make("game:Game2048-v0-hard")
        env.reset(seed=0)
        if with_neighbour:
            neighbour.reset(seed=1)
        return [env.step(f"\\boxed{{{action}}}")[-1] for action in SLIDES]

    assert boards(False) == boards(False) != boards(True)


def test_the_generators_are_given_back_after_an_exception():
    env = dice('if action == "stop"', "if 1 / 0")
    env.reset(0, "train")
    seed_shared(5)
    expected = shared_draws()
    seed_shared(5)
    with pytest.raises(ZeroDivisionError):
        env.step("roll")
    assert shared_draws() == expected


def test_steps_options_and_attributes_carry_over():
    env = dice(sides="1")
    assert (env.rules, env.max_turns) == ("Stop when the sum is even.", 4)
    first = env.reset(0, "train")
    assert (first.text, first.legal_actions) == ("Sum 0", ("roll", "stop"))
    step = env.step("roll")
    assert (step.hint, step.anchor, step.done) == ("Again?", "Sum 0\nAgain?", False)
    step = env.step("stop")
    assert [(value, type(value)) for value in (step.reward, step.done, step.success)] == [
        (1.0, float),
        (True, bool),
        (True, bool),
    ]
    env.close()
    assert env._env.closed


@pytest.mark.parametrize("ending", ["False, True, {}", 'True, False, {"is_success": False}'])
def test_a_paid_ending_is_no_success_if_it_is_cut_short_or_says_so(ending):
    env = dice("np.True_, False, {}", ending, sides=1)
    env.reset(0, "train")
    step = env.step("stop")
    assert (step.reward, step.done, step.success) == (1, True, False)


def test_the_splits_have_different_seeds_and_say_that_this_is_all():
    env, seeds = dice(), {"train": set(), "test": set()}
    for split, seen in seeds.items():
        for seed in range(100):
            env.reset(seed, split)
            seen.add(env._env.seed)
    assert len(seeds["train"] | seeds["test"]) == 200
    assert "may be alike" in env.caveat


def test_a_module_serves_as_a_file_does(monkeypatch):
    expected = dice().reset(3, "test")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "dice", raising=False)
    assert Gym("dice:Dice").reset(3, "test") == expected


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("class Dice", "class Die", "has no class 'Dice'"),
        ("*, seed=None, options=None", "num_players", "needs methods reset(self, seed)"),
        ("def step", "def act", "and step(self, action)"),
        ('self.roll(), {"legal_actions": ["roll", "stop"]}', "self.roll()", "return (observation, info)"),
        ("0, False, False,", "0, False,", "return (observation, reward, terminated, truncated, info)"),
        ("0, False, False,", "None, False, False,", "must pay a number, got None"),
        ('f"Sum {self.total}"', "[self.total]", "an observation must be text"),
        ("self.seed = seed", "self.bonus += 1", "must start the same task from the same seed"),
    ],
)
def test_a_mistake_is_named(right, wrong, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        list(life(lambda: dice(right, wrong), 0, ["roll"]))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gem.envs.registration", None)
    with pytest.raises(UsageError, match=re.escape('pip install -e ".[gem]"')):
        Gem(GUESS)


def test_an_iteration_trains():
    dice()
    out = run("--env gym:dice.py:Dice --iterations 1")
    assert read(f"{out}/metrics.jsonl")[0]["grad_norm"] > 0
    assert {row["action"] for row in rows_of(out)} == {"roll", "stop"}


@engines
def test_bisection_wins_held_out_numbers_and_a_restart_keeps_the_number():
    env, numbers = Gem(GUESS), set()
    for seed in range(20):
        step, low, high = env.reset(seed, "test"), 1, 10
        while not step.done:
            guess = (low + high) // 2
            step = env.step(str(guess))
            low, high = (guess + 1, high) if "higher" in step.text else (low, guess - 1)
        assert (step.success, step.reward) == (True, 1)
        env.restart()
        assert env.step(f"\\boxed{{{guess}}}").success
        numbers.add(guess)
    assert len(numbers) > 5


@engines
def test_a_near_miss_is_no_success_and_an_unreadable_move_is_invalid():
    env = env_factory(f"gem:{GUESS}", {"max_turns": "1", "max_number": "1000"})()
    assert "between 1 and 1000" in env.reset(0, "train").task
    step = env.step("500")
    assert (env.max_turns, step.done, step.valid, step.success) == (1, True, True, False)
    assert 0.4 < step.reward < 1
    env.restart()
    step = env.step("five")
    assert (step.done, step.valid, step.reward) == (True, False, -0.1)


@engines
def test_a_game_whose_limit_varies_is_never_cut_short():
    env, limits = Gem("game:Minesweeper-v0-random"), set()
    for seed in range(20):
        env.reset(seed, "train")
        limits.add(env._env.max_turns)
    assert min(limits) < max(limits) <= env.max_turns


@engines
def test_questions_are_scored_and_split_by_their_text():
    env = Gem(SUMS, size=30)
    train, test = ({env.reset(seed, split).task for seed in range(60)} for split in ("train", "test"))
    assert min(len(train), len(test)) > 1
    assert not train & test
    assert env.caveat == ""
    terms = re.findall(r"([+-]?) ?(\d+)", env.reset(0, "test").task)
    answer = sum(int(sign + number) for sign, number in terms)
    step = env.step(str(answer))
    assert (step.text, step.reward, step.done, step.success) == ("", 1, True, True)
    env.restart()
    assert not env.step(str(answer + 1)).success


@engines
def test_one_question_cannot_serve_both_splits():
    env = Gem(SUMS, size=1)
    with pytest.raises(UsageError, match="too few different tasks"):
        [env.reset(0, split) for split in ("train", "test")]


@engines
def test_tasks_are_the_same_in_another_process_whose_logging_is_left_alone():
    names = ("game:Sudoku-v0-easy", "game:Sokoban-v0-easy", SUMS)
    source = (
        "import logging; from mage_fast.envs.gym import Gem\n"
        f"print([Gem(name).reset(3, 'test') for name in {names}], logging.root.level, logging.root.handlers)"
    )
    variables = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(ROOT)}
    other = subprocess.check_output([sys.executable, "-c", source], env=variables, text=True)
    assert other == f"{[Gem(name).reset(3, 'test') for name in names]} 30 []\n"


@engines
@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("game:Sudoku-v0-eazy", {}, "did you mean game:Sudoku-v0-easy?"),
        (GUESS, {"max_numbr": 5}, "did you mean max_number?"),
        (GUESS, {"max_number": "many"}, "max_number must be a whole number"),
        ("rg:composite", {}, "cannot create environment gem:rg:composite"),
        ("rg:ransom_note", {}, "export PYTHONHASHSEED=0"),
        ("math:GSM8K", {}, "would load its data set again"),
        ("game:WordSearch-v0-easy", {}, "python -m nltk.downloader words"),
    ],
)
def test_what_gem_cannot_do_is_named(name, options, cause, monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(UsageError, match=re.escape(cause)):
        load_env(f"gem:{name}", options)


@engines
def test_an_iteration_trains_on_gem(monkeypatch):
    """An untrained model never writes action tags, so each reply is read as a guess."""
    monkeypatch.setattr(
        "mage_fast.rollout.chat.ChatFormat.tagged", lambda _, reply, tag: str(len(reply) % 10 + 1)
    )
    out = run(f"--env gem:{GUESS} --iterations 1 --max-reply-tokens 4")
    assert read(f"{out}/metrics.jsonl")[0]["grad_norm"] > 0
    assert {0, 1} <= {row["reward"] for row in rows_of(out)}


def test_a_class_that_says_it_is_thread_safe_gets_no_generators_of_its_own(capsys):
    assert not dice().thread_safe
    pinned_files.clear()
    assert dice("max_turns = 4", "thread_safe = True").thread_safe
    with exits(1):  # so one that does draw from them is found out, with or without workers
        doctor.main(["--env", "gym:dice.py:Dice"])
    assert re.search("^side by side +FAILED", capsys.readouterr().out, re.MULTILINE)


def test_a_wrapper_hides_neither_the_rules_nor_the_turn_limit():
    wrapper = "class Wrapper:\n    def __init__(w, e): w.env, w.reset, w.step = e, e.reset, e.step\n"
    Path("dice.py").write_text(f"{DICE}\n{wrapper}\ndef make(): return Wrapper(Wrapper(Dice()))\n")
    env = env_factory("gym:dice.py:make", {})()
    assert (env.rules, env.max_turns) == ("Stop when the sum is even.", 4)
    assert env_factory("gym:dice.py:make", {}, revision=1)().rules == "Do the task below."
