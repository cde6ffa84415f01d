"""Multi-hop questions, on made-up files in the three sets' formats."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from mage_fast import api
from mage_fast.base.errors import UsageError
from mage_fast.envs.qa.env import MultiHop
from mage_fast.envs.qa.questions import read_questions
from mage_fast.envs.qa.scoring import exact_match, f1
from running import read, rows_of, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def hotpot(n):
    return {
        "_id": f"id{n}",
        "question": f"Which river runs by the town that has Tower{n}?",
        "answer": f"the Brook{n}",
        "supporting_facts": [[f"Town{n}", 0], [f"Tower{n} (building)", 7], [f"Town{n}", 1]],
        "context": [
            [f"Town{n}", [f"Town{n} is small.", f" It lies on the Brook{n}."]],
            [f"Tower{n} (building)", [f"Tower{n} stands in Town{n}, and all Town{n} can see it."]],
            ["Rivers", ["A river runs."]],
        ],
    }


def on_the_hub(n):
    record = hotpot(n)
    columns = {"context": ("title", "sentences"), "supporting_facts": ("title", "sent_id")}
    return record | {
        k: dict(zip(names, zip(*record[k], strict=True), strict=True)) for k, names in columns.items()
    }


def musique(n):
    context = enumerate(hotpot(n)["context"])
    return {
        "id": f"id{n}",
        **{key: hotpot(n)[key] for key in ("question", "answer")},
        "answer_aliases": [f"Stream{n}"],
        "answerable": True,
        "paragraphs": [
            {"idx": i, "title": title, "paragraph_text": "".join(text)} for i, (title, text) in context
        ],
        "question_decomposition": [
            {"question": f"Tower{n} >> place", "answer": f"Town{n}", "paragraph_support_idx": 1},
            {"question": "#1 >> river", "answer": f"Brook{n}", "paragraph_support_idx": 0},
        ],
    }


def saved(records, name="q.json"):
    records = list(records)
    Path(name).write_text("\n".join(map(json.dumps, records)) if name.endswith("l") else json.dumps(records))
    return name


def asked(env, split):
    return {env.reset(seed, split).text for seed in range(400)}


@pytest.mark.parametrize(
    ("given", "answer", "matches", "in_hotpot", "in_musique"),
    [
        ("The  U.S. Navy!", "us navy", True, 1, 1),
        ("red red fox", "a red hen", False, 0.4, 0.4),
        ("yes it is", "Yes", False, 0, 0.5),
        ("no", "no man", False, 0, 2 / 3),
        ("no", "no", True, 1, 1),
        ("", "fox", False, 0, 0),
        ("a", "The", True, 0, 1),
        ("north-west", "north west", False, 0, 0),
        ("theatre", "atre", False, 0, 0),
    ],
)
def test_the_scores(given, answer, matches, in_hotpot, in_musique):
    assert exact_match(given, [answer]) == matches
    assert [f1(given, [answer], False), f1(given, [answer], True)] == pytest.approx([in_hotpot, in_musique])


@pytest.mark.parametrize(
    ("record", "name"), [(hotpot, "q.json"), (on_the_hub, "q.jsonl"), (musique, "q.jsonl")]
)
def test_the_expert_searches_for_what_it_has_read_of_and_wins(record, name):
    env = MultiHop(saved(map(record, range(30)), name), results=1)
    n, actions = re.search(r"\d+", (step := env.reset(0, "test")).text)[0], []
    while not step.done:
        actions.append(env.expert_action())
        step = env.step(actions[-1])
    assert actions == [f"search[Tower{n}]", f"search[Town{n}]", f"finish[the Brook{n}]"]
    assert (step.reward, step.success) == (1, True)
    env.restart()
    assert env.expert_action() == actions[0]
    assert env.step(f"Search [town{n}]").text == f"Town{n}: Town{n} is small. It lies on the Brook{n}."
    assert env.step("search[zebra]").text == env.step("search[]").text == "Nothing matches."
    assert not env.step(f"Brook{n}").valid
    assert env.step(f"finish[Stream{n}]").success == (record is musique)
    assert "only the 61 paragraphs" in env.caveat


def test_the_splits_are_fixed_and_apart():
    env = MultiHop(saved(map(hotpot, range(40))))
    assert len(asked(env, "test")) == env.cases == 40 - len(asked(env, "train"))
    assert not asked(env, "test") & asked(env, "train")
    wider = MultiHop(saved(map(musique, reversed(range(60))), "more.jsonl"))
    assert asked(env, "test") <= asked(wider, "test")
    assert asked(env, "train") <= asked(wider, "train")
    given = MultiHop("q.json", saved(map(hotpot, range(38, 43)), "dev.json"))
    assert (len(asked(given, "train")), len(asked(given, "test"))) == (38, 5)


def test_unanswerable_questions_are_left_out_and_2wikis_aliases_count():
    assert len(read_questions(Path(saved([musique(0), musique(1) | {"answerable": False}])))) == 1
    Path("id_aliases.json").write_text('{"Q_id": "Q1", "aliases": ["Beck"], "demonyms": ["Becker"]}\n')
    (question,) = read_questions(Path(saved([hotpot(0) | {"answer_id": "Q1"}])))
    assert question.answers == ("the Brook0", "Beck", "Becker")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_otherwise_reads_alike(encoding):
    records = [hotpot(0) | {"question": "Why\u2028so?"}, hotpot(1)]
    lines = "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in records)
    for text in (f"{lines}\r\n", lines.replace("\n", ""), f"\n{json.dumps(records, indent=2)}"):
        Path("other.txt").write_bytes(text.encode(encoding))
        assert read_questions(Path("other.txt")) == read_questions(Path(saved(records)))


def without(record, key):
    return {name: value for name, value in record.items() if name != key}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (without(hotpot(1), "answer"), " (id id1) has no answer: test files"),
        (without(hotpot(1), "context"), " (id id1) has no context"),
        (hotpot(1) | {"question": " "}, " (id id1): question is wrong"),
        (hotpot(1) | {"context": [["Town1", "text"]]}, " (id id1): context.0.1 is wrong"),
        (hotpot(1) | {"context": hotpot(2)["context"]}, " (id id1): its supporting fact 'Town1' is not in"),
        (musique(1) | {"paragraphs": []}, " (id id1): a hop rests on paragraph 1"),
        (["a list"], ": expected an object"),
    ],
)
def test_a_damaged_record_is_named(record, message):
    for name, place in (("q.json", "record 2"), ("q.jsonl", "line 2")):
        with pytest.raises(UsageError, match=re.escape(f"{name}, {place}{message}")):
            MultiHop(saved([hotpot(0), record], name))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no question"),
        (b"[]", "has no question"),
        (json.dumps([hotpot(0), hotpot(1)])[:-30].encode(), "near record 2: not JSON"),
        (json.dumps(hotpot(0)).encode() + b"\n{", "line 2, column 2: not JSON"),
        (b'["caf\xe9"]', "byte 6"),
        (b"[" * 100_000, "nested"),
        (json.dumps([hotpot(0)]).encode(), "too few questions"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_named(content, message):
    Path("q.json").write_bytes(content)
    with pytest.raises(UsageError, match=f"q.json.*{message}"):
        MultiHop("q.json")


def test_a_missing_file_is_named():
    with pytest.raises(UsageError, match="qa needs --env-option data=FILE"):
        run("--env qa")
    with pytest.raises(UsageError, match=r"cannot read .*absent.json"):
        run("--env qa --env-option data=absent.json")


def test_a_pupil_of_the_expert_is_never_asked_to_reason():
    def asks_to_reason(out):
        return "step by step" in AutoTokenizer.from_pretrained(f"{out}/model").decode(
            rows_of(out)[0]["prompt_ids"]
        )

    task = f"--env qa --env-option data={saved(map(hotpot, range(30)))} --max-turns 3 --iterations 1"
    run(f"{task} --algo sft --eval-trials 2 --eval-episodes 1 --max-reply-tokens 48")
    assert read("run/metrics.jsonl")[0]["unusable_expert_rows"] == 0
    assert "not Wikipedia" in read("run/eval.json")["caveat"]
    assert api.evaluate("run/checkpoints/000001") == read("run/eval.json")
    task += " --max-reply-tokens 2 --episodes 1"
    outs = ["run", run(f"{task} --model run/model", "further"), run(task, "afresh")]
    assert list(map(asks_to_reason, outs)) == [False, False, True]
