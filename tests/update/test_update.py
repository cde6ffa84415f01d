import copy
import math
import random
from dataclasses import replace
from itertools import chain
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flat_rows import UPDATE, assert_same_gradient, make_row, random_rows, reasoning_rows
from mage_fast.model import fused_steps
from mage_fast.update.learner import Learner
from mage_fast.update.tree import count_distinct_tokens, split_evenly, split_into_trees
from mage_kernels import layer_steps, product
from small_models import FEATURES, VOCABULARY, flat_logprobs, of_tokens, policy_and_original


@pytest.mark.parametrize("family", FEATURES)
@settings(max_examples=6)
@given(seed=st.integers(0, 10_000), budget=st.sampled_from([4096, 60, 1]))
def test_every_gradient_matches_flat_rows(family, backend, seed, budget):
    policy, original = policy_and_original(family, backend)
    assert_same_gradient(
        policy, original, random_rows(original, seed), replace(UPDATE, micro_batch_tokens=budget)
    )


@torch.no_grad()
def move_alike(policy, original):
    for ours, theirs in zip(policy.parameters(), original.parameters(), strict=True):
        theirs.copy_(ours.add_(0.1 * torch.randn_like(ours)))


def test_kl_is_from_the_initial_model(backend):
    policy, original = policy_and_original("gemma2", backend)
    config = replace(UPDATE, kl_coef=0.5, micro_batch_tokens=60)
    learner, initial = Learner(policy, config), copy.deepcopy(original)
    move_alike(policy, original)
    stats = assert_same_gradient(
        policy, original, random_rows(original, 0), config, learner, reference=initial
    )
    assert stats.kl > 0.01


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "gemma3_text", "phi3", "granite", "phi", "gpt2", "qwen3_moe"]
)
def test_packed_products_give_the_same_gradient_with_kl_and_checkpointing(family, monkeypatch):
    calls, linears = [], fused_steps.linears
    monkeypatch.setattr(fused_steps, "linears", lambda *inputs: calls.append(1) or linears(*inputs))
    for module in (fused_steps, product):
        monkeypatch.setattr(module, "beats_torch", lambda weight: True)
    for module in (fused_steps, layer_steps):
        monkeypatch.setattr(module, "LEAST_WIDTH", 0)
    policy, original = policy_and_original(family, "native")
    config = replace(UPDATE, kl_coef=0.5, gradient_checkpointing=True)
    learner, initial = Learner(policy, config), copy.deepcopy(original)
    move_alike(policy, original)
    calls.clear()
    assert_same_gradient(policy, original, random_rows(original, 0), config, learner, reference=initial)
    assert calls


def test_warm_up_raises_all_allowed_tokens(backend):
    policy, original = policy_and_original("phi", backend)
    config = replace(UPDATE, warmup_iterations=1)
    assert_same_gradient(policy, original, random_rows(original, 1), config, warm_up=True)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_checkpointing_recomputes_layers_for_the_same_gradient(family, backend):
    policy, original = policy_and_original(family, backend)
    calls = []
    mlp = next(module for name, module in policy.named_modules() if name.endswith(("up_proj", "mlp.c_fc")))
    mlp.register_forward_pre_hook(lambda *_: calls.append(1) if torch.is_grad_enabled() else None)
    assert_same_gradient(
        policy, original, random_rows(original, 2), replace(UPDATE, gradient_checkpointing=True)
    )
    assert len(calls) == 2


@pytest.mark.parametrize("budget", [4096, 1])
@pytest.mark.parametrize("warm_up", [False, True])
def test_reasoning_and_its_choice_are_both_trained_but_warm_up_takes_only_the_choice(
    backend, budget, warm_up
):
    policy, original = policy_and_original("qwen3", backend)
    config = replace(UPDATE, warmup_iterations=int(warm_up), micro_batch_tokens=budget)
    assert_same_gradient(policy, original, reasoning_rows(original, 0), config, warm_up=warm_up)


def test_spare_rows_of_the_head_get_no_gradient(backend):
    policy, original = policy_and_original("phi", backend, vocab_size=VOCABULARY + 9)
    assert_same_gradient(policy, original, random_rows(original, 3), UPDATE)
    assert policy.head.weight.grad[VOCABULARY:].eq(0).all()


@pytest.mark.parametrize("budget", [4096, 1])
def test_the_mean_is_over_tokens_not_rows_or_micro_batches(backend, budget):
    policy, original = policy_and_original("qwen3", backend)
    rng = random.Random(0)
    rows = [
        make_row(original, rng, (1, n), tuple(rng.choices(range(50), k=size)))
        for n, size in enumerate([1, 100] * 2)
    ]
    stats = assert_same_gradient(policy, original, rows, replace(UPDATE, micro_batch_tokens=budget))
    assert stats.sampled_tokens == 202


def test_a_nan_advantage_reaches_neither_weights_nor_adam(backend):
    policy, original = policy_and_original("llama", backend)
    learner, rows = Learner(policy, UPDATE), random_rows(original, 0)
    learner.update(rows, 1)
    before = copy.deepcopy(learner.tensors("", ()))
    assert learner.update([replace(rows[0], advantage=math.nan), *rows], 2).skipped_steps == 1
    torch.testing.assert_close(learner.tensors("", ()), before, rtol=0, atol=0)
    assert learner.update(rows, 3).skipped_steps == 0


def test_steps_take_whole_groups_and_the_rate_decays(monkeypatch):
    policy, original = policy_and_original("llama", "native")
    learner = Learner(policy, replace(UPDATE, updates_per_iteration=2, decay_iterations=10))
    seen, backward = [], learner.backward
    monkeypatch.setattr(learner, "backward", lambda rows, *rest: seen.append(rows) or backward(rows, *rest))
    rows = random_rows(original, 0)
    assert [learner.update(rows, n).lr for n in (1, 6, 11, 99)] == pytest.approx([1e-3, 5.2e-4, 4e-5, 4e-5])
    assert sorted(group for step in seen[:2] for group in {row.group for row in step}) == [0, 1, 2]
    assert len(seen[0]) + len(seen[1]) == len(rows)


def test_more_steps_than_groups_take_even_parts_of_one_each(monkeypatch):
    policy, original = policy_and_original("llama", "native")
    learner, seen = Learner(policy, replace(UPDATE, updates_per_iteration=2 * UPDATE.groups)), []
    monkeypatch.setattr(learner, "backward", lambda rows, *_: seen.append(rows))
    learner.update(rows := random_rows(original, 0), 1)
    assert sorted(id(row) for step in seen for row in step) == sorted(map(id, rows))
    for group in range(UPDATE.groups):
        one, other = (step for step in seen if {row.group for row in step} == {group})
        assert abs(len(one) - len(other)) <= 1


@given(
    sequences=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple), min_size=1),
    budget=st.integers(1, 40),
    worth=st.sampled_from([1, 256]),
)
def test_trees_cover_every_sequence_within_the_budget(sequences, budget, worth):
    with patch("mage_fast.update.tree._WORTH_STOPPING_EARLY", worth):
        trees = list(split_into_trees(sequences, budget))
    assert sorted(sequence for tree in trees for sequence in tree.paths) == sorted(set(sequences))
    for tree in trees:
        assert len(tree.tokens) <= budget or tree.depths == [*range(len(tree.tokens))]
        assert len(tree.tokens) == len({ids[: end + 1] for ids in tree.paths for end in range(len(ids))})
        assert len(tree.tokens) == count_distinct_tokens(tree.paths)
        for sequence, path in tree.paths.items():
            nodes = path[: len(sequence)]
            assert [(tree.depths[node], tree.tokens[node]) for node in nodes] == [*enumerate(sequence)]


def test_a_tree_stops_between_trials_rather_than_repeat_a_long_path():
    rows = [(0,) * 100 + (trial,) * 900 + (reply,) * 500 for trial in (1, 2, 3) for reply in (4, 5, 6)]
    assert [len(tree.tokens) for tree in split_into_trees(rows, 4096)] == [2500] * 3


def test_a_tree_is_shared_out_evenly_by_tokens():
    sequences = [(0, 0, branch, *[7] * length) for branch, length in enumerate([31, 9, 10, 10])]
    assert list(map(count_distinct_tokens, split_evenly(sequences, 2))) == [34, 34]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1).map(tuple)), st.integers(2, 4))
def test_each_sequence_goes_to_one_rank_and_no_share_is_a_context_over_the_mean(sequences, ranks):
    shares = split_evenly(sequences, ranks)
    assert (len(shares), [*chain(*shares)]) == (ranks, sorted(set(sequences)))
    longest = max(map(len, sequences), default=0)
    assert max(map(count_distinct_tokens, shares)) <= count_distinct_tokens(sequences) / ranks + 2 * longest


@pytest.mark.parametrize(("low", "high"), [(0.05, 0.6), (0.7, 0.0), (1.0, 9.0)])
def test_the_clipping_bounds_reach_the_gradient_and_the_clip_fraction(backend, low, high):
    policy, original = policy_and_original("llama", backend)
    rows, cut = random_rows(original, 0), []
    stats = assert_same_gradient(policy, original, rows, replace(UPDATE, clip_low=low, clip_high=high))
    for credited in rows:
        row = credited.row
        logprobs = flat_logprobs(original, row.prompt_ids, row.reply_ids, row.allowed_ids, UPDATE.temperature)
        ratios = (of_tokens(logprobs, row.reply_ids) - torch.tensor(row.logprobs)).exp().tolist()
        free = (0, 1 + high) if credited.advantage > 0 else (1 - low, 3)
        cut += [not free[0] <= ratios[at] <= free[1] for at in row.sampled_positions()]
    assert stats.clip_fraction == pytest.approx(sum(cut) / len(cut))
