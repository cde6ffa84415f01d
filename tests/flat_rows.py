"""Rows for the update, and their loss one row at a time in plain transformers."""

import random

import pytest
import torch

from kernel_inputs import relative_error
from mage_fast.credit.advantages import CreditedRow
from mage_fast.sampler.requests import Reply, StopReason
from mage_fast.settings.config import Config
from mage_fast.trials.records import Row
from mage_fast.update.learner import Learner
from small_models import VOCABULARY, flat_logprobs, of_tokens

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


def assert_same_gradient(policy, original, rows, config, learner=None, tolerance=1e-4, **flat_options):
    policy.zero_grad()
    original.zero_grad()
    stats = (learner or Learner(policy, config)).backward(rows, iteration=1)
    expected = flat_loss(original, rows, config, **flat_options)
    expected.backward()
    assert stats.loss == pytest.approx(expected.item(), rel=tolerance, abs=tolerance / 10)
    for ours, (name, theirs) in zip(policy.parameters(), original.named_parameters(), strict=True):
        assert relative_error(ours.grad.cpu(), theirs.grad) < tolerance, name
    return stats
