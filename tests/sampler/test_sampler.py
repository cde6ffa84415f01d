from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaMLP

from conversations import STOPS, assert_matches_flat, assert_same, cache_of, new_sampler, play
from flat_rows import UPDATE, assert_same_gradient, random_rows
from mage_fast.base.errors import UsageError
from mage_fast.records import Choices, Request, Sampling
from mage_fast.rollout import engine
from mage_fast.rollout.engine import run_trials
from mage_fast.sampler import batching
from mage_fast.sampler.batching import Sampler
from mage_fast.sampler.fused_layer import FusedLayer
from mage_fast.sampler.pages import PageTree, empty_table
from mage_kernels.packed_linear import packing_pays
from resolving import row_with
from small_models import FEATURES, VOCABULARY, flat_logprobs, policy_and_original


@pytest.mark.parametrize("family", FEATURES)
def test_logprobs_match_plain_transformers(family, backend):
    policy, original = policy_and_original(family, backend)
    exchanges = play(new_sampler(policy), range(30), Sampling(temperature=0.6))
    assert max(len(request.prompt + reply.ids) for request, reply in exchanges) > 40  # five windows
    assert_matches_flat(exchanges, original, temperature=0.6)


@pytest.fixture(scope="module")
def llama():
    return policy_and_original("llama", "native")


@given(seeds=st.lists(st.integers(0, 10_000), min_size=1, max_size=12))
def test_each_distinct_token_is_computed_once(llama, seeds):
    sampler = new_sampler(llama[0])
    exchanges = play(sampler, seeds)
    rows = [row_with(reply.ids, prompt_ids=ask.prompt, allowed_ids=reply.allowed) for ask, reply in exchanges]
    inputs = [row.prompt_ids + row.reply_ids[: row.sampled_positions()[-1]] for row in rows]
    assert sampler.computed_tokens == len({ids[: end + 1] for ids in inputs for end in range(len(ids))})
    assert_matches_flat(exchanges, llama[1])


@given(
    seed=st.integers(0, 1000),
    pages=st.integers(78, 130),
    step_tokens=st.sampled_from([5, 2048]),
    live=st.sampled_from([3, 512]),
)
def test_a_tiny_cache_and_small_batches_change_nothing(llama, seed, pages, step_tokens, live):
    seeds = range(seed, seed + 12)
    expected = play(new_sampler(llama[0]), seeds)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "MAX_STEP_TOKENS", step_tokens)
        patch.setattr(engine, "MAX_LIVE_TRIALS", live)
        assert_same(play(new_sampler(llama[0], pages), seeds), expected)


def test_a_tiny_cache_pauses_replies_and_stays_within_its_pages(llama):
    ample, tiny = new_sampler(llama[0]), new_sampler(llama[0], pages=78)
    for key_pages, _ in tiny._model.cache.layers:
        key_pages[78:] = torch.nan
    assert_same(play(tiny, range(30)), play(ample, range(30)))
    assert tiny.computed_tokens > ample.computed_tokens
    assert all(key_pages[78:].isnan().all() for key_pages, _ in tiny._model.cache.layers)


def test_the_cache_keeps_to_its_budget(llama):
    cache = Sampler(llama[0], STOPS, cache_of(0.001))._model.cache
    size = sum(pool.nbytes for layer in cache.layers for pool in layer) + cache.hidden.nbytes
    assert 0.99 * 0.001 * 2**30 < size <= 0.001 * 2**30
    with pytest.raises(UsageError, match="less than one context of 120"):
        Sampler(llama[0], STOPS, cache_of(1e-5))


def test_no_trial_waits_for_a_slower_one(llama):
    def trial(name, lengths):
        for row, length in enumerate(lengths):
            yield Request((1, row), 0, row, length)
        finished.append(name)

    finished = []
    run_trials(
        Sampler(llama[0], frozenset(), cache_of(0.01)),
        [trial("slow", [30]), trial("quick", [3, 3, 3])],
        Sampling(),
    )
    assert finished == ["quick", "slow"]


def test_back_ends_play_the_same_trials(llama):
    reference, _ = policy_and_original("llama", "reference")
    assert_same(play(new_sampler(llama[0]), range(20)), play(new_sampler(reference), range(20)))


def test_a_trial_does_not_depend_on_its_neighbours(llama):
    assert_same(play(new_sampler(llama[0]), [7]), play(new_sampler(llama[0]), [3, 4, 7])[-3:])


def test_an_update_leaves_nothing_stale(backend):
    policy, original = policy_and_original("llama", backend)
    sampler = new_sampler(policy)
    before = play(sampler, range(6))
    with torch.no_grad():
        for ours, theirs in zip(policy.parameters(), original.parameters(), strict=True):
            theirs.copy_(ours.add_(0.1 * torch.randn_like(ours)))
    sampler.weights_changed()
    after = play(sampler, range(6))
    assert after != before
    assert after == play(new_sampler(policy), range(6))
    assert_matches_flat(after, original)


def test_any_stop_id_ends_a_reply_and_stays_in_it(llama):
    replies = [reply for request, reply in play(new_sampler(llama[0]), range(80)) if request.choices is None]
    assert {reply.ids[-1] for reply in replies if reply.complete} == STOPS
    assert {len(reply.ids) for reply in replies if not reply.complete} == {12}
    assert not any(STOPS & set(reply.ids[:-1]) for reply in replies)


def test_spare_rows_of_the_head_are_never_sampled(backend):
    policy, original = policy_and_original("phi", backend, vocabulary=VOCABULARY, vocab_size=2 * VOCABULARY)
    exchanges = play(new_sampler(policy), range(10))
    assert max(max(reply.ids) for _, reply in exchanges) < VOCABULARY
    assert_matches_flat(exchanges, original, vocabulary=VOCABULARY)


def test_a_choice_of_one_needs_no_model(llama):
    def trial():
        return (yield Request((1, 2), 0, 0, 3, Choices([(7, 8, 9)])))

    sampler = new_sampler(llama[0])
    (reply,) = run_trials(sampler, [trial()], Sampling())
    assert (reply.ids, reply.logprobs, reply.allowed) == ((7, 8, 9), (0, 0, 0), ((7,), (8,), (9,)))
    assert sampler.computed_tokens == 0


@pytest.mark.parametrize("sampling", [Sampling(0.0), Sampling(top_k=1), replace(Sampling(), top_p=1e-6)])
@torch.no_grad()
def test_greedy_settings_take_the_likeliest_token(llama, sampling):
    for request, reply in play(new_sampler(llama[0]), range(5), sampling):
        assert flat_logprobs(llama[1], request.prompt, reply.ids, reply.allowed).argmax(1).tolist() == [
            *reply.ids
        ]


def test_damaged_weights_are_reported():
    policy, _ = policy_and_original("llama", "native")
    policy.decoder.norm.weight.data[0] = torch.nan
    with pytest.raises(UsageError, match="not finite"):
        play(new_sampler(policy), [0])


@pytest.mark.skipif(not packing_pays(), reason="this build has no fused layers")
@pytest.mark.parametrize(
    ("family", "overrides", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 2),
        ("qwen2", {}, 2),
        ("qwen3", {}, 2),
        ("mistral", {}, 2),
        ("llama", {"hidden_act": "gelu"}, 0),
        *((family, {}, 2) for family in ("granite", "gemma2", "gemma3_text", "phi3")),
        ("gpt2", {}, 0),
    ],
)
def test_known_layers_are_fused_and_follow_their_weights(family, overrides, fused):
    policy, original = policy_and_original(family, "native", **overrides)
    sampler = new_sampler(policy)
    assert sum(isinstance(module, FusedLayer) for module in sampler._model._copy.decoder.modules()) == fused
    for ours, theirs in zip(policy.parameters(), original.parameters(), strict=True):
        ours.data.copy_(theirs.data.add_(0.1 * torch.randn_like(theirs)))
    sampler.weights_changed()
    assert_matches_flat(play(sampler, range(6)), original)


@pytest.mark.skipif(not packing_pays(), reason="this build has no fused layers")
def test_a_known_layer_that_behaves_otherwise_is_left_as_it_is(monkeypatch):
    stock = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: 1.01 * stock(self, x))
    policy, original = policy_and_original("llama", "native")
    with pytest.warns(UserWarning, match="LlamaDecoderLayer differs"):
        assert_matches_flat(play(new_sampler(policy), range(3)), original)
    with pytest.warns(UserWarning, match="LlamaDecoderLayer differs"):
        assert_same_gradient(policy, original, random_rows(original, 0), UPDATE)


def test_sequences_that_decode_together_get_runs_of_pages_and_all_pages_can_be_used():
    pages, tables = PageTree(200), [empty_table() for _ in range(4)]
    for _ in range(50):
        for token, table in enumerate(tables):
            pages.extend(table, (token,))
    assert [list(table[:32]) for table in tables] == [[*range(32 * n, 32 * n + 32)] for n in range(4)]
    assert (pages.vacant, sorted(page for table in tables for page in table)) == (0, [*range(200)])
