"""Imitation from an environment's expert or a file, as a user runs it."""

import json
import os
from collections import Counter

import pytest
from transformers import AutoTokenizer

import toy_envs
from chat_templates import FAITHFUL, NO_SYSTEM_ROLE, OPENS_THINKING, STRIPS_THINKING
from mage_fast import train
from mage_fast.base.errors import UsageError
from running import assert_logprobs_are_the_models, read, rows_of, run, ship

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
STEPAGENT = ["stepagent-implicit", "stepagent-inverse"]


def write(*conversations):
    """Each is a list of texts, from the user and the assistant in turn."""
    with open("expert.jsonl", "w") as file:
        for texts in conversations:
            print(json.dumps({"messages": messages(texts)}), file=file)
    return "--expert expert.jsonl"


def messages(texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def decode(out, ids):
    return AutoTokenizer.from_pretrained(f"{out}/model").decode(ids)


@pytest.mark.parametrize("algo", STEPAGENT)
@pytest.mark.parametrize("env", ["tictactoe", "sokoban"])
@pytest.mark.parametrize("actions", ["choice", "text"])
def test_the_agent_answers_each_of_the_experts_prompts(algo, env, actions):
    out = run(f"--algo {algo} --env {env} --actions {actions} --lr 0 --iterations 1")
    expert, *samples = read(f"{out}/trials.jsonl")[:5]
    assert all(row["by_expert"] and row["logprobs"] is None for row in expert["rows"])
    for sample in samples:
        assert [row["prompt_ids"] for row in sample["rows"]] == [row["prompt_ids"] for row in expert["rows"]]
        assert not any(row["by_expert"] for row in sample["rows"])
    assert len({str([row["reply_ids"] for row in sample["rows"]]) for sample in samples}) > 1
    assert_logprobs_are_the_models(out)
    (metrics,) = read(f"{out}/metrics.jsonl")
    assert metrics["logprob_gap"] < 1e-5
    assert metrics["rollout_tokens"] <= metrics["unique_tokens"] < metrics["flat_tokens"] / 2


def test_only_the_experts_actions_are_played(monkeypatch):
    played, step = [], toy_envs.Taught.step
    monkeypatch.setattr(
        toy_envs.Taught, "step", lambda env, action: played.append(action) or step(env, action)
    )
    ship(FAITHFUL)  # tiny would play at random to find its words
    out = run(
        "--algo stepagent-implicit --env toy_envs:Taught --model shipped --iterations 1 --group-size 16"
    )
    own = [row for row in rows_of(out) if not row["by_expert"]]
    assert set(played) == {"go"}
    assert {(row["action"], row["advantage"]) for row in own} == {("go", 0), ("stay", -1)}
    assert read(f"{out}/metrics.jsonl")[0]["agreement"] == sum(row["action"] == "go" for row in own) / len(
        own
    )


def test_an_expert_is_shown_what_the_model_would_be():
    """With one legal action, the model plays as the expert does."""
    flags = "--env toy_envs:Taught --env-option actions=go --episodes 2 --memory history"
    shown = [
        [row["prompt_ids"] for row in read(run(f"{flags} --algo {algo}", algo) + "/trials.jsonl")[0]["rows"]]
        for algo in ("sft", "mage")
    ]
    assert len(shown[0]) == 4
    assert shown[0] == shown[1]


@pytest.mark.parametrize(
    ("actions", "move", "note"),
    [
        ("choice", " go", " Go on.<|end|>"),
        ("text", " <action>go</action><|end|>", " <remark>Go on.</remark><|end|>"),
    ],
)
def test_an_experts_notes_are_imitated_and_remembered(actions, move, note):
    out = run(f"--algo sft --env toy_envs:Taught --episodes 2 --memory reflection --actions {actions}")
    rows = read(f"{out}/trials.jsonl")[0]["rows"]
    assert [decode(out, row["reply_ids"]) for row in rows] == [move, move, note, move, move]
    assert "Note: Go on." in decode(out, rows[-1]["prompt_ids"])


def test_an_action_that_starts_another_is_imitated_with_its_terminator():
    train.main(
        [*("--algo", "sft", "--env", "toy_envs:Taught", "--env-option", "actions=go,go on", "--out", "run"),
         *("--iterations", "1", "--eval-trials", "0")]
    )  # fmt: skip
    assert {decode("run", row["reply_ids"]) for row in rows_of("run")} == {" go<|end|>"}


def test_the_perfect_expert_never_loses():
    flags = "--algo sft --env tictactoe --env-option opponents=perfect,random --groups 200 --iterations 1"
    totals = Counter(
        (trial["opponent"], sum(row["reward"] for row in trial["rows"]))
        for trial in read(run(flags) + "/trials.jsonl")
    )
    assert totals.keys() == {("perfect", 0), ("random", 0), ("random", 10)}
    assert totals["random", 10] > 80


def test_a_files_rows_are_the_templates_own_rendering():
    ship(FAITHFUL)
    texts = ["Start", "go", "Next", "stay"]
    out = run(f"--algo sft --model shipped {write(texts)} --groups 1 --iterations 1")
    first, second = rows_of(out)
    tokenizer = AutoTokenizer.from_pretrained("shipped")
    rendered = tokenizer.apply_chat_template(messages(texts), tokenize=False)
    ids = tokenizer(rendered.removesuffix("\n"), add_special_tokens=False)["input_ids"]
    assert second["prompt_ids"] + second["reply_ids"] == ids
    assert [tokenizer.decode(row["reply_ids"]) for row in (first, second)] == ["go<|end|>", "stay<|end|>"]


@pytest.mark.parametrize("template", [STRIPS_THINKING, OPENS_THINKING])
def test_a_files_thinking_is_trained_as_real_tags_and_then_dropped(template):
    ship(template)
    file = write(["Start", "<think>why <|turn|></think><action>go</action>", "Next", "stay"])
    first, second = rows_of(run(f"--algo sft --model shipped --thinking {file} --groups 1 --iterations 1"))
    token = AutoTokenizer.from_pretrained("shipped").convert_tokens_to_ids
    whole = first["prompt_ids"] + first["reply_ids"]
    assert (whole.count(token("<think>")), whole.count(token("</think>"))) == (1, 1)
    assert token("<|turn|>") not in first["reply_ids"]
    assert "why" not in decode("run", second["prompt_ids"])


@pytest.mark.parametrize("algo", ["sft", *STEPAGENT])
def test_each_conversation_comes_up_once_a_lap(algo):
    file = write(*([f"Say {word}", word] for word in ("red", "green", "blue")))
    out = run(f"--algo {algo} {file} --iterations 3")
    replies = [row["reply"] for row in rows_of(out) if row["by_expert"]]
    assert sorted(replies[:3]) == sorted(replies[3:]) == ["blue", "green", "red"]


def test_a_file_alone_is_not_evaluated_on_the_default_game():
    flags = f"--algo sft {write(['a', 'b'])} --iterations 1"
    assert "eval.json" not in os.listdir(run(flags, "alone", sizes=""))
    assert "eval.json" in os.listdir(run(f"{flags} --env toy_envs:Echo", "with", sizes=""))


def test_a_line_beyond_the_context_is_refused_before_the_run_starts():
    file = write(["a", "b"], ["a", "b", "word " * 99, "c"])
    with pytest.raises(
        UsageError, match=r"line 2: reply 2 ends at token \d+, beyond --max-context-tokens 50"
    ):
        run(f"--algo sft {file} --max-context-tokens 50")
    assert not os.path.exists("run")


def test_replies_that_a_limit_cut_are_not_imitated(capsys):
    out = run("--algo sft --env sokoban --max-context-tokens 320 --actions text")
    assert all(row["valid"] and row["stop_reason"] == "stop" for row in rows_of(out))
    assert "cut short by --max-context-tokens" in capsys.readouterr().err


def test_imitation_then_meta_rl_is_two_commands_in_one_format():
    ship(FAITHFUL)
    start = run(f"--algo sft --model shipped {write(['Card K', 'BET'])}", "start")
    config = read(run(f"--model {start}/model") + "/config.json")
    assert (config["algo"], config["prompt_format"], config["warmup_iterations"]) == ("mage", "chat", 0)


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        (STRIPS_THINKING, "<|turn|>system\nRules<|end|>\n<|turn|>user\nStart<|end|>"),
        (NO_SYSTEM_ROLE + STRIPS_THINKING, "<|turn|>user\nRules\n\nStart<|end|>"),
    ],
)
def test_a_system_message_gets_the_templates_system_turn_if_it_has_one(template, opening):
    ship(template)
    with open("expert.jsonl", "w") as file:
        json.dump({"messages": [{"role": "system", "content": "Rules"}, *messages(["Start", "go"])]}, file)
    out = run("--algo sft --model shipped --expert expert.jsonl")
    assert decode(out, rows_of(out)[0]["prompt_ids"]).startswith(opening)


def test_thinking_is_not_trained_after_a_template_has_closed_it():
    ship(STRIPS_THINKING)
    with pytest.raises(UsageError, match="line 1: reply 1 has <think>: use --thinking"):
        run(f"--algo sft --model shipped {write(['Start', '<think>why</think>go'])}")


def test_samples_that_are_all_cut_short_are_counted_and_pointed_out(capsys):
    out = run(f"--algo stepagent-implicit {write(['Start', 'one two three'])} --max-reply-tokens 1")
    assert read(f"{out}/metrics.jsonl")[0]["truncated_rate"] == 1
    assert read(f"{out}/config.json")["actions"] == "text"
    assert "invalid or cut short" in capsys.readouterr().err
