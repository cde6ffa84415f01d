"""`--league` and `--opponent-model`."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from chat_templates import FAITHFUL
from mage_fast import api, train
from mage_fast.base.errors import UsageError
from mage_fast.envs.host.loading import load_env
from mage_fast.envs.host.probing import first_steps, knowing
from mage_fast.rollout.opponents import TwoEngines
from mage_fast.sampler.inference import InferenceModel
from places import ROOT
from running import assert_logprobs_are_the_models, ending, read, rows_of, run, ship
from small_models import flat_logprobs, of_tokens

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
LEAGUE = "--league 2 --league-every 1 --groups 12 --group-size 2"
WHISPERS = "--env two_seats:Whispers --groups 8 --group-size 2 --max-reply-tokens 4"


@pytest.fixture
def heard(monkeypatch):
    """The opponents' requests, each with its reply."""
    pairs, asked, submit, step = [], {}, TwoEngines.submit, TwoEngines.step

    def noting_requests(engines, trial, request):
        asked[trial] = request
        return submit(engines, trial, request)

    def noting_replies(engines, sampling):
        replies = step(engines, sampling)
        pairs.extend((asked[trial], reply) for trial, reply in replies.items() if asked[trial].by_opponent)
        return replies

    monkeypatch.setattr(TwoEngines, "submit", noting_requests)
    monkeypatch.setattr(TwoEngines, "step", noting_replies)
    return pairs


@torch.no_grad()
def largest_gap(pairs, folder, temperature=1.0):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype="float32")
    vocabulary, gaps = len(AutoTokenizer.from_pretrained(folder)), []
    for request, reply in pairs:
        flat = flat_logprobs(
            model, list(request.prompt), list(reply.ids), reply.allowed, temperature, vocabulary
        )
        gaps.append((of_tokens(flat, list(reply.ids)) - torch.tensor(reply.logprobs)).abs().max().item())
    return max(gaps)


def test_snapshots_join_and_the_oldest_leaves():
    run("--league 2 --league-every 2 --iterations 7 --groups 30 --group-size 2 --eval-trials 12")
    met = [sorted(n for n in line["return_by_opponent"] if "-" in n) for line in read("run/metrics.jsonl")]
    two, four, six = (f"snapshot-{iteration}" for iteration in (2, 4, 6))
    assert met == [[], [], [two], [two], [two, four], [two, four], [four, six]]
    assert {trial["seat"] for trial in read("run/trials.jsonl") if trial["opponent"] == six} == {0, 1}
    assert len(read("run/eval.json")["by_opponent"]) == 3
    assert all(title in Path("run/report.html").read_text() for title in ("by opponent", "by snapshot", four))


@pytest.mark.parametrize("flags", ["", "--model shipped --lora-rank 2 --warmup-iterations 0 --memory both"])
def test_a_snapshot_is_the_policy_as_it_was(flags, heard):
    ship(FAITHFUL)
    flags += " --league 1 --league-every 2 --groups 8 --lr 1e-2 --temperature 0.7 --max-reply-tokens 3"
    run(f"{flags} --iterations 2", "then")
    run(f"{flags} --iterations 4", "now")
    assert largest_gap(heard, "then/model", 0.7) < 1e-4 < 1e-2 < largest_gap(heard, "now/model", 0.7)


@pytest.mark.parametrize(("bots", "weight"), [("mixed:0.2,aggressive:0.6", 0.4), ("mixed:18", 2)])
def test_a_model_weighs_as_a_bot_does_up_to_a_limit(bots, weight):
    joined = load_env("kuhn", {"opponents": bots}).joined_by(["fixed"]).joined_by(["snapshot-1"]).population
    assert [joined["fixed"], joined["snapshot-1"]] == pytest.approx([weight, weight])


def test_with_lora_a_snapshot_is_only_its_adapter():
    ship(FAITHFUL)
    run(f"{LEAGUE} --model shipped --lora-rank 2")
    stored = [
        name for file in Path("run/checkpoints/000002").glob("*.safetensors") for name in load_file(file)
    ]
    kept = [name for name in stored if name.startswith("league.")]
    assert len(kept) == 2 * sum(name.startswith("policy.weights") for name in stored)
    assert all("lora_" in name for name in kept)


@pytest.mark.parametrize("workers", [0, 1])
def test_neither_side_sees_the_others_text_and_only_the_learner_has_rows(heard, workers):
    ship(FAITHFUL)
    Path("mine.yaml").write_text("system: Think of walnut.")
    flags = "--opponent-model shipped --memory both --lr 0 --prompts mine.yaml"
    run(f"{WHISPERS} {flags} --env-workers {workers}")
    theirs = [
        AutoTokenizer.from_pretrained("shipped").decode(list(request.prompt)) for request, _ in heard[::5]
    ]
    assert all("Keep quince" in text and "walnut" not in text for text in theirs)
    assert any("It is over, quince" in text and "Round 3" in text for text in theirs)
    assert largest_gap(heard, "shipped") < 1e-4
    ours = AutoTokenizer.from_pretrained("run/model")
    assert not any("quince" in ours.decode(row["prompt_ids"]) for row in rows_of("run"))
    assert {len(trial["rows"]) for trial in read("run/trials.jsonl")} == {3 * 2 + 2}
    assert_logprobs_are_the_models("run")


def test_the_opponents_moves_are_batched_in_a_cache_of_their_own(monkeypatch, heard):
    draws, draw = [], InferenceModel.draw
    monkeypatch.setattr(InferenceModel, "draw", lambda *given: draws.append(given[0].cache) or draw(*given))
    run("--opponent-model tiny --env-option opponents=aggressive --groups 24 --iterations 1")
    assert len(set(draws)) == 2
    assert len(heard) > 4 * len(draws)


@pytest.mark.parametrize(
    "flags", ["", "--opponent-model tiny --mix-opponents --eval-every 2 --eval-trials 8"]
)
def test_a_league_resumes_bit_for_bit(flags):
    run(f"{LEAGUE} {flags} --iterations 5", "whole")
    run(f"{LEAGUE} {flags} --iterations 3", "halves")
    train.main(["--resume", "--out", "halves", "--iterations", "5"])
    assert ending("halves") == ending("whole")


def test_a_fixed_model_is_evaluated_against_and_must_stay_the_same():
    run("--iterations 1", "first")
    run("--opponent-model first/model --eval-trials 16")
    results = read("run/eval.json")
    assert results["by_opponent"]["first/model"]["trials"] > 0 == len(results["ceilings"])
    assert api.evaluate("run")["by_opponent"] == results["by_opponent"]
    assert "tiny" in api.evaluate("first", opponent_model="tiny", eval_trials=48)["by_opponent"]
    assert "first/model" not in api.evaluate("run", opponent_model="")["by_opponent"]
    shutil.move("first", "moved")
    train.main(["--resume", "--out", "run", "--opponent-model", "moved/model"])
    shutil.rmtree("moved")
    run("--iterations 2", "moved")
    with pytest.raises(UsageError, match="the --opponent-model has changed"):
        train.main(["--resume", "--out", "run", "--iterations", "3"])


@pytest.mark.parametrize(
    "env", ["tictactoe --max-turns 2", "openspiel:leduc_poker", f"{ROOT}/examples/nim.py:Nim --episodes 1"]
)
def test_each_kind_of_game_has_a_league(env):
    run(f"--env {env} {LEAGUE} --mix-opponents")
    assert "snapshot-1" in read("run/metrics.jsonl")[-1]["return_by_opponent"]
    assert [line["failed_trials"] for line in read("run/metrics.jsonl")] == [0, 0]


def test_an_episode_that_the_opponent_ends_at_once_is_started_again():
    run("--env two_seats:Quitters --groups 16 --group-size 2 --opponent-model tiny")
    assert [line["trials"] for line in read("run/metrics.jsonl")] == [32, 32]
    assert {len(trial["rows"]) for trial in read("run/trials.jsonl")} == {3}


def test_a_game_with_no_bots_and_no_list_of_actions_is_played_by_models_alone():
    with pytest.raises(UsageError, match="add --opponent-model"):
        run("--env two_seats:Quitters --env-option lists_actions=false --league 1")
    env = knowing(env := load_env("two_seats:Quitters", {"lists_actions": False}), first_steps(env))
    assert env.joined_by(["fixed"]).joined_by(["snapshot-1"]).population == {"fixed": 1, "snapshot-1": 1}


def test_an_opponent_that_gives_no_move_gets_a_random_one_with_a_warning(capsys):
    run(f"{WHISPERS} --actions text --league 1 --league-every 1")
    assert "so a legal one was drawn for it" in capsys.readouterr().err
    assert read("run/metrics.jsonl")[-1]["failed_trials"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env lock --league 2", "--league needs a game for two"),
        ("--env lock --opponent-model tiny", "--opponent-model needs a game for two"),
        ("--env tictactoe --algo sft --league 1", "--league is for learning from rewards"),
        ("--opponent-model aggressive", "has another opponent's name"),
        ("--opponent-model nash", "has another opponent's name"),
        ("--opponent-model tiny --opponent-model tiny", "is given twice"),
        ("--opponent-model ./absent", "there is no such folder"),
        (f"{WHISPERS} --env-option fault=leak", "for_opponent, though its opponent is not"),
        (f"{WHISPERS} --env-option fault=ending --opponent-model tiny", "for_opponent"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(UsageError, match=message):
        run(flags)


def test_the_memory_plan_counts_the_opponents(capsys):
    def planned(flags):
        train.main(f"--model shipped --dry-run --device cpu --max-memory-gb 8 {flags}".split())
        return set(re.findall(r"#   (\S+(?: \S+)*)  ", capsys.readouterr().out))

    ship(FAITHFUL)
    assert planned("--league 4 --opponent-model tiny") - planned("") == {"league", "opponent models"}
