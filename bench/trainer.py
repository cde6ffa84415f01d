"""Our side of the iteration benchmarks: the product's sampler, credit and learner."""

import warnings
from bisect import bisect
from collections.abc import Callable
from typing import Any

from bench.costs import sequences
from bench.measure import now, seconds_of
from bench.race import Phases, Run
from bench.setting import Setting
from bench.workloads import Workload
from mage_fast.credit.advantages import CreditedRow, assign_credit
from mage_fast.model.check import checked_policy
from mage_fast.runs.agent import choose_policy_kernels, start_sampler
from mage_fast.sampler.requests import Sampling
from mage_fast.update.learner import Learner
from mage_fast.update.tree import count_distinct_tokens


class Trainer:
    def __init__(self, setting: Setting, workload: Workload, **replaced_kernels: Any) -> None:
        self.config, model = setting.config(workload), setting.new_model("eager")
        self.policy = checked_policy(model, model.config.vocab_size, self.config.max_context_tokens)
        choose_policy_kernels(self.policy, self.config, warnings.warn)
        self.policy.kernels = self.policy.kernels._replace(**replaced_kernels)
        self.sampler = start_sampler(self.policy, self.config, frozenset(), warnings.warn)
        self.learner = Learner(self.policy, self.config)

    def roll_out(self, workload: Workload) -> list[CreditedRow]:
        trials = self.sampler.run(workload.trials(), Sampling())
        self.sampler.release_memory()
        return assign_credit(trials, self.config, self.policy.kernels.group_normalise)

    def warm_up(self, rows: list[CreditedRow]) -> None:
        """One micro-batch makes Adam's state, and with a second the heap has its lasting size."""
        budget = self.config.micro_batch_tokens
        fitting = bisect(
            range(1, len(rows) + 1), budget, key=lambda n: count_distinct_tokens(sequences(rows[:n]))
        )
        for _ in range(2):
            self.update(rows[: max(fitting, 1)])

    def update(self, rows: list[CreditedRow]) -> None:
        stats = self.learner.update(rows, iteration=1)
        self.sampler.weights_changed()
        if stats.skipped_steps or not stats.grad_norm:
            raise RuntimeError(f"the step did not happen: {stats}")


def iterating(build: Callable[[], Any], workload: Workload) -> Run:
    """Warms a trainer up, and returns one timed iteration. It serves the flat loop too."""
    trainer = build()
    trainer.roll_out(workload.briefly())
    trainer.warm_up(workload.made_up_rows())

    def run() -> Phases:
        started = now()
        rows = trainer.roll_out(workload)
        return Phases(rollout=now() - started, update=seconds_of(lambda: trainer.update(rows)))

    return run


def ours(setting: Setting, workload: Workload, **replaced_kernels: Any) -> Run:
    return iterating(lambda: Trainer(setting, workload, **replaced_kernels), workload)
