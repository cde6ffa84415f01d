"""A user's environment: the manual's example, and the mistakes that are easy to make in it."""

import json
import re
from pathlib import Path

import pytest

from mage_fast import train
from mage_fast.errors import UsageError

MANUAL = (Path(__file__).parents[1] / "docs/environments.md").read_text()
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
RULES = 'rules = "One door hides a prize."'


def train_on(source, folder, flags):
    (folder / "doors.py").write_text(source)
    train.main(["--env", f"{folder}/doors.py:Doors", "--out", f"{folder}/run", *flags.split()])
    return json.loads((folder / "run/eval.json").read_text())


def test_the_example_learns_to_find_the_prize(tmp_path):
    results = train_on(EXAMPLE, tmp_path, "--env-option doors=2")
    first, _, last = results["return_by_episode"]
    assert first < 0.65 < 0.95 < last


def test_a_class_may_take_any_option(tmp_path):
    source = EXAMPLE.replace("doors: int = 3", "doors: int = 3, **more")
    assert train_on(source, tmp_path, "--env-option colour=red --iterations 1")["trials"] == 128


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("legal_actions=self.doors", 'legal_actions=("left")', "tuple of strings"),
        ("legal_actions=self.doors", "legal_actions=(0, 1)", "tuple of strings"),
        ("reward=float(won)", "reward=None", "reward of None"),
        ("reward=float(won)", 'reward=float("nan")', "reward of nan"),
        ("return self.restart()", 'return "Pick."', "must return a mage_fast.Step"),
        ('Step("Pick a door."', "Step(None", "must be strings"),
        ("seed: int, split: Split", "seed", "reset(self, seed, split)"),
        (RULES, f"{RULES}; population = dict(a=1)", "reset(self, seed, split, opponent, seat)"),
        (RULES, f"{RULES}; population = ['a']", "population must be a dict"),
        (RULES, f"{RULES}; max_turns = None", "max_turns must be a positive integer"),
        (RULES, "def rules(self): ...", "rules must be a string"),
    ],
)
def test_a_mistake_is_named(tmp_path, right, wrong, cause):
    assert right in EXAMPLE
    with pytest.raises(UsageError, match=re.escape(cause)):
        train_on(EXAMPLE.replace(right, wrong), tmp_path, "--iterations 1")
