"""`--reasoning-tokens`: free text and then a legal action, as one row."""

import pytest

from chat_templates import FAITHFUL, OPENS_THINKING, STRIPS_THINKING
from mage_fast.base.errors import UsageError
from mage_fast.rollout.prompts import Prompts
from running import assert_logprobs_are_the_models, read, rows_of, run, ship
from scripted import Scripted

QUESTION = f"<|end|>\n<|turn|>user\n{Prompts().ask_for_move}<|end|>\n<|turn|>assistant\n"


def reasoner(template=FAITHFUL, **settings):
    return Scripted(template, **{"actions": "choice", "reasoning_tokens": 40, "episodes": 1} | settings)


def free_part(row):
    return tuple(token for token, allowed in zip(row.reply_ids, row.allowed_ids, strict=True) if not allowed)


@pytest.mark.parametrize(("limit", "kept", "stop"), [(40, "Hmm", "stop"), (2, "Hm", "length")])
def test_a_row_is_the_reasoning_our_question_and_the_choice(limit, kept, stop):
    script = reasoner(reasoning_tokens=limit)
    first, second = script.play("Hmm", "go").rows
    assert script.tokenizer.decode(first.reply_ids) == f"{kept}{QUESTION}go"
    assert (first.reply, first.action, first.valid, first.stop_reason) == (f"{kept}\ngo", "go", True, stop)
    assert script.tokenizer.decode(free_part(first)) == kept + "<|end|>" * (stop == "stop")
    assert list(first.sampled_positions()) == [*range(len(free_part(first))), len(first.reply_ids) - 1]
    assert Prompts().reason_first in script.shown(first)
    assert "Hm" not in script.shown(second)
    assert f"{Prompts().ask_for_move}<|end|>\n<|turn|>assistant\ngo<|end|>" in script.shown(second)


def test_a_stop_token_that_is_not_the_templates_leaves_its_closing_whole():
    script = reasoner()
    other = script.tokenizer.bos_token_id
    script.chat.stop_ids |= {other}
    row = script.play((*script.chat.codec.encode("Hmm"), other), "go").rows[0]
    assert script.tokenizer.decode(row.reply_ids) == f"Hmm<|bos|>{QUESTION}go"


def test_a_long_trials_rows_share_one_trunk():
    rows = reasoner(episodes=12).play("Hmm", "go").rows
    assert len({id(row.prompt_ids.trunk) for row in rows[-12:]}) == 1


def test_kept_reasoning_stays_token_for_token():
    first, second = reasoner(keep_reasoning=True).play("Hmm", "go").rows
    whole = (*first.prompt_ids, *first.reply_ids)
    assert tuple(second.prompt_ids)[: len(whole)] == whole


@pytest.mark.parametrize(
    ("template", "thought"), [(STRIPS_THINKING, "<think>long"), (OPENS_THINKING, "long")]
)
def test_thinking_that_the_limit_cuts_is_closed_before_the_question(template, thought):
    script = reasoner(template, thinking=True, reasoning_tokens=3)
    row = script.play(thought, "stay").rows[0]
    said = script.tokenizer.decode(row.prompt_ids + row.reply_ids)
    assert "</think><|end|>\n<|turn|>user\n" in said
    assert said.count("<think>") == said.count("</think>")
    assert said.endswith("stay")


def test_only_the_reasoning_counts_for_the_length_penalty():
    script = reasoner(reasoning_tokens=8, length_penalty=1.0)
    assert [script.play(thought, "go").rows[0].penalty for thought in ("abc", "abcde", "z" * 20)] == [
        0,
        0.5,
        1,
    ]


@pytest.mark.parametrize("room", [2, 8])
def test_a_turn_with_no_room_for_its_choice_is_not_played(room):
    limit = len(reasoner().play("Hmm", "go").rows[0].prompt_ids) + room
    (episode,) = reasoner(max_context_tokens=limit).play("Hmm", "go").episodes
    (row,) = episode.rows
    assert (row.action, row.valid, row.stop_reason, episode.overflowed) == (None, False, "context", True)
    assert free_part(row) == row.reply_ids


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize("flags", ["", "--model shipped --thinking --memory both --max-reply-tokens 3"])
def test_both_parts_have_the_models_logprobs(flags):
    ship(STRIPS_THINKING)
    run(f"--reasoning-tokens 5 --lr 0 --temperature 0.8 --warmup-iterations 1 --eval-trials 4 {flags}")
    assert_logprobs_are_the_models("run", temperature=0.8)
    turns = [row for row in rows_of("run") if row["kind"] == "play"]
    assert all(row["valid"] and 1 <= row["allowed_ids"].count([]) <= 5 for row in turns)
    warm_up, line = read("run/metrics.jsonl")
    assert max(warm_up["logprob_gap"], line["logprob_gap"]) < 1e-5
    assert line["sampled_tokens"] > 4 * warm_up["sampled_tokens"]


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--actions text", "needs --actions choice"),
        ("--env toy_envs:Echo --env-option actions=none", "lists no legal actions"),
        ("--env tictactoe --algo sft", "no reasoning to imitate"),
        ("--revision 1", "newer than --revision 1"),
    ],
)
def test_a_run_that_cannot_reason_says_why(flags, cause):
    with pytest.raises(UsageError, match=cause):
        run(f"--reasoning-tokens 5 {flags}")
