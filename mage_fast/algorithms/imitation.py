"""Learning from an expert: what `sft` and StepAgent share, and `sft` itself."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Protocol

from mage_fast.algorithms.protocol import Lesson, Progress
from mage_fast.algorithms.state import State
from mage_fast.credit.advantages import CreditedRow
from mage_fast.errors import UsageError
from mage_fast.experts.demonstrations import Expert
from mage_fast.experts.inspection import inspect
from mage_fast.model.policy import Policy
from mage_fast.runs.agent import Agent
from mage_fast.runs.summary import count_faults
from mage_fast.settings.config import Config
from mage_fast.trials.records import Trial
from mage_fast.update.learner import Learner
from mage_fast.update.reply_loss import Tangent


class Student(Protocol):
    state: State

    def learn(self, rows: Sequence[CreditedRow], iteration: int) -> Lesson:
        """Takes the expert's rows and the agent's, with no credit yet."""


class Imitation:
    def __init__(self, agent: Agent, expert: Expert, student: Student, samples: int) -> None:
        self._agent, self._expert, self._student, self._samples = agent, expert, student, samples
        self.state, self._unusable_rows = student.state, 0
        if not any(demonstration.steps for demonstration in expert(1)):
            raise UsageError(
                "the expert gave no reply to imitate: the environment refused each one, "
                "or --max-reply-tokens or --max-context-tokens cut it"
            )

    def collect(self, iteration: int, progress: Progress) -> list[Trial]:
        demonstrations = self._expert(iteration)
        self._unusable_rows = sum(demonstration.unusable_rows for demonstration in demonstrations)
        on_answer = progress(self._samples * sum(len(each.steps) for each in demonstrations))
        return inspect(self._agent, demonstrations, self._samples, iteration, on_answer)

    def learn(self, trials: Sequence[Trial], iteration: int) -> Lesson:
        rows = [CreditedRow(row, trial.group, 0.0, 0.0, 0.0) for trial in trials for row in trial.rows]
        lesson = self._student.learn(rows, iteration)
        metrics = {
            "return_by_episode": [],  # the agent plays none
            **count_faults(trials),
            "unusable_expert_rows": self._unusable_rows,
        }
        if self._samples:
            pairs = [(rows[expert].row, rows[sample].row) for expert, sample in expert_and_sample(rows)]
            metrics["agreement"] = fmean([a.action == b.action for a, b in pairs] or [0.0])
        return lesson._replace(metrics=metrics | lesson.metrics)


def expert_and_sample(rows: Sequence[CreditedRow]) -> list[tuple[int, int]]:
    """For each of the agent's rows: the place of the expert's row at that step, and its own."""
    experts = {(each.group, each.row.anchor): at for at, each in enumerate(rows) if each.row.by_expert}
    return [
        (experts[each.group, each.row.anchor], at) for at, each in enumerate(rows) if not each.row.by_expert
    ]


class Supervised:
    """The next-token loss on the expert's replies, which is its own tangent."""

    def __init__(self, policy: Policy, config: Config) -> None:
        self.learner = Learner(policy, config, Tangent)
        self.state = State({"policy": self.learner})

    def learn(self, rows: Sequence[CreditedRow], iteration: int) -> Lesson:
        weighted = [replace(credited, advantage=1.0) for credited in rows]
        return Lesson(weighted, self.learner.update(weighted, iteration), {})
