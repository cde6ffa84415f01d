"""Each way of not learning gets its own warning, and noise gets none."""

import random
import re

import pytest
import torch

from mage_fast.run.diagnosis import Diagnosis
from mage_fast.settings.facts import ModelFacts
from mage_fast.settings.resolved import Settings, part_of
from resolving import resolved_draft
from running import run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
KINDS = "no reward yet|no signal yet|curve is flat|drowns the reward|never explores|collapsed|were invalid"
SMALL = "--groups 2 --group-size 4 --eval-trials 0"


@pytest.mark.parametrize(
    ("flags", "kind", "flag"),
    [
        ("--env toy_envs:Echo --env-option pays=0 --iterations 12", "no reward yet", "--groups"),
        ("--env toy_envs:Constant --iterations 2", "no signal yet", "--groups"),
        (
            "--env toy_envs:Constant --env-option by_task=true --algo grpo --iterations 2",
            "no signal yet",
            "--group-size",
        ),
        (
            "--env bandit --env-option scale=1000 --advantage hooks:sign --iterations 20",
            "drowns the reward",
            "--exploration",
        ),
        ("--env toy_envs:Doors --lr 0 --iterations 20", "curve is flat", "--lr"),
        ("--env toy_envs:Doors --entropy-coef 50 --iterations 20", "drowns the reward", "--entropy-coef 50"),
        ("--env toy_envs:Doors --exploration 50 --iterations 20", "drowns the reward", "--exploration 50"),
        (
            "--env toy_envs:Doors --lr 0 --temperature 0.001 --iterations 10",
            "never explores",
            "--temperature",
        ),
        ("--actions text --max-reply-tokens 2 --iterations 12", "were invalid", "--actions choice"),
    ],
)
def test_a_run_is_told_why_it_does_not_learn_and_what_to_change(flags, kind, flag, capsys):
    run(flags, sizes=SMALL)
    (warning,) = capsys.readouterr().err.splitlines()
    assert (re.findall(KINDS, warning), flag in warning) == ([kind], True)


@pytest.mark.parametrize(
    "flags",
    [
        "--env toy_envs:Echo --env-option pays=0 --iterations 1",
        "--actions text --max-reply-tokens 2 --iterations 1",
        "--env toy_envs:Echo --iterations 30",
        "--env lock --episodes 1 --groups 1 --group-size 2 --iterations 15",
    ],
)
def test_one_iteration_a_solved_task_and_a_sparse_one_get_no_warning(flags, capsys):
    run(flags, sizes=SMALL)
    assert not capsys.readouterr().err


def test_a_resumed_run_remembers_its_curve(capsys):
    run("--env toy_envs:Doors --lr 0 --iterations 19", sizes=SMALL)
    assert not capsys.readouterr().err
    run("--resume --iterations 20", sizes="")
    assert "the curve is flat" in capsys.readouterr().err


def kinds_for(levels, seed, noise=0.05, scale=1, ceilings=None, first=None, unpaid=0):
    """Of a curve with these levels and Gaussian noise, checked after every iteration."""
    draft = resolved_draft(ModelFacts(True, 64, False), iterations=len(levels))
    diagnosis, rng = (
        Diagnosis(part_of(Settings, vars(draft.config)), torch.float32, [{}]),
        random.Random(seed),
    )
    usual = {"success_by_episode": [0.3], "entropy": 0.5, "entropy_share": 0.6, "ceilings": ceilings or {}}
    said = []
    for iteration, level in enumerate(levels, start=1):
        size = scale * (iteration > unpaid)
        returns = [size * rng.gauss(mean, noise) for mean in (level if first is None else first, level)]
        line = {"iteration": iteration, "return_by_episode": returns, "reward_deviation": size / 2}
        said += diagnosis.of_the_curve(usual | line)
    return re.findall(KINDS, " ".join(dict.fromkeys(said)))


RISE = [0.1 + 0.016 * n for n in range(50)]


@pytest.mark.parametrize("scale", [0.001, 1000])
@pytest.mark.parametrize(
    ("levels", "kinds"),
    [
        ([0.1] * 100 + RISE + [0.9] * 150, []),
        (RISE + [0.9] * 50 + [0.4] * 12 + [0.9] * 50, []),
        (RISE + [0.9] * 50 + [0.0], []),
        (RISE + [0.9] * 150 + [0.4] * 8, ["collapsed"]),
        ([0.9] * 20 + [0.1] * 280, ["collapsed"]),
        ([0.1] * 300, ["curve is flat"]),
    ],
    ids=["late rise", "a dip", "unlucky at the end", "late fall", "a good start is lost", "flat"],
)
def test_a_curve_is_told_from_its_noise(levels, kinds, scale):
    assert [kinds_for(levels, seed, scale=scale) for seed in range(3)] == [kinds] * 3


def test_a_small_fall_that_lasts_is_a_collapse_too():
    rise = [level / 4 for level in RISE] + [0.225] * 30
    assert kinds_for(rise + [0.15] * 30, 0, noise=0.01) == ["collapsed"]
    assert kinds_for(rise + [0.15] * 10 + [0.225] * 20, 0, noise=0.01) == []


def test_a_plateau_is_flat_only_if_it_is_far_below_the_best():
    ceilings = {"memoryless": 0.9, "optimal": 2.0}
    assert kinds_for(RISE + [0.9] * 250, 0, ceilings=ceilings) == ["curve is flat"]
    assert kinds_for([2.0] * 300, 0, ceilings=ceilings) == []


def test_a_model_that_already_gains_from_its_memory_is_not_stuck():
    assert kinds_for([1.0] * 300, 0, first=1 / 3) == []


def test_a_first_reward_does_not_end_the_watch():
    assert kinds_for([0.01] * 300, 0, unpaid=12) == ["no reward yet", "curve is flat"]
