"""Launches and bytes moved on a GPU at Qwen3-4B's shape, against their budgets. They need no GPU."""

import pytest

from bench.counts import counting
from bench.trace import all_reply, on_a_card, save_shape
from bench.workloads import random_tokens
from mage_fast.records import Request, Sampling
from mage_fast.run import assembly, launch

BATCH, TOKENS = 128, 4096
CARD_GIB = 132  # with room for a pass that recomputes nothing
COMMAND = f"mage-kuhn --kl-coef 0 --micro-batch-tokens {TOKENS} --max-context-tokens {TOKENS}"
DECODING, UPDATE = f"a decode step of {BATCH} sequences", f"an update of {TOKENS:,} tokens"
BUDGETS = {  # by LoRA's rank: the most launches, and bytes
    0: {DECODING: (450, None), UPDATE: (2500, 150e9)},
    16: {DECODING: (750, None), UPDATE: (2500, 150e9)},
}


def count_phases(plan, _):
    """The update is the forward and backward pass, with a loss on every token."""
    with launch._started(plan) as (parts, display):
        learner = assembly.start_algorithm(plan, parts, display.warn_once).state.learners["policy"]
        assert not parts.memory.recomputed(TOKENS)
        for trial in range(BATCH):
            parts.sampler.submit(trial, Request((*random_tokens(256, "prefix"), trial), trial, 0, 3))
        parts.sampler.step(Sampling())
        prefilled = parts.sampler.computed_tokens
        with counting() as decoding:
            parts.sampler.step(Sampling())
        assert parts.sampler.computed_tokens - prefilled == BATCH
        parts.sampler.release_memory()

        rows = [all_reply(number, TOKENS) for number in range(2)]
        with learner.optimiser.state.at_hand():
            with counting() as update:
                assert learner.backward(rows[:1], 1).tree_tokens == TOKENS
            with counting() as twice:  # the second pass also adds to the gradients
                learner.backward(rows, 1)
            with counting() as step:
                learner.optimiser.step(1e-6)
    return {DECODING: decoding, UPDATE: update, "two such passes": twice, "the optimiser's step": step}


@pytest.mark.parametrize("lora_rank", BUDGETS)
def test_counts(lora_rank, benchmark, note, tmp_path):
    pytest.importorskip("triton")
    command = [
        *COMMAND.split(),
        "--lora-rank",
        str(lora_rank),
        "--model",
        str(save_shape("4B", tmp_path / "model")),
    ]
    phases = benchmark.pedantic(on_a_card, (count_phases, command, CARD_GIB, 1, tmp_path / "run"))
    for name, counts in phases.items():
        note(
            f"{name}{', with LoRA' * bool(lora_rank)}: {counts.launches.total():,} launches, and "
            f"{counts.bytes.total() / 1e9:.1f} GB outside products and attention\n{counts.breakdown()}"
        )
    for name, (launches, moved) in BUDGETS[lora_rank].items():
        assert phases[name].launches.total() <= launches, name
        assert moved is None or phases[name].bytes.total() <= moved, name
