"""Sampling a batch of replies after a shared prefix, which is already cached."""

from functools import partial

import pytest
import torch
from transformers import DynamicCache

from bench.costs import decoding_work
from bench.race import OURS, Contender
from bench.rivals import engines, llama_cpp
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For the rivals' copies of the model."""
    return tmp_path_factory.mktemp("models")


@pytest.mark.parametrize("batch", [1, 16, 64])
def test_decoding(race, setting, batch, folder):
    steps = 4 if setting.size == "smoke" else 64 if setting.on_gpu else 16
    prompts = [(*PREFIX, token) for token in range(batch)]

    def program(name, prepare, skipped):
        return Contender(name, partial(prepare, setting, folder, prompts, steps), skipped, is_a_program=True)

    contenders = [
        Contender(OURS, lambda: our_sampler(setting, batch, steps)),
        Contender(
            "transformers generate, eager",
            lambda: transformers_generate(setting, batch, steps),
            setting.why_torch_crawls,
        ),
        program("llama.cpp", llama_cpp.llama_cpp, llama_cpp.why_skipped(setting)),
        program("OpenVINO GenAI", engines.openvino, engines.why_no_openvino(setting)),
        program("vLLM", engines.vllm, engines.why_no_vllm(setting)),
    ]
    race(f"decoding: batch {batch}", contenders, decoding_work(setting, len(PREFIX), batch, steps), rounds=3)
