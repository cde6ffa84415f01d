"""What the training loop asks of an algorithm."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from mage_fast.algorithms.state import State
from mage_fast.credit.advantages import CreditedRow
from mage_fast.trials.records import Trial
from mage_fast.update.learner import UpdateStats

Progress: TypeAlias = Callable[[int], Callable[[], None]]  # given a total, returns what to call after each


class Lesson(NamedTuple):
    rows: list[CreditedRow]  # all the trials' rows, in order
    stats: UpdateStats
    metrics: dict[str, Any]


class Algorithm(Protocol):
    state: State

    def collect(self, iteration: int, progress: Progress) -> list[Trial]:
        """Uses the sampler, and leaves the weights alone."""

    def learn(self, trials: Sequence[Trial], iteration: int) -> Lesson:
        """Changes the weights, and leaves the sampler alone."""
