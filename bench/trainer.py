"""Our side of the iteration benchmarks: the product's sampler, credit and learner."""

import warnings
from bisect import bisect
from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.costs import sequences
from bench.measure import now, seconds_of
from bench.race import Phases, Run
from bench.setting import Setting
from bench.workloads import GROUP_SIZE, Workload
from mage_fast.memory.footprint import Job
from mage_fast.memory.machine import machine_for
from mage_fast.memory.planner import MemoryPlan, Wishes, plan_memory, total
from mage_fast.memory.shapes import ModelShape
from mage_fast.memory.wording import refusal
from mage_fast.model.check import checked_policy, choose_policy_kernels
from mage_fast.model.precision import hold_in, narrow_weights
from mage_fast.records import CreditedRow, Sampling
from mage_fast.rollout.engine import run_trials
from mage_fast.run.fitting import following
from mage_fast.sampler.batching import start_sampler
from mage_fast.settings.resolved import Settings
from mage_fast.update.learner import Learner
from mage_fast.update.tree import count_distinct_tokens


class Trainer:
    def __init__(self, setting: Setting, workload: Workload, **replaced_kernels: Any) -> None:
        self.settings, self.memory = _planned(setting, workload)
        model = setting.new_model("eager")
        if setting.dtype != torch.float32:
            hold_in(model, narrow_weights(model, is_trained=True, loses_nothing=False), setting.dtype)
        self.policy = checked_policy(model, model.config.vocab_size, self.settings.model.max_context_tokens)
        choose_policy_kernels(self.policy, self.settings.model, warnings.warn)
        self.policy.kernels = self.policy.kernels._replace(**replaced_kernels)
        self.sampler = start_sampler(self.policy, self.settings.sampler, frozenset(), warnings.warn)

    @cached_property
    def learner(self) -> Learner:
        """Made at first use, since decoding alone needs no optimiser."""
        return Learner(self.policy, self.settings.algorithm.update)

    def roll_out(self, workload: Workload) -> list[CreditedRow]:
        trials = run_trials(self.sampler, workload.trials(), Sampling())
        self.sampler.release_memory()
        return workload.credited(trials, self.policy.kernels.group_normalise)

    def warm_up(self, rows: list[CreditedRow]) -> None:
        """One micro-batch makes Adam's state, and with a second the heap has its lasting size."""
        budget = self.settings.algorithm.update.micro_batch_tokens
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


def _planned(setting: Setting, workload: Workload) -> tuple[Settings, MemoryPlan]:
    """As a run would plan it, but for the micro-batch, which the benchmarks state."""
    settings = workload.settings(precision=setting.precision)
    with torch.device("meta"):
        shape = ModelShape.of(
            AutoModelForCausalLM.from_config(copy(setting.model_config)), source_is_bf16=False
        )
    sizes = setting.dtype.itemsize, settings.model.max_context_tokens, workload.groups * GROUP_SIZE
    job = Job(shape, setting.on_gpu, "triton" if setting.on_gpu else "native", *sizes)
    wishes = Wishes(settings.algorithm.update.micro_batch_tokens, fixes_micro_batch=True)
    machine = machine_for(setting.device, 0)
    if (plan := plan_memory(job, wishes, machine)) is None:
        raise RuntimeError(refusal(job, wishes, machine))
    return following(plan, settings, None), plan


def iterating(build: Callable[[], Any], workload: Workload) -> Run:
    """Warms a trainer up, and returns one timed iteration. It serves the flat loop too."""
    trainer = build()
    trainer.roll_out(workload.briefly())
    trainer.warm_up(workload.made_up_rows())

    def run() -> Phases:
        started = now()
        rows = trainer.roll_out(workload)
        phases = Phases(rollout=now() - started, update=seconds_of(lambda: trainer.update(rows)))
        if isinstance(trainer, Trainer):
            phases.planned_bytes = max(map(total, trainer.memory.phases().values()))
        return phases

    return run


def ours(setting: Setting, workload: Workload, **replaced_kernels: Any) -> Run:
    return iterating(lambda: Trainer(setting, workload, **replaced_kernels), workload)
