"""Learning from rewards. MAGE, LaMer and the baselines differ only in how `assign_credit` pays."""

from collections.abc import Sequence

from mage_fast.algorithms.protocol import Lesson, Progress
from mage_fast.algorithms.state import State
from mage_fast.credit.advantages import assign_credit
from mage_fast.runs.agent import Agent
from mage_fast.runs.summary import last_return_by_opponent, summarise
from mage_fast.sampler.requests import Sampling
from mage_fast.trials.records import Trial
from mage_fast.trials.tasks import training_groups
from mage_fast.update.learner import Learner


class Reinforcement:
    def __init__(self, agent: Agent) -> None:
        self._agent, self._config = agent, agent.config
        self._learner = Learner(agent.model.policy, agent.config)
        self._ceilings = agent.ceilings(agent.env.population)
        self.state = State({"policy": self._learner})

    def collect(self, iteration: int, progress: Progress) -> list[Trial]:
        groups = training_groups(self._agent.env, self._config, iteration)
        on_trial_end = progress(sum(map(len, groups)))
        return self._agent.play(groups, iteration, Sampling(self._config.temperature), on_trial_end)

    def learn(self, trials: Sequence[Trial], iteration: int) -> Lesson:
        rows = assign_credit(trials, self._config, self._agent.model.policy.kernels.group_normalise)
        metrics = summarise(trials, self._config.episodes) | {
            "return_by_opponent": last_return_by_opponent(trials),
            "ceilings": self._ceilings,
        }
        return Lesson(rows, self._learner.update(rows, iteration), metrics)
