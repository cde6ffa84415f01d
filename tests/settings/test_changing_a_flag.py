"""Comparing runs by changing one flag: what followed the old choice must follow the new one."""

import json
from pathlib import Path

import pytest

from mage_fast.base.errors import UsageError
from mage_fast.settings.config import SETTINGS, as_flag, type_of
from mage_fast.settings.facts import ModelFacts
from mage_fast.settings.files import read_config_file, stored_settings
from mage_fast.settings.presets import PRESETS
from resolving import resolved_draft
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
        ("", "--entropy-coef 0"),
        ("", "--exploration 0"),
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


BASES = [{}, {"algo": "gigpo"}, {"env": "tictactoe", "algo": "sft"}, {"lora_rank": 2, "memory": "both"}]
OTHER_VALUES = {
    "model": "other",
    "env": "minesweeper",
    "algo": "lamer",
    "memory": "reflection",
    "actions": "text",
    "prompt_format": "plain",
    "anchors": "episode",
    "backend": "native",
    "attention": "varlen",
    "precision": "fp32",
    "export_precision": "fp32",
    "device": "cpu",
    "out": "other",
    "date": "2026-12-25",
    "revision": 1,
    "optimiser": "muon",
    "advantage": "math:sqrt",
    "loss": "math:sqrt",
    "prompts": {"heading": "Try {number}:"},
    "opponent_model": ["rival"],
    "episodes": 5,
    "groups": 5,
    "max_context_tokens": 500,
}


def outcome(*arguments, **flags):
    try:
        return resolved_draft(ModelFacts(False, 576, True), *arguments, **flags).config
    except UsageError:
        return "refused"


@pytest.mark.parametrize(("preset", "first"), [*(({}, base) for base in BASES), (PRESETS["mage-kuhn"], {})])
def test_every_setting_moves_the_same_defaults_on_a_runs_config_as_on_its_command(preset, first):
    """So a rule that reads a setting cannot be added without its line in `defaults.FOLLOWERS`."""
    draft = resolved_draft(ModelFacts(False, 576, True), preset, **first)
    Path("config.json").write_text(json.dumps(stored_settings(draft, Path("first"))))
    file, compared = read_config_file(Path("config.json")), 0
    for name in SETTINGS.keys() - {"env_option", "expert", "resume", "env_workers"}:
        now = getattr(draft.config, name)
        value = OTHER_VALUES.get(name, {bool: not now, int: 3, float: 0.5}.get(type_of(name)))
        flags = {"out": "second", name: value}
        direct = outcome(preset, **first | flags)
        assert outcome({}, file, **flags) == direct, name
        compared += direct != "refused"
    assert compared > 45


def test_more_episodes_on_a_runs_config_are_evaluated_too():
    settings("", "first")
    assert settings("--config first/config.json --episodes 5", "more")["eval_episodes"] == 5
    settings("--eval-episodes 2", "chosen")
    assert settings("--config chosen/config.json --episodes 5", "kept")["eval_episodes"] == 2


@pytest.mark.parametrize("edit", [{"memory": "reflection"}, {"algo": "gigpo"}, {"episodes": 5}])
def test_a_flag_a_yaml_file_and_an_edit_of_a_runs_config_choose_alike(edit):
    Path("edited.json").write_text(json.dumps(settings("--algo lamer", "first") | {"out": "first"} | edit))
    Path("mine.yaml").write_text(json.dumps({"algo": "lamer"} | edit))
    ((name, value),) = edit.items()
    by_flag = settings(f"--algo lamer --{name} {value}", "a")
    assert by_flag == settings("--config mine.yaml", "b") == settings("--config edited.json", "c")
    assert by_flag == settings(f"--config first/config.json --{name} {value}", "d")


def test_a_stored_default_stays_unless_what_it_followed_changes():
    """As if a later release had another default."""
    stored = settings("", "first")
    stored["lr"] = stored["defaults"]["lr"] = 0.125
    Path("older.json").write_text(json.dumps(stored | {"out": "first"}))
    assert settings("--config older.json --seed 1 --episodes 5 --groups 2 --algo mage", "a")["lr"] == 0.125
    assert settings("--config older.json --memory both", "b")["lr"] == 5e-4


@pytest.mark.parametrize("how", ["", "--config first/config.json"])
def test_a_run_says_what_it_chose_and_why(how, capsys):
    settings("", "first")
    assert "tuned for tiny: --decay-iterations 400 --lr 0.0025" in capsys.readouterr().out
    config = settings(f"{how} --memory reflection", "second")
    printed = capsys.readouterr().out
    for name, value in config["defaults"].items():
        assert printed.count(as_flag(name, value)) == 1, name
    assert "tuned" not in printed


def test_another_algorithm_keeps_what_was_edited_with_it_and_a_users_memory():
    edits = {"algo": "gigpo", "episodes": 2, "memory": "reflection", "episode_gamma": 0.9}
    Path("edited.json").write_text(json.dumps(settings("", "first") | {"out": "first"} | edits))
    assert settings("--config edited.json", "a").items() >= edits.items()
    settings("--memory hooks:memory", "own")
    assert settings("--config own/config.json --algo gigpo --episodes 3", "b")["memory"] == "hooks:memory"


def test_a_repeated_or_planned_run_is_not_warned_of_settings_that_nobody_chose(capsys):
    settings("--algo grpo", "first")
    capsys.readouterr()
    run("--algo grpo --dry-run")
    Path("planned.yaml").write_text(capsys.readouterr().out)
    for number, file in enumerate(("first/config.json", "planned.yaml")):
        settings(f"--config {file}", str(number))
    assert not capsys.readouterr().err
