"""Whole runs under a budget, and when memory runs out all the same."""

import json
import os
import re
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import torch

from bench.measure import peak_resident_size
from chat_templates import FAITHFUL, chat_tokenizer
from mage_fast import evaluate
from mage_fast.base.errors import UsageError
from mage_fast.memory import planner
from mage_fast.memory.machine import GIB, Machine
from mage_fast.model import loading, offload
from mage_fast.model.policy import Policy
from mage_fast.run import assembly, launch
from running import SMALL, ending, read, run, ship, without_times
from small_models import small_model

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
FLAGS = "--model shipped --warmup-iterations 0 --kl-coef 0.1 --lr 1e-3 --updates-per-iteration 2"
SHORT = "--max-context-tokens 1500 --micro-batch-tokens 1500"


@contextmanager
def offloading(when):
    """With room for no more than the least that such a plan needs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            planner, "_fastest_first", lambda job, wishes: [(when, wishes.micro_batch_tokens, False)]
        )

        def tightest(job, wishes, _):
            short = planner.most(lambda size: not planner.plan_memory(job, wishes, Machine(size, 0, 0)), GIB)
            return planner.plan_memory(job, wishes, Machine(short + 1, 0, 0))

        patch.setattr("mage_fast.run.fitting.plan_memory", tightest)
        yield


@pytest.mark.parametrize(
    ("flags", "when"),
    [
        ("", "always"),
        ("--precision bf16", "always"),
        ("--precision bf16", "in the rollout"),
        ("--precision bf16 --lora-rank 2", "always"),
        ("--precision bf16 --env tictactoe --algo stepagent-inverse --max-turns 2", "always"),
    ],
)
def test_the_tightest_plan_trains_and_resumes_bit_for_bit_as_the_roomiest(flags, when, capsys):
    ship(FAITHFUL)
    flags = f"{FLAGS} {SHORT} --kv-cache-gb 0.01 {flags}"
    run(f"{flags} --iterations 3", "roomy")
    assert "the optimiser's" not in capsys.readouterr().out
    with offloading(when):
        run(flags)
        run("--resume --iterations 3")
    assert "wait in a file beside the run" in capsys.readouterr().out
    assert ending("run") == ending("roomy")
    assert sorted(os.listdir()) == ["roomy", "run", "shipped"]


def test_a_run_that_cannot_fit_is_refused_before_its_weights_load(monkeypatch):
    ship(FAITHFUL)
    run(FLAGS)
    monkeypatch.setattr(loading, "_read", None)
    for command in (
        lambda: run(f"{FLAGS} --max-memory-gb 0.1", "other"),
        lambda: evaluate.main(["run", "--max-memory-gb", "0.1"]),
    ):
        with pytest.raises(
            UsageError, match=r"needs [\d.]+ GiB at its limits, and has 0.1\. .* --max-memory-gb"
        ):
            command()
    assert sorted(os.listdir()) == ["run", "shipped"]


def test_a_resumed_run_is_told_which_changes_need_a_new_one(monkeypatch):
    run()
    monkeypatch.setattr(assembly, "machine_for", lambda *_: Machine(GIB / 8, 0, 0))
    with pytest.raises(UsageError, match="start a new run with --max-context-tokens"):
        run("--resume --iterations 3 --max-memory-gb 1")


def test_a_run_that_goes_over_its_budget_says_so(monkeypatch, capsys):
    sizes = count(0, 30 * GIB)
    monkeypatch.setattr(launch, "peak_resident_size", lambda: next(sizes))
    run("--max-memory-gb 20")
    assert capsys.readouterr().err.count("has gone over --max-memory-gb 20") == 1


def test_with_no_budget_a_cpu_only_warns_of_contexts_that_may_never_come(monkeypatch, capsys):
    monkeypatch.setattr(assembly, "machine_for", lambda *_: Machine(GIB / 10, 0, 0))
    out = run()
    assert "memory may run out, as this run needs" in capsys.readouterr().err
    assert read(f"{out}/config.json")["max_context_tokens"] == 32768


def with_room_for(tokens, monkeypatch, from_pass=0):
    """A larger pass fails at the end of its backward pass, when it has added to the gradients."""
    forward, passes = Policy.forward, []

    def exhausted(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limited(policy, tree, *others):
        passes.append(len(tree.tokens))
        hook = policy.decoder.embed_tokens.register_forward_hook(
            lambda _, __, out: out.register_hook(exhausted) and None
        )
        if len(tree.tokens) <= tokens or len(passes) <= from_pass:
            hook.remove()
        with hook:
            return forward(policy, tree, *others)

    monkeypatch.setattr(Policy, "forward", limited)
    return passes


def test_a_step_that_runs_out_is_made_again_in_smaller_passes_with_the_same_gradient(monkeypatch, capsys):
    expected = without_times(run("--groups 4", "usual"))
    passes = with_room_for(250, monkeypatch)
    for ours, theirs in zip(without_times(run("--groups 4")), expected, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(
            (theirs["loss"], theirs["grad_norm"]), rel=1e-4
        )
    savings = re.findall("tried again with (.*)", capsys.readouterr().err)
    assert (savings[0], savings[1][:16]) == ("every layer recomputed", "micro-batches of")
    assert sum(size > 250 for size in passes) == len(savings)  # the smaller plan stays


@pytest.mark.parametrize(
    ("steps_taken", "flags", "is_exact"),
    [(0, "", True), (1, "", False), (1, "--save-every 1", True), (1, "--loss hooks:loss", True)],
)
def test_a_run_that_runs_out_for_good_saves_and_says_what_would_fit(
    steps_taken, flags, is_exact, monkeypatch, capsys
):
    flags += " --updates-per-iteration 2 --iterations 3"
    with monkeypatch.context() as patch:
        with_room_for(10, patch, from_pass=2 + steps_taken)
        with pytest.raises(UsageError, match=r"of \d+ tokens.* --max-context-tokens \d+ --model run/model"):
            run(flags)
    said = capsys.readouterr().err
    assert all(
        saving in said for saving in ("the sampler's cache released", "the optimiser's state offloaded")
    )
    assert ("saved with 1 of the next iteration's steps" not in said) == is_exact
    assert (os.listdir("run/checkpoints"), Path("run/model/iteration.txt").read_text()) == (["000001"], "1\n")
    assert (ending("run") == ending(run(f"{flags} --iterations 1", "first"))) == is_exact
    assert (ending(run("--resume", sizes="")) == ending(run(flags, "unbroken"))) == is_exact


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_what_is_offloaded_to_a_file_leaves_the_process(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    small, large = offload.offloaded([torch.Size([3]), torch.Size([2**12, 2**12])], tmp_path)
    large += 2
    before = resident()
    offload.page_out()
    assert before - resident() > 0.95 * large.nbytes
    assert (small.tolist(), large.eq(2).all(), os.listdir(tmp_path)) == ([0, 0, 0], True, [])
    with pytest.raises(UsageError, match=r"cannot offload .* name an --out on another disk"):
        offload.offloaded([torch.Size([3])], tmp_path / "missing")


def test_pinned_memory_is_registered_once_and_released_with_its_last_tensor(monkeypatch, capsys):
    class Runtime:
        def cudaHostRegister(self, address, size, _):
            pinned[address] = size
            return 0

        def cudaHostUnregister(self, address):
            del pinned[address]

    pinned = {}
    monkeypatch.setattr(offload, "_runtime", Runtime)
    first, second = offload.offloaded([torch.Size([64]), torch.Size([2, 64])], None)
    assert pinned == {first.data_ptr(): first.nbytes + second.nbytes}
    del first
    assert pinned
    del second
    assert not pinned

    monkeypatch.setattr(Runtime, "cudaHostRegister", lambda *_: 2)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    assert offload.offloaded([torch.Size([2])], None)[0].tolist() == [0, 0]
    assert "cannot pin" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["always", "in the rollout"])
def test_a_gpu_trains_alike_with_its_optimiser_in_pinned_memory(when, capsys):
    flags = f"--device cuda {SHORT} --kv-cache-gb 0.01 --max-memory-gb 8"
    expected = without_times(run(flags, "roomy"))
    with offloading(when):
        actual = without_times(run(flags))
    assert [line["grad_norm"] for line in actual] == pytest.approx(
        [e["grad_norm"] for e in expected], rel=1e-3
    )
    assert "wait in the host's memory" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only glibc's malloc is told to give memory back")
def test_a_process_stays_within_a_budget_that_its_activations_alone_would_break():
    """Unplanned, the pass over its 4,000 tokens would keep 1.7 GiB."""
    shape = {"hidden_size": 64, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 2}
    small_model("llama", **shape, vocab_size=400, max_position_embeddings=4096).save_pretrained("shipped")
    chat_tokenizer(None).save_pretrained("shipped")
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "~" * 4000}]
    Path("expert.jsonl").write_text(json.dumps({"messages": messages}))
    command = (
        f"-m mage_fast.train --model shipped --algo sft --expert expert.jsonl {SMALL} --groups 1 --out run"
    )
    peak = peak_resident_size([sys.executable, *command.split(), "--device", "cpu", "--max-memory-gb", "1.9"])
    assert read("run/metrics.jsonl")[0]["update_tokens"] > 4000
    assert peak <= 1.9 * GIB
