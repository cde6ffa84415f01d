"""StepAgent's two updates. The formulas are ours: docs/method.md has them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from mage_fast.algorithms.imitation import expert_and_sample
from mage_fast.algorithms.protocol import Lesson
from mage_fast.algorithms.state import State
from mage_fast.credit.advantages import CreditedRow, centred
from mage_fast.model.device import memory_for
from mage_fast.model.policy import Policy
from mage_fast.settings.config import Config
from mage_fast.trials.records import Row
from mage_fast.update.learner import Learner
from mage_fast.update.reply_loss import Tangent, reply_logprobs, tangent_of

BETA = 0.1
MAX_STEP_REWARD = 10.0


class ImplicitReward:
    """Prefers the expert's reply to each of the agent's that decides otherwise."""

    def __init__(self, policy: Policy, config: Config) -> None:
        self._policy, self._config = policy, config
        self.learner = Learner(policy, config, self._preference_loss)
        with memory_for("StepAgent's reference", "choose a smaller --model"):
            self.reference = policy.twin().requires_grad_(False)
        self.state = State({"policy": self.learner}, {"reference": self.reference})

    def learn(self, rows: Sequence[CreditedRow], iteration: int) -> Lesson:
        if (iteration - 1) % self._config.round_iterations == 0:
            self.reference.load_state_dict(self._policy.state_dict())
        sides = [0.0] * len(rows)
        for expert, sample in expert_and_sample(rows):
            if rows[expert].row.action != rows[sample].row.action:
                sides[expert], sides[sample] = 1.0, -1.0
        marked = [replace(credited, advantage=side) for credited, side in zip(rows, sides, strict=True)]
        paired = [credited for credited in marked if credited.advantage]
        return Lesson(marked, self.learner.update(paired, iteration), {})

    def _preference_loss(self, rows: Sequence[CreditedRow]) -> Tangent:
        def loss_of(logps: Tensor) -> Tensor:
            expert, sample = torch.tensor(expert_and_sample(rows)).T
            log_ratios = logps - reply_logprobs(self.reference, rows, self._config)
            return -logsigmoid(BETA * (log_ratios[expert] - log_ratios[sample])).mean()

        return tangent_of(loss_of, self._policy, rows, self._config)


class InverseReward:
    """Rewards the replies that a discriminator takes for the expert's.

    d = q / (q + policy), where q is a second language model. The best discriminator has that form. It starts
    at 1/2 with all that the policy knows, and it trains on the policy's kernels at the policy's rate.
    """

    def __init__(self, policy: Policy, config: Config) -> None:
        self._policy, self._config = policy, config
        with memory_for("StepAgent's discriminator", "choose a smaller --model"):
            self.discriminator = policy.twin()
        unregularised = replace(config, entropy_coef=0.0, kl_coef=0.0)
        self.discriminator_learner = Learner(self.discriminator, unregularised, self._cross_entropy)
        self.learner = Learner(policy, config)
        self.state = State({"policy": self.learner, "discriminator": self.discriminator_learner})
        self._policy_logps: dict[Row, float] = {}

    def learn(self, rows: Sequence[CreditedRow], iteration: int) -> Lesson:
        config = self._config
        logps = reply_logprobs(self._policy, rows, config).tolist()
        self._policy_logps = {credited.row: logp for credited, logp in zip(rows, logps, strict=True)}
        judging = self.discriminator_learner.update(rows, iteration)

        samples = [credited for credited in rows if not credited.row.by_expert]
        logits = self._logits(reply_logprobs(self.discriminator, samples, config), samples)
        rewards = softplus(logits).clamp(max=MAX_STEP_REWARD).tolist()  # -log(1 - d)
        steps = [(credited.group, credited.row.anchor) for credited in samples]
        advantages = centred(rewards, steps, config.divide_by_std, self._policy.kernels.group_normalise)
        rewarded = [
            replace(credited, discounted_return=reward, advantage=advantage)
            for credited, reward, advantage in zip(samples, rewards, advantages.tolist(), strict=True)
        ]
        stats = self.learner.update(rewarded, iteration)

        in_order = iter(rewarded)
        return Lesson(
            [credited if credited.row.by_expert else next(in_order) for credited in rows],
            replace(stats, skipped_steps=stats.skipped_steps + judging.skipped_steps),
            {"discriminator_loss": judging.loss},
        )

    def _cross_entropy(self, rows: Sequence[CreditedRow]) -> Tangent:
        """The expert's replies weigh as much as all the agent's."""

        def loss_of(logps: Tensor) -> Tensor:
            by_expert = torch.tensor([credited.row.by_expert for credited in rows])
            logits = self._logits(logps, rows)
            return (softplus(-logits[by_expert]).mean() + softplus(logits[~by_expert]).mean()) / 2

        return tangent_of(loss_of, self.discriminator, rows, self._config)

    def _logits(self, logps: Tensor, rows: Sequence[CreditedRow]) -> Tensor:
        return logps - logps.new_tensor([self._policy_logps[credited.row] for credited in rows])
