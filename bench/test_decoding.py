"""Sampling a batch of replies after a shared prefix, which is already cached."""

import pytest
import torch
from transformers import DynamicCache

from bench.costs import decoding_work
from bench.race import OURS, Contender
from bench.rivals import llama_cpp
from bench.rivals.flat_loop import generate
from bench.trainer import Trainer
from bench.workloads import random_tokens
from mage_fast.records import Request, Sampling
from mage_fast.rollout.engine import run_trials

PREFIX = random_tokens(256, "prefix")


def our_sampler(setting, batch, steps):
    sampler = Trainer(setting, setting.workload("single")).sampler

    def reply(first_token, length):
        yield Request((*PREFIX, first_token), first_token, 0, length)

    def run():
        run_trials(sampler, (reply(token, steps) for token in range(batch)), Sampling())

    run()
    sampler.weights_changed()
    run_trials(sampler, [reply(batch, 1)], Sampling())
    return run


@torch.no_grad()
def transformers_generate(setting, batch, steps):
    model = setting.new_model("sdpa").to(setting.dtype)
    prompts = torch.tensor([(*PREFIX, token) for token in range(batch)], device=setting.device)

    def cached_prefix():
        cache = DynamicCache(config=model.config)
        generate(model, prompts[:1, :-1], 1, past_key_values=cache)
        cache.batch_repeat_interleave(batch)
        return cache

    generate(model, prompts, 2, past_key_values=cached_prefix())
    cache = cached_prefix()
    return lambda: generate(model, prompts, steps, past_key_values=cache)


@pytest.mark.parametrize("batch", [16, 64])
def test_decoding(race, setting, batch, tmp_path):
    steps = 4 if setting.size == "smoke" else 16
    work = decoding_work(setting, len(PREFIX), batch, steps)
    contenders = [
        Contender(OURS, lambda: our_sampler(setting, batch, steps)),
        Contender(
            "transformers generate, eager",
            lambda: transformers_generate(setting, batch, steps),
            setting.why_torch_crawls,
        ),
        Contender(
            "llama.cpp",
            lambda: llama_cpp.llama_cpp(setting, tmp_path, len(PREFIX), batch, steps),
            llama_cpp.why_skipped(setting),
            is_a_program=True,
        ),
    ]
    race(f"decoding: batch {batch}", contenders, work, rounds=3)
