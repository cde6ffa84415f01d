"""The training loop."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from mage_fast.algorithms.method import Algorithm, UpdateResult
from mage_fast.base import ranks
from mage_fast.base.tokens import covering
from mage_fast.records import Cost, CreditedRow, Metrics, Trial
from mage_fast.rollout.groups import count_faults, mean_info
from mage_fast.run.assembly import Assembly
from mage_fast.run.display import Display
from mage_fast.run.process import seldom_collecting
from mage_fast.run.saving import Saver
from mage_fast.settings.config import ENV_EXPERT
from mage_fast.update.tree import count_distinct_tokens


class Iteration(NamedTuple):
    metrics: Metrics
    trials: Sequence[Trial]
    rows: Sequence[CreditedRow]  # all the trials', in order


Listener: TypeAlias = Callable[[Iteration], bool | None]  # true ends the run


def train(
    algorithm: Algorithm, assembly: Assembly, saver: Saver, display: Display, listeners: Sequence[Listener]
) -> None:
    for iteration in range(saver.done + 1, assembly.settings.run.iterations + 1):
        meter = _Meter(assembly)
        with saver.during_rollout(), seldom_collecting():
            trials = algorithm.collect(iteration, partial(display.phase, f"iteration {iteration}"))
        meter.rollout_ended()
        assembly.sampler.release_memory()
        with saver.during_update():
            result = algorithm.learn(trials, iteration)
        assembly.sampler.weights_changed()
        finished = Iteration(meter.metrics(iteration, trials, result), trials, result.rows)
        if any(listen(finished) for listen in listeners):
            break


class _Meter:
    """Counts what one iteration costs."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly, self._failed_before = assembly, assembly.rollout.failures.count
        self._started = time.perf_counter()

    def rollout_ended(self) -> None:
        self._update_started = time.perf_counter()
        self._rollout_tokens = sum(ranks.gather(self._assembly.sampler.computed_tokens))

    def metrics(self, iteration: int, trials: Sequence[Trial], result: UpdateResult) -> Metrics:
        ended, rollout = time.perf_counter(), self._assembly.rollout
        sequences = [credited.row.prompt_ids + credited.row.reply_ids for credited in result.rows]
        cost = Cost(
            rollout_seconds=self._update_started - self._started,
            update_seconds=ended - self._update_started,
            rollout_tokens=self._rollout_tokens,
            flat_tokens=sum(map(len, sequences)),
            unique_tokens=count_distinct_tokens(covering(sequences)),
        )
        failed = rollout.failures.count - self._failed_before
        plays_env = self._assembly.settings.algorithm.expert == ENV_EXPERT
        caveat = (rollout.schedule.env.caveat or None) if plays_env else None
        faults, info = count_faults(trials), mean_info(trials) or None
        return Metrics(iteration, result.update, result.play, faults, cost, failed, caveat, info)
