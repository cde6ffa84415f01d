"""The gradients of `sft` and StepAgent, against their formulas on flat rows in plain transformers."""

import copy
import random
from dataclasses import replace

import pytest
import torch

from flat_rows import UPDATE, flat_loss, make_row
from kernel_inputs import relative_error
from mage_fast.algorithms.sft import Supervised
from mage_fast.algorithms.stepagent import ImplicitReward, InverseReward
from mage_fast.settings.resolved import AlgorithmSettings
from resolving import part
from small_models import VOCABULARY, flat_logprobs, of_tokens, policy_and_original

SAMPLES = 3


def imitation(**given):
    fixed = {"algo": "sft", "entropy_coef": 0.0, "round_iterations": 2, "reward_scale": 1.0}
    flags = {name: value for name, value in vars(UPDATE).items() if name != "plan"}
    return part(AlgorithmSettings, **flags | fixed | given)


# The smallest budget puts an expert's reply and the agent's in different micro-batches.
each_budget = pytest.mark.parametrize("budget", [1, 4096])


def inspected_steps(model):
    """Each step is the expert's row and then the agent's. Some agree, in the same words or in others."""
    rng, steps = random.Random(0), []
    for group in range(3):
        prompt = tuple(rng.choices(range(VOCABULARY), k=9))
        for number in range(3):
            rows = []
            for sample in range(1 + SAMPLES):
                ids = tuple(rng.choices(range(3), k=1 if group == 0 else rng.randint(1, 4)))
                credited = make_row(model, rng, prompt, ids, ((0, 1, 2),) if group == 0 else None)
                row = replace(credited.row, anchor=str(number), action=str(ids[-1]), by_expert=sample == 0)
                rows.append(replace(credited, row=row, group=group, advantage=0.0))
            steps.append(rows)
            prompt += (*rows[0].row.reply_ids, 7)
    return steps


def flat(steps):
    return [credited for step in steps for credited in step]


def logp(model, credited):
    row = credited.row
    logprobs = flat_logprobs(
        model, row.prompt_ids, row.reply_ids, row.allowed_ids, UPDATE.temperature, VOCABULARY
    )
    return of_tokens(logprobs, row.reply_ids).sum()


def keep_gradients(learner, monkeypatch):
    """Leaves each step's gradient in place, unclipped, and the weights as they are."""
    monkeypatch.setattr(learner.optimiser, "step", lambda lr: 1.0)


@torch.no_grad()
def nudge(*models):
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        noise = 0.05 * torch.randn_like(parameters[0])
        for parameter in parameters:
            parameter += noise


def assert_gradient(ours, original, loss):
    original.zero_grad()
    loss.backward()
    for parameter, (name, expected) in zip(ours.parameters(), original.named_parameters(), strict=True):
        assert relative_error(parameter.grad, expected.grad) < 1e-4, name


@each_budget
def test_sft_is_the_mean_next_token_loss(backend, budget, monkeypatch):
    policy, original = policy_and_original("llama", backend)
    rows = [step[0] for step in inspected_steps(original)]
    student = Supervised(policy, imitation(micro_batch_tokens=budget), "clipped")
    keep_gradients(student.learner, monkeypatch)
    stats = student.learn(rows, 1).update

    expected = -sum(logp(original, row) for row in rows) / sum(len(row.row.reply_ids) for row in rows)
    assert (stats.loss, stats.logprob_gap) == (pytest.approx(expected.item(), rel=1e-5), 0)
    assert_gradient(policy, original, expected)


@each_budget
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_implicit_reward_prefers_the_expert_against_the_rounds_first_policy(
    backend, budget, checkpointing, monkeypatch
):
    policy, original = policy_and_original("qwen3", backend)
    steps = inspected_steps(original)
    pairs = [(step[0], row) for step in steps for row in step[1:] if row.row.action != step[0].row.action]
    assert 0 < len(pairs) < len(steps) * SAMPLES
    config = imitation(micro_batch_tokens=budget, gradient_checkpointing=checkpointing)
    student = ImplicitReward(policy, config, "clipped")
    keep_gradients(student.learner, monkeypatch)

    for iteration in (1, 2, 3):
        nudge(policy, original)
        if iteration != 2:
            reference = copy.deepcopy(original).requires_grad_(False)
        policy.zero_grad()
        stats = student.learn(flat(steps), iteration).update
        margins = [
            (logp(original, expert) - logp(reference, expert)) - (logp(original, own) - logp(reference, own))
            for expert, own in pairs
        ]
        expected = -(0.1 * torch.stack(margins)).sigmoid().log().mean()
        assert stats.loss == pytest.approx(expected.item(), rel=1e-4)
        assert_gradient(policy, original, expected)


def test_an_agent_that_agrees_everywhere_is_left_as_it_is(backend):
    policy, original = policy_and_original("llama", backend)
    rows = [replace(each, row=replace(each.row, action="same")) for each in flat(inspected_steps(original))]
    assert ImplicitReward(policy, imitation(), "clipped").learn(rows, 1).update.sampled_tokens == 0
    assert all(map(torch.equal, policy.parameters(), original.parameters()))


@each_budget
def test_inverse_rl_trains_a_discriminator_and_follows_its_reward(backend, budget, monkeypatch):
    policy, original = policy_and_original("qwen3", backend)
    steps, judge = inspected_steps(original), copy.deepcopy(original)
    config = imitation(micro_batch_tokens=budget)
    student = InverseReward(policy, config, "clipped")
    nudge(student.discriminator, judge)
    keep_gradients(student.learner, monkeypatch)
    keep_gradients(student.discriminator_learner, monkeypatch)
    result = student.learn(flat(steps), 1)

    def chance_of_expert(row):
        q, pi = logp(judge, row).double().exp(), logp(original, row).detach().double().exp()
        return q / (q + pi)

    d = torch.stack([torch.stack([chance_of_expert(row) for row in step]) for step in steps])
    cross_entropy = -(d[:, 0].log().mean() + (1 - d[:, 1:]).log().mean()) / 2
    assert result.discriminator_loss == pytest.approx(cross_entropy.item(), rel=1e-4)
    assert_gradient(student.discriminator, judge, cross_entropy)

    rewards = -(1 - d[:, 1:].detach()).log()
    samples = [credited for credited in result.rows if not credited.row.by_expert]
    assert [each.discounted_return for each in samples] == pytest.approx(rewards.flatten().tolist(), abs=1e-4)
    centred = (rewards - rewards.mean(1, keepdim=True)).flatten().tolist()
    assert [each.advantage for each in samples] == pytest.approx(centred, abs=1e-4)
    assert_gradient(policy, original, flat_loss(original, samples, config.update))


def test_a_certain_discriminator_pays_a_bounded_reward():
    policy, original = policy_and_original("llama", "reference")
    student = InverseReward(policy, imitation(), "clipped")
    policy.head.weight.data *= 30  # most replies are now far less likely under the policy than under q
    rewards = [each.discounted_return for each in student.learn(flat(inspected_steps(original)), 1).rows]
    assert max(rewards) == 10
