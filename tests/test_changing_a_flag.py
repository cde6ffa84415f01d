"""Comparing runs by changing one flag: what followed the old choice must follow the new one."""

import json

import pytest

from mage_fast.errors import UsageError
from running import read, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def settings(flags, out):
    config = read(run(flags, out, sizes="--iterations 0 --eval-trials 0") + "/config.json")
    return config | {"out": None}


@pytest.mark.parametrize(
    ("first", "change"),
    [
        ("--algo lamer", "--algo gigpo"),
        ("--algo grpo --lr 0.1", "--algo mage"),
        ("--env tictactoe", "--algo sft"),
        ("", "--env sokoban"),
        ("--env sokoban", "--actions text"),
        ("--env sokoban", "--env-option max_moves=30"),
        ("mage-tictactoe --model tiny", "--algo rloo"),
    ],
)
def test_a_flag_on_a_runs_config_gives_what_it_would_have_on_its_command(first, change):
    assert settings(first, "first") == settings("--config first/config.json", "repeated")
    changed, direct = (
        settings(f"--config repeated/config.json {change}", "a"),
        settings(f"{first} {change}", "b"),
    )
    assert changed == direct


def test_a_value_edited_in_a_runs_config_stays():
    with open("edited.json", "w") as file:
        json.dump(settings("", "first") | {"out": "first", "lr": 0.125}, file)
    assert settings("--config edited.json --algo gigpo", "second")["lr"] == 0.125


@pytest.mark.parametrize(
    ("algo", "unused"),
    [
        ("mage", set()),
        ("gigpo", {"--anchors"}),
        ("grpo", {"--anchors", "--step-gamma"}),
        ("stepagent-inverse", {"--anchors", "--step-gamma", "--reward-scale"}),
        ("sft", {"--anchors", "--step-gamma", "--reward-scale", "--group-size"}),
    ],
)
def test_a_flag_without_effect_is_pointed_out(algo, unused, capsys):
    flags = (
        f"--env tictactoe --algo {algo} --anchors episode --step-gamma 0.5 --reward-scale 2 --group-size 3"
    )
    settings(flags, "run")
    assert {line.split()[1] for line in capsys.readouterr().err.splitlines() if "no effect" in line} == unused


def test_a_saved_model_is_warned_of_prompts_that_are_new_to_it(capsys):
    settings("--env tictactoe --algo sft --episodes 3", "suited")
    settings("--env tictactoe --model suited/model", "a")
    assert not capsys.readouterr().err
    settings("--env tictactoe --algo sft --actions text", "unsuited")
    settings("--env tictactoe --model unsuited/model", "b")
    warnings = capsys.readouterr().err
    assert all(f"trained with {flag}" in warnings for flag in ("--actions text", "--memory none"))
    with pytest.raises(UsageError, match="use --model suited/model"):
        settings("--model suited", "c")
