"""The planner's choices, through `--dry-run` where a user would see them."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from bench.trace import save_shape
from mage_fast.base.errors import UsageError
from mage_fast.memory import machine
from mage_fast.memory.footprint import Job
from mage_fast.memory.machine import GIB, Machine
from mage_fast.memory.planner import Wishes, least_budget, plan_memory
from mage_fast.memory.shapes import ModelShape
from running import run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_shape("4B", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def job(qwen):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(qwen))
    return Job(ModelShape.of(model, True), True, "triton", 2, context=32768, trials=128, has_kl=True)


@pytest.fixture
def dry_run(qwen, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def plan(flags):
        run(f"mage-kuhn --model {qwen} --dry-run --device cuda {flags}", sizes="")
        return capsys.readouterr().out

    return plan


def card(gb, host=1000):
    return Machine(gb * GIB, GIB, 0.03, host * GIB)


def test_a_card_is_planned_for_without_being_there_and_without_weights(dry_run):
    """Qwen3-4B has 4,022,468,096 weights, of which the embeddings' 388,956,160 stay fp32."""
    printed = dry_run("--max-memory-gb 74")
    sizes = {name: float(size) for name, size in re.findall(r"#   (.+?) +([\d.]+)\n", printed)}
    assert (sizes["weights"], sizes["KL reference"]) == (8.22, 8.22)
    assert sizes.pop("total") == pytest.approx(sum(sizes.values()), abs=0.03) == pytest.approx(74, abs=0.1)
    assert "the optimiser's 43.5 GiB wait in the host's memory between its steps" in printed
    with pytest.raises(UsageError, match="to plan for one, add its --max-memory-gb"):
        dry_run("")


@pytest.mark.parametrize(
    ("flags", "smallest"),
    [
        ("--max-memory-gb 74 --backend reference", "set --backend auto"),
        ("--max-memory-gb 28 --lora-rank 1024", "set --lora-rank 16"),
        ("--max-memory-gb 50", "set --max-context-tokens"),
        ("--max-memory-gb 22", "set --lora-rank 16 --max-context-tokens"),
        (
            "--max-memory-gb 22 --lora-rank 16 --precision fp32 --max-context-tokens 12288",
            "set --precision bf16",
        ),
    ],
)
def test_a_refusal_names_changes_that_each_fit(flags, smallest, dry_run):
    with pytest.raises(UsageError, match=f"The smallest change that fits: {smallest}") as refusal:
        dry_run(flags)
    changes = re.findall(r"(?:set|give it) (--.+?)(?:\. |, | where|$)", str(refusal.value))
    assert len(changes) >= 2
    for change in changes:
        assert "# memory: at most" in dry_run(f"{flags} {change}")


@pytest.mark.parametrize(
    "flag", ["--kv-cache-gb 60", "--micro-batch-tokens 99000", "--no-gradient-checkpointing"]
)
def test_a_memory_setting_that_was_given_is_never_changed(flag, dry_run):
    with pytest.raises(UsageError, match=f"The smallest change that fits: leave out {flag.split()[0]}\\."):
        dry_run(f"--max-memory-gb 74 {flag}")


def test_a_config_file_of_the_first_release_may_say_that_checkpointing_is_off(dry_run):
    Path("mine.yaml").write_text("gradient_checkpointing: false")
    assert re.search(r"recomputes \d+ of 36 layers", dry_run("--max-memory-gb 74 --config mine.yaml"))


def test_a_run_that_is_too_large_for_this_cpu_still_shows_its_settings(dry_run, monkeypatch):
    monkeypatch.setattr("mage_fast.run.dry_run.machine_for", lambda *_: card(8))
    printed = dry_run("--device cpu")
    assert all(
        text in printed for text in ("kl_coef: 0.1", "on this CPU, this run needs", "To plan for a GPU")
    )


def test_short_contexts_take_a_smaller_micro_batch_sooner_than_recompute(job):
    plan = plan_memory(replace(job, context=256, lora_rank=16), Wishes(16384), card(20))
    assert (plan.micro_batch_tokens, plan.recomputed(plan.longest_pass)) == (2048, 0)


def test_the_faster_plan_is_taken_as_the_card_grows(job):
    plans = [plan_memory(job, Wishes(4096), card(gb)) for gb in (74, 139, 400)]
    assert [plan.offload for plan in plans] == ["always", "in the rollout", "never"]
    assert [plan.recomputed(32768) > 0 for plan in plans] == [True, True, False]
    assert [plan.recomputed(plan.micro_batch_tokens) for plan in plans] == [0, 0, 0]
    assert plans[0].micro_batch_tokens < plans[1].micro_batch_tokens <= plans[2].micro_batch_tokens == 16384


def test_a_small_host_gets_a_file_and_only_when_it_must(job):
    needed, optional = (plan_memory(job, Wishes(4096), card(gb, host=32)) for gb in (74, 139))
    assert (needed.offload, needed.pins, optional.offload) == ("always", False, "never")


def test_short_contexts_shrink_the_micro_batch_before_anything_is_offloaded(job):
    plan = plan_memory(replace(job, context=512, lora_rank=16), Wishes(16384), card(13))
    assert (plan.offload, 512 <= plan.micro_batch_tokens < 16384) == ("never", True)


@given(
    gb=st.floats(5, 200),
    changes=st.fixed_dictionaries(
        {
            "on_gpu": st.booleans(),
            "itemsize": st.sampled_from([2, 4]),
            "context": st.sampled_from([300, 5000, 32768]),
            "lora_rank": st.sampled_from([0, 16]),
            "ranks": st.sampled_from([1, 8]),
            "second_model": st.sampled_from([None, "trained"]),
        }
    ),
    wishes=st.builds(
        Wishes,
        st.just(4096),
        st.booleans(),
        st.sampled_from([0, 10 * GIB]),
        st.sampled_from([None, True, False]),
    ),
)
def test_a_plan_fits_and_keeps_to_what_was_given(job, gb, changes, wishes):
    job = replace(job, **changes)
    if (plan := plan_memory(job, wishes, card(gb))) is None:
        assert least_budget(job, wishes, card(gb)) > gb
        return
    assert plan.peak <= gb * GIB
    assert plan.pages > job.context
    assert plan.micro_batch_tokens == 4096 or not wishes.fixes_micro_batch
    if wishes.recomputes is not None:
        assert {plan.recomputed(tokens) for tokens in (1, plan.longest_pass)} == {36 * wishes.recomputes}


@pytest.mark.parametrize(
    ("own", "file"),
    [("0::/job/step", "job/memory.max"), ("7:cpu:/\n4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_limit_bounds_what_is_free(own, file, tmp_path):
    (tmp_path / file).parent.joinpath("step").mkdir(parents=True)
    (tmp_path / file).write_text("12345\n")
    (tmp_path / file).parent.joinpath("step", "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(own)
    assert machine._limit_of_cgroup(tmp_path / "own", tmp_path) == 12345
