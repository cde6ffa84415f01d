import copy
import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_inputs import relative_error
from mage_fast.credit.advantages import CreditedRow
from mage_fast.sampler.requests import Reply, StopReason
from mage_fast.settings.config import Config
from mage_fast.trials.records import Row
from mage_fast.update.learner import Learner
from mage_fast.update.tree import count_distinct_tokens, split_into_trees
from small_models import FEATURES, VOCABULARY, flat_logprobs, of_tokens, policy_and_original

CONFIG = Config(
    actions="choice",
    groups=3,
    lr=1e-3,
    weight_decay=0.01,
    entropy_coef=0.2,
    temperature=0.6,
    warmup_iterations=0,
    decay_iterations=0,
    micro_batch_tokens=4096,
)


def make_row(model, rng, prompt, ids, allowed=None, kind="play"):
    """Its old log-probs are off by enough to reach every branch of the clipping."""
    with torch.no_grad():
        exact = of_tokens(flat_logprobs(model, prompt, ids, allowed, CONFIG.temperature, VOCABULARY), ids)
    reply = Reply(ids, tuple(value + rng.gauss(0, 0.7) for value in exact.tolist()), allowed, True)
    row = Row(kind, 0, "", prompt, reply, "", None, StopReason.STOP, True)
    return CreditedRow(row, rng.randrange(3), 0.0, 0.0, rng.gauss(0, 1))


def random_rows(model, seed, count=10):
    """Rows that extend, cut short and repeat each other, as free text and as choices."""
    rng, rows = random.Random(seed), []
    contexts = [tuple(rng.choices(range(VOCABULARY), k=30)), (4,)]
    for _ in range(count):
        earlier = rng.choice(contexts)
        prompt = earlier[: rng.choice([len(earlier), rng.randint(1, len(earlier))])]
        prompt += tuple(rng.choices(range(3), k=rng.choice([0, 0, 10])))
        ids = tuple(rng.choices(range(3), k=rng.randint(1, 5)))
        options = [(0, 1, 2), (0, 1, 2, 40)]
        allowed = (rng.choice(options), *(rng.choice([(token,), *options]) for token in ids[1:]))
        for _ in range(rng.choice([1, 1, 2])):
            mode = rng.choice([(allowed, "play"), (None, "play"), (None, "reflect")])
            rows.append(make_row(model, rng, prompt, ids, *mode))
        contexts.append(prompt + ids)
    return rows


def flat_loss(model, rows, config, reference=None, warm_up=False):
    """docs/method.md, one row and one token at a time."""
    losses = []
    for credited in rows:
        row, reply, advantage = credited.row, credited.row.reply, credited.advantage
        arguments = (row.prompt, reply.ids, reply.allowed, config.temperature, VOCABULARY)
        logprobs = flat_logprobs(model, *arguments)
        ref_logprobs = flat_logprobs(reference, *arguments).detach() if reference else logprobs.detach()
        for at, token in enumerate(reply.ids):
            logp, possible = logprobs[at, token], logprobs[at][logprobs[at].isfinite()]
            if len(possible) == 1 or (warm_up and reply.allowed is None):
                continue
            ratio, d = (logp - reply.logprobs[at]).exp(), ref_logprobs[at, token] - logp
            loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
            loss = loss.clamp(max=-3 * advantage) if advantage < 0 else loss
            entropy_coef = (
                0.001 if row.kind == "reflect" and config.actions == "choice" else config.entropy_coef
            )
            loss = loss + entropy_coef * (possible.exp() * possible).sum()
            loss = loss + config.kl_coef * (d.exp() - d - 1).clamp(-10, 10)
            losses.append(-possible.mean() if warm_up else loss)
    return torch.stack(losses).mean()


def assert_same_gradient(policy, original, rows, config, learner=None, **flat_options):
    policy.zero_grad()
    original.zero_grad()
    stats = (learner or Learner(policy, config)).backward(rows, iteration=1)
    expected = flat_loss(original, rows, config, **flat_options)
    expected.backward()
    assert stats.loss == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    for ours, (name, theirs) in zip(policy.parameters(), original.named_parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4, name
    return stats


@pytest.mark.parametrize("family", FEATURES)
@settings(max_examples=6)
@given(seed=st.integers(0, 10_000), budget=st.sampled_from([4096, 60, 1]))
def test_every_gradient_matches_flat_rows(family, backend, seed, budget):
    policy, original = policy_and_original(family, backend)
    assert_same_gradient(
        policy, original, random_rows(original, seed), replace(CONFIG, micro_batch_tokens=budget)
    )


def test_kl_is_from_the_initial_model(backend):
    policy, original = policy_and_original("gemma2", backend)
    config = replace(CONFIG, kl_coef=0.5, actions="text", micro_batch_tokens=60)
    learner, initial = Learner(policy, config), copy.deepcopy(original)
    with torch.no_grad():
        for ours, theirs in zip(policy.parameters(), original.parameters(), strict=True):
            theirs.copy_(ours.add_(0.1 * torch.randn_like(ours)))
    stats = assert_same_gradient(
        policy, original, random_rows(original, 0), config, learner, reference=initial
    )
    assert stats.kl > 0.01


def test_warm_up_raises_all_allowed_tokens(backend):
    policy, original = policy_and_original("phi", backend)
    config = replace(CONFIG, warmup_iterations=1)
    assert_same_gradient(policy, original, random_rows(original, 1), config, warm_up=True)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_checkpointing_recomputes_layers_for_the_same_gradient(family, backend):
    policy, original = policy_and_original(family, backend)
    calls = []
    mlp = next(module for name, module in policy.named_modules() if name.endswith("mlp"))
    mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_gradient(
        policy, original, random_rows(original, 2), replace(CONFIG, gradient_checkpointing=True)
    )
    assert len(calls) == 2


def test_spare_rows_of_the_head_get_no_gradient(backend):
    policy, original = policy_and_original("phi", backend, vocab_size=VOCABULARY + 9)
    assert_same_gradient(policy, original, random_rows(original, 3), CONFIG)
    assert policy.head.weight.grad[VOCABULARY:].eq(0).all()


@pytest.mark.parametrize("budget", [4096, 1])
def test_the_mean_is_over_tokens_not_rows_or_micro_batches(backend, budget):
    policy, original = policy_and_original("qwen3", backend)
    rng = random.Random(0)
    rows = [
        make_row(original, rng, (1, n), tuple(rng.choices(range(50), k=size)))
        for n, size in enumerate([1, 100] * 2)
    ]
    stats = assert_same_gradient(policy, original, rows, replace(CONFIG, micro_batch_tokens=budget))
    assert stats.sampled_tokens == 202


def test_a_nan_advantage_reaches_neither_weights_nor_adam(backend):
    policy, original = policy_and_original("llama", backend)
    learner, rows = Learner(policy, CONFIG), random_rows(original, 0)
    learner.update(rows, 1)
    before = copy.deepcopy((policy.state_dict(), learner.optimiser.state_dict()["state"]))
    assert learner.update([replace(rows[0], advantage=math.nan), *rows], 2).skipped_steps == 1
    torch.testing.assert_close(
        (policy.state_dict(), learner.optimiser.state_dict()["state"]), before, rtol=0, atol=0
    )
    assert learner.update(rows, 3).skipped_steps == 0


def test_steps_take_whole_groups_and_the_rate_decays(monkeypatch):
    policy, original = policy_and_original("llama", "native")
    learner = Learner(policy, replace(CONFIG, updates_per_iteration=2, decay_iterations=10))
    seen, backward = [], learner.backward
    monkeypatch.setattr(learner, "backward", lambda rows, n: seen.append(rows) or backward(rows, n))
    rows = random_rows(original, 0)
    assert [learner.update(rows, n).lr for n in (1, 6, 11, 99)] == pytest.approx([1e-3, 5.2e-4, 4e-5, 4e-5])
    assert sorted(group for step in seen[:2] for group in {row.group for row in step}) == [0, 1, 2]
    assert len(seen[0]) + len(seen[1]) == len(rows)


@given(
    sequences=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple), min_size=1),
    budget=st.integers(1, 40),
)
def test_trees_cover_every_sequence_within_the_budget(sequences, budget):
    trees = list(split_into_trees(sequences, budget))
    assert sorted(sequence for tree in trees for sequence in tree.paths) == sorted(set(sequences))
    for tree in trees:
        assert len(tree.tokens) <= budget or tree.depths == [*range(len(tree.tokens))]
        assert len(tree.tokens) == len({ids[: end + 1] for ids in tree.paths for end in range(len(ids))})
        assert len(tree.tokens) == count_distinct_tokens(tree.paths)
        for sequence, path in tree.paths.items():
            nodes = path[: len(sequence)]
            assert [(tree.depths[node], tree.tokens[node]) for node in nodes] == [*enumerate(sequence)]
