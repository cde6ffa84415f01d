"""What revision 3 says and accepts, and that stored runs keep what they had."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from mage_fast import Step, api
from mage_fast.envs.grid import numbered
from mage_fast.envs.host.finding import env_factory
from mage_fast.envs.host.worker import plain
from mage_fast.records import Task
from mage_fast.rollout.parsing import as_listed
from mage_fast.rollout.prompts import Prompts, all_text, tagged_action
from running import ending, read, run
from scripted import Scripted

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
OURS = Prompts()


def test_each_turn_asks_for_reasoning_once_and_shows_a_move_that_is_legal():
    script = Scripted(env="tictactoe", episodes=1)
    rows = script.play(
        "<action>0</action>", "<action>1</action>", task=Task(0, "train", "list-402681357", 0)
    ).rows
    for row, free in zip(rows, "013", strict=False):
        shown = script.shown(row)
        assert shown.count(OURS.each_turn) == 1
        assert f"{OURS.each_turn} {OURS.example_of(free)}" in shown
        assert tagged_action("move") not in shown


@pytest.mark.parametrize(("actions", "example"), [("stay,go", "go"), ("go,stay", "go"), ("none", None)])
def test_the_example_does_not_tell_the_order_of_the_list(actions, example):
    script = Scripted(options={"actions": actions})
    assert script.chat.tagged(script.shown(script.play("Hm.").rows[0]), "action") == (example or "")


def test_a_list_that_would_make_the_task_easier_gives_no_example():
    script = Scripted(env="webshop", max_turns=1, episodes=1)
    assert "<action>search[" not in script.shown(script.play("Hm.").rows[0])


@pytest.mark.parametrize(
    ("written", "legal", "read_as"),
    [
        ("**Bet**.", ("PASS", "BET"), "BET"),
        ("`go to desk 1`", ("go to desk 1",), "go to desk 1"),
        ("b", ("B", "b"), "b"),
        ("b.", ("B", "b"), "b."),
        ("-1", ("1",), "-1"),
        (".5", ("5",), ".5"),
        ("*", ("*", "+"), "*"),
        ("Bet.", (), "Bet."),
    ],
)
def test_a_legal_action_is_recognised_only_where_that_is_certain(written, legal, read_as):
    assert as_listed(written, legal) == read_as


@pytest.mark.parametrize(("revision", "action"), [(2, "Go."), (3, "go")])
def test_the_environment_gets_the_action_as_it_lists_it(revision, action):
    assert Scripted(revision=revision).play("<action>Go.</action>").rows[0].action == action


@pytest.mark.parametrize(
    ("env", "loose", "strict"),
    [
        ("sokoban", "move up", "up"),
        ("sokoban", "Up, then left.", "up left"),
        ("minesweeper", "row 6, column 1.", "6 1"),
        ("minesweeper", "[6, 1]", "6 1"),
    ],
)
def test_a_game_reads_a_move_in_a_players_own_words(env, loose, strict):
    def after(action, revision=3):
        game = env_factory(env, {}, revision)()
        game.reset(0, "train")
        return game.step(action)

    assert after(loose).valid
    assert after(loose) == after(strict)
    assert not after(loose, revision=2).valid


@pytest.mark.parametrize(("revision", "penalties"), [(2, [0, 0.5, 0.5, 0.5]), (3, [0, 0, 0.5, 0.5])])
def test_a_move_that_parses_and_is_refused_costs_only_its_turn(revision, penalties):
    script = Scripted(env="tictactoe", episodes=1, max_turns=4, revision=revision)
    replies = (*map(tagged_action, "00"), "Hm.", tagged_action("corner"))
    rows = script.play(*replies, task=Task(0, "train", "random", 0)).rows
    assert [row.valid for row in rows] == [True, False, False, False]
    assert [row.penalty for row in rows] == penalties


def test_a_board_is_numbered_from_1():
    assert numbered("a b c\nd e f") == "column 1 2 3\nrow 1: a b c\nrow 2: d e f"


@pytest.mark.parametrize("env", ["sokoban", "minesweeper"])
def test_a_stored_run_keeps_its_bare_board(env):
    step = env_factory(env, {}, revision=2)().reset(0, "train")
    assert step.text == f"Board:\n{step.anchor}"


def test_a_subclass_of_a_game_keeps_its_revision_and_its_own_attributes():
    Path("mine.py").write_text(
        "from mage_fast.envs import kuhn, sokoban\n"
        "class Poker(kuhn.KuhnPoker): pass\n"
        "class Boxes(sokoban.Sokoban): pass\n"
        "class Dear(sokoban.Sokoban): no_action_reward = -7\n"
    )
    assert ["higher card" in env_factory("mine.py:Poker", {}, n)().rules for n in (2, 3)] == [False, True]
    assert [env_factory("mine.py:Boxes", {}, n)().no_action_reward for n in (1, 2)] == [0, -0.1]
    assert env_factory("mine.py:Dear", {}, 1)().no_action_reward == -7


@pytest.mark.parametrize(
    ("flags", "is_announced"),
    [
        ("--episodes 1", False),
        ("--episodes 1 --memory reflection", False),
        ("--episodes 1 --eval-episodes 2", True),
        ("--episodes 1 --revision 2", True),
    ],
)
def test_a_single_episode_is_not_announced_as_several(flags, is_announced):
    from transformers import AutoTokenizer

    out = run(f"{flags} --eval-trials 8")
    prompt = read(f"{out}/trials.jsonl")[0]["rows"][0]["prompt_ids"]
    shown = AutoTokenizer.from_pretrained(f"{out}/model").decode(prompt)
    assert (OURS.rounds in shown, "Round 1" in shown) == (is_announced, is_announced)
    assert api.evaluate(out) == read(f"{out}/eval.json")


def test_one_episode_of_evaluation_or_more_changes_no_prompt_of_a_stored_run():
    run("--eval-trials 72 --iterations 12")
    first = read("run/eval.json")["return_by_episode"][0]
    assert api.evaluate("run", eval_episodes=1)["return_by_episode"] == [first]
    run("--episodes 1 --memory history --iterations 3", "unbroken")
    run("--episodes 1 --memory history --iterations 1", "single")
    run("--episodes 1 --memory history --resume", "single")
    run("--resume --iterations 3 --eval-episodes 3", "single", sizes="")
    assert ending("single") == ending("unbroken")


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_saved_model_keeps_its_wording_or_is_warned(is_marked, capsys):
    run("--revision 2 --eval-trials 72")
    if not is_marked:  # as 96aea9f left it
        config = read("run/model/config.json")
        del config["mage_fast_prompts"]["revision"]
        Path("run/model/config.json").write_text(json.dumps(config))
    assert api.evaluate("run/model", eval_trials=72) == read("run/eval.json")
    assert read(run("--model run/model", "next") + "/config.json")["revision"] == 2
    assert "was trained with" not in capsys.readouterr().err
    run("--model run/model --revision 3", "moved")
    assert "was trained with --revision 2" in capsys.readouterr().err


def test_every_field_of_a_step_survives_a_worker():
    step = Step("a", 1, True, True, False, "b", ("c",), "d", "e", {"f": 1}, True, True)
    for name in (each.name for each in fields(Step)):
        assert getattr(plain(step), name) == getattr(step, name) != getattr(Step(""), name)


@pytest.mark.parametrize("env", ["kuhn", "minesweeper", "tictactoe"])
def test_an_earlier_revision_of_a_game_may_still_share_a_worker(env):
    assert env_factory(env, {}, revision=1)().thread_safe


def test_tiny_learns_the_new_words_only_if_it_writes():
    assert all_text({}, 3, reasons=False, writes=False) == all_text({}, 2, reasons=False, writes=True)
    assert {OURS.each_turn, OURS.reflect} <= set(all_text({}, 3, reasons=False, writes=True))


@pytest.mark.parametrize(("revision", "is_one_line"), [(2, False), (3, True)])
def test_a_note_in_plain_text_ends_with_its_line(revision, is_one_line):
    out = run(f"--memory reflection --max-reply-tokens 200 --log-trials -1 --revision {revision}")
    notes = [
        row for trial in read(f"{out}/trials.jsonl") for row in trial["rows"] if row["kind"] == "reflect"
    ]
    broken = [note for note in notes if "\n" in note["reply"]]
    assert broken
    assert (
        all(note["reply"].endswith("\n") and note["stop_reason"] == "stop" for note in broken) == is_one_line
    )
