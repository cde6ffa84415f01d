"""`--eval-every`, the best model, the evaluation of checkpoints, and `Step.info`."""

import shutil
import signal
from pathlib import Path

import pytest

from chat_templates import FAITHFUL
from mage_fast import api
from mage_fast.base.errors import Stopped, UsageError
from mage_fast.envs.host.loading import load_env
from mage_fast.envs.host.tasks import evaluation_tasks, validation_tasks
from mage_fast.model.export import export_model
from mage_fast.run import saving, validation
from running import ending, read, rows_of, run, ship

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
EVERY_TWO = "--eval-every 2 --eval-trials 12 --iterations 5 --lr 0.01"


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def with_scores(monkeypatch, *scores):
    """A score that is an exception is raised."""
    remaining, validate = iter(scores), validation.validate

    def scored(*arguments):
        if isinstance(score := next(remaining), BaseException):
            raise score
        return validate(*arguments) | {"score": score}

    monkeypatch.setattr(validation, "validate", scored)


@pytest.mark.parametrize("flags", ["--memory both --max-reply-tokens 3", "--model shipped --lora-rank 2"])
def test_validation_changes_nothing_in_training_or_the_export(flags):
    ship(FAITHFUL)
    run(f"{EVERY_TWO} {flags}")
    run(f"{EVERY_TWO} {flags} --eval-every 0", "plain")
    assert ending("run") == ending("plain")
    for name in ("config.json", "generation_config.json"):
        assert read(f"run/model/{name}") == read(f"plain/model/{name}")
    lines = read("run/evals.jsonl")
    assert [line["iteration"] for line in lines] == [0, 2, 4]
    assert lines[0].keys() - {"iteration", "score"} <= read("run/eval.json").keys()
    assert all(line["score"] == pytest.approx(line["return_by_episode"][-1]) for line in lines)
    assert "Return in validation" in Path("run/report.html").read_text()
    assert "in validation" not in Path("plain/report.html").read_text()
    assert not Path("plain/best").exists()


def test_the_best_model_is_kept_and_is_evaluated_under_its_runs_settings(monkeypatch):
    with_scores(monkeypatch, 0.1, 0.5, 0.4)
    run(f"{EVERY_TWO} --env lock")
    run(f"{EVERY_TWO} --env lock --eval-every 0 --iterations 2", "two")
    assert weights("run/best") == weights("two/model") != weights("run/model")
    assert read("run/best/validation.json") == read("run/evals.jsonl")[1]
    assert api.evaluate("run/best") == read("two/eval.json")
    run("--model run/best --env lock", "onwards")
    assert not Path("onwards/model/validation.json").exists()


def test_a_run_stopped_in_a_validation_does_it_when_it_resumes(monkeypatch):
    with_scores(monkeypatch, 0.1, 0.5, 0.4, 0.1, Stopped(signal.SIGINT), 0.5, 0.4)
    run(EVERY_TWO, "unbroken")
    with pytest.raises(Stopped):
        run(EVERY_TWO)
    run("--resume --iterations 4", sizes="")
    run("--resume --iterations 5", sizes="")
    assert ending("run") == ending("unbroken")
    assert read("run/evals.jsonl") == read("unbroken/evals.jsonl")
    assert weights("run/best") == weights("unbroken/best")


def test_a_killed_run_cuts_its_validations_back_to_the_checkpoint():
    run(f"{EVERY_TWO} --save-every 3")
    before = read("run/evals.jsonl"), weights("run/best")
    shutil.rmtree("run/checkpoints/000005")
    run("--resume", sizes="")
    assert (read("run/evals.jsonl"), weights("run/best")) == before


def test_the_users_own_files_of_those_names_are_left_alone():
    run()
    Path("run/evals.jsonl").write_text("mine\n")
    Path("run/best").mkdir()
    run("--resume --iterations 3", sizes="")
    assert Path("run/evals.jsonl").read_text() == "mine\n"
    assert "3 of 3" in Path("run/report.html").read_text()
    for name in ("best", "evals.jsonl"):
        with pytest.raises(UsageError, match=f"would write over run/{name}"):
            run("--resume --eval-every 1 --eval-trials 4", sizes="")
        Path("run", name).rename(name)
    with pytest.raises(UsageError, match="--eval-every needs --eval-trials"):
        run("--eval-every 1", "other")


def test_a_best_model_that_cannot_be_written_costs_only_itself(monkeypatch, capsys):
    def fills_the_disk(model, weights, folder, *others):
        export_model(model, weights, folder, *others)
        if folder.name.startswith("best"):
            raise OSError("no space left")

    monkeypatch.setattr(saving, "export_model", fills_the_disk)
    run(EVERY_TWO)
    assert "cannot replace best/: no space left" in capsys.readouterr().err
    assert (len(read("run/evals.jsonl")), list(Path("run").glob("best*"))) == (3, [])


def test_a_run_that_its_listener_ends_is_still_validated():
    config = api.Config(groups=2, eval_every=2, eval_trials=4, device="cpu", out="run")
    api.train(config, on_iteration=lambda line: line["iteration"] == 2)
    assert [line["iteration"] for line in read("run/evals.jsonl")] == [0, 2]


def test_a_run_that_starts_again_drops_its_earlier_validations():
    run(EVERY_TWO)
    for name in ("model", "checkpoints"):
        shutil.rmtree(f"run/{name}")
    run("--resume --eval-every 0", sizes="")
    assert not any(Path("run", name).exists() for name in ("best", "evals.jsonl"))


def test_validation_and_the_final_test_share_no_case_while_there_are_enough():
    env = load_env("bandit", {})
    cases = [task.seed % env.cases for task in validation_tasks(env, 12) + evaluation_tasks(env, {}, 12)]
    assert sorted(cases) == list(range(24))
    assert not set(validation_tasks(env, 50)) & set(evaluation_tasks(env, {}, 500))


@pytest.mark.parametrize(
    "flags",
    [
        "--seed 3 --lora-rank 2",
        "--model shipped --precision bf16",
        "--model shipped --lora-rank 2 --precision bf16",
        "--env tictactoe --algo sft",
    ],
)
def test_a_checkpoint_evaluates_as_a_run_that_ended_there(flags):
    ship(FAITHFUL)
    flags += " --lr 0.002 --entropy-coef 20 --eval-trials 72 --eval-top-p 1 --warmup-iterations 0"
    run(flags, "two")
    run(f"{flags} --iterations 3 --save-every 2")
    shutil.rmtree("run/model")
    precision = read("run/config.json")["precision"]
    assert api.evaluate("run/checkpoints/000002", precision=precision) == read("two/eval.json")
    assert read("two/eval.json") != read("run/eval.json")


def test_a_checkpoint_of_tiny_keeps_its_words_and_base_under_other_flags():
    run("--lora-rank 2")
    settings = {"env": "lock", "seed": 5, "eval_trials": 18}
    assert api.evaluate("run/checkpoints/000002", **settings) == api.evaluate("run", **settings)


def test_a_checkpoint_that_cannot_be_evaluated_says_why():
    ship(FAITHFUL)
    run("--model shipped --lora-rank 2")
    shutil.rmtree("run/model")
    shutil.copytree("run/checkpoints/000002", "alone")
    with pytest.raises(UsageError, match="needs its run"):
        api.evaluate("alone")
    with pytest.raises(UsageError, match="evaluate its checkpoint run/checkpoints/000002"):
        api.evaluate("run")
    run("--model shipped --lr 0.01", "other")
    shutil.copy("other/model/model.safetensors", "shipped")
    with pytest.raises(UsageError, match="the base model has changed"):
        api.evaluate("run/checkpoints/000002")
    Path("run/checkpoints/000002/00000-00000.safetensors").write_bytes(b"cut")
    with pytest.raises(UsageError, match="is not what was written"):
        api.evaluate("run/checkpoints/000002")


@pytest.mark.parametrize("workers", [0, 1])
def test_info_is_averaged_and_never_shown_to_the_model(workers, capsys):
    flags = f"--eval-trials 12 --env-workers {workers}"
    run(f"--env toy_envs:Measured {flags}")
    for line in (*read("run/metrics.jsonl"), read("run/eval.json")):
        assert line["info"] == pytest.approx({"won": sum(line["return_by_episode"]) / 3, "secretive": 54321})
    assert "Means of info: secretive" in capsys.readouterr().out
    run(f"--env toy_envs:Doors {flags}", "plain")
    assert [row["prompt_ids"] for row in rows_of("run")] == [row["prompt_ids"] for row in rows_of("plain")]
    assert "info" not in read("plain/eval.json").keys() | read("plain/metrics.jsonl")[0].keys()


def test_infos_names_stay_text_and_its_values_must_be_numbers():
    run("--env toy_envs:Measured --env-option extra=2")
    assert "Info: &lt;b&gt;extra" in Path("run/report.html").read_text()
    with pytest.raises(UsageError, match="info must hold numbers, got 'text'"):
        run("--env toy_envs:Measured --env-option extra=text", "other")
