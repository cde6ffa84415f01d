"""StepAgent (arXiv 2411.03817): step-wise rewards from an expert. Our formulas are in docs/imitation.md."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from mage_fast.algorithms.imitation import StudentResult, expert_and_sample
from mage_fast.algorithms.reinforcement import centred
from mage_fast.algorithms.state import State
from mage_fast.model.device import memory_for
from mage_fast.model.policy import Policy
from mage_fast.records import CreditedRow, Row
from mage_fast.settings.resolved import AlgorithmSettings
from mage_fast.update.learner import Learner, Loss
from mage_fast.update.step_loss import Linearised, linearise, sum_by_row

BETA = 0.1
MAX_STEP_REWARD = 10.0


class ImplicitReward:
    """A DPO loss that prefers the expert's reply to each of the agent's that decides otherwise."""

    def __init__(self, policy: Policy, settings: AlgorithmSettings, _: Loss) -> None:
        self._policy, self._settings = policy, settings
        self.learner = Learner(policy, settings.update, self._preference_loss)
        with memory_for("StepAgent's reference model", "choose a smaller --model"):
            self.reference_model = policy.twin(is_trained=False)
        self.state = State({"policy": self.learner}, {"reference": self.reference_model})

    def learn(self, rows: Sequence[CreditedRow], iteration: int) -> StudentResult:
        if (iteration - 1) % self._settings.round_iterations == 0:
            self.reference_model.load_state_dict(self._policy.state_dict())
        sides = [0.0] * len(rows)
        for expert, sample in expert_and_sample(rows):
            if rows[expert].row.action != rows[sample].row.action:
                sides[expert], sides[sample] = 1.0, -1.0
        marked = [replace(credited, advantage=side) for credited, side in zip(rows, sides, strict=True)]
        paired = [credited for credited in marked if credited.advantage]
        return StudentResult(marked, self.learner.update(paired, iteration))

    def _preference_loss(self, rows: Sequence[CreditedRow], logp: Tensor) -> Linearised:
        expert, sample = torch.tensor(expert_and_sample(rows)).T
        reference = _reply_logprobs(self.learner, self.reference_model, rows)

        def loss_of(logp: Tensor) -> Tensor:
            log_ratios = sum_by_row(logp, rows) - reference
            return -logsigmoid(BETA * (log_ratios[expert] - log_ratios[sample])).mean()

        return linearise(loss_of, logp)


class InverseReward:
    """Inverse RL: rewards the replies that a discriminator takes for the expert's.

    d = q / (q + policy), where q is a second language model. The best discriminator has that form. It starts
    at 1/2 with all that the policy knows, and it trains on the policy's kernels at the policy's rate.
    """

    def __init__(self, policy: Policy, settings: AlgorithmSettings, loss: Loss) -> None:
        self._policy, self._settings = policy, settings
        with memory_for("StepAgent's discriminator", "choose a smaller --model"):
            self.discriminator = policy.twin(is_trained=True)
        unregularised = replace(settings.update, entropy_coef=0.0, kl_coef=0.0)
        self.discriminator_learner = Learner(self.discriminator, unregularised, self._cross_entropy)
        self.learner = Learner(policy, settings.update, loss)
        self.state = State({"policy": self.learner, "discriminator": self.discriminator_learner})
        self._policy_logps: dict[Row, float] = {}

    def learn(self, rows: Sequence[CreditedRow], iteration: int) -> StudentResult:
        settings = self._settings
        logps = _reply_logprobs(self.learner, self._policy, rows).tolist()
        self._policy_logps = {credited.row: logp for credited, logp in zip(rows, logps, strict=True)}
        judging = self.discriminator_learner.update(rows, iteration)

        samples = [credited for credited in rows if not credited.row.by_expert]
        logits = self._logits(_reply_logprobs(self.learner, self.discriminator, samples), samples)
        rewards = softplus(logits).clamp(max=MAX_STEP_REWARD).tolist()  # -log(1 - d)
        steps = [(credited.group, credited.row.anchor) for credited in samples]
        advantages = centred(
            rewards, steps, settings.credit.divide_by_std, self._policy.kernels.group_normalise
        )
        rewarded = [
            replace(credited, discounted_return=reward, advantage=advantage)
            for credited, reward, advantage in zip(samples, rewards, advantages, strict=True)
        ]
        update = self.learner.update(rewarded, iteration)

        in_order = iter(rewarded)
        return StudentResult(
            [credited if credited.row.by_expert else next(in_order) for credited in rows],
            replace(update, skipped_steps=update.skipped_steps + judging.skipped_steps),
            discriminator_loss=judging.loss,
        )

    def _cross_entropy(self, rows: Sequence[CreditedRow], logp: Tensor) -> Linearised:
        """The expert's replies weigh as much as all the agent's."""
        by_expert = torch.tensor([credited.row.by_expert for credited in rows])

        def loss_of(logp: Tensor) -> Tensor:
            logits = self._logits(sum_by_row(logp, rows), rows)
            return (softplus(-logits[by_expert]).mean() + softplus(logits[~by_expert]).mean()) / 2

        return linearise(loss_of, logp)

    def _logits(self, logps: Tensor, rows: Sequence[CreditedRow]) -> Tensor:
        return logps - logps.new_tensor([self._policy_logps[credited.row] for credited in rows])


def _reply_logprobs(learner: Learner, model: Policy, rows: Sequence[CreditedRow]) -> Tensor:
    return sum_by_row(learner.logprobs(model, rows), rows)
