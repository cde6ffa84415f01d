"""Trials that exercise the sampler, and checks of what it answers."""

import random

import pytest
import torch

from mage_fast.records import Choices, Request, Sampling
from mage_fast.rollout.engine import run_trials
from mage_fast.sampler.batching import Sampler
from mage_fast.sampler.pages import PageTree
from mage_fast.settings.resolved import SamplerSettings
from small_models import flat_logprobs, of_tokens

STOPS = frozenset({2, 5, 9})
CHOICES = Choices([(10, 11, 12), (10, 13, 14, 15), (10, 13, 16), (20,)])
CONTEXT = 120


def conversation(seed, turns=3):
    """A trial that goes on from its replies, drops them, or goes back to its start."""
    rng, exchanges = random.Random(seed), []
    context = start = (*range(20, 34), rng.randrange(3))
    for row in range(turns):
        prompt = (*context, *[rng.randrange(2)] * rng.choice([1, 1, 9]))
        request = Request(prompt, seed, row, 12, rng.choice([None, CHOICES]))
        reply = yield request
        exchanges.append((request, reply))
        context = rng.choice([prompt + reply.ids, prompt + reply.ids, prompt[:-1], start])
    return exchanges


def play(sampler, seeds, sampling=None):
    trials = run_trials(sampler, map(conversation, seeds), sampling or Sampling())
    return [exchange for trial in trials for exchange in trial]


def cache_of(gb, **others):
    return SamplerSettings(gb, CONTEXT, True, "auto", **others)


def new_sampler(policy, pages=None):
    sampler = Sampler(policy, STOPS, cache_of(0.01))
    if pages is not None:
        sampler._pages = PageTree(pages)
    return sampler


def assert_same(first, second):
    assert [reply.ids for _, reply in first] == [reply.ids for _, reply in second]
    for (_, a), (_, b) in zip(first, second, strict=True):
        assert a.logprobs == pytest.approx(b.logprobs, abs=1e-4)


@torch.no_grad()
def assert_matches_flat(exchanges, model, temperature=1.0, vocabulary=None):
    for request, reply in exchanges:
        flat = flat_logprobs(model, request.prompt, reply.ids, reply.allowed, temperature, vocabulary)
        assert reply.logprobs == pytest.approx(of_tokens(flat, reply.ids).tolist(), abs=1e-4)
