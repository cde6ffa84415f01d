"""Whole iterations: a rollout, its credit, and one optimiser step."""

import pytest

from bench.costs import iteration_work
from bench.race import OURS, Contender, unless_installed
from bench.rivals.flat_loop import FlatLoop
from bench.rivals.trl_grpo import trl_grpo
from bench.trainer import iterating, ours
from bench.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_iteration(race, setting, name):
    workload = setting.workload(name)
    contenders = [
        Contender(OURS, lambda: ours(setting, workload)),
        Contender(
            "flat loop (our re-implementation)",
            lambda: iterating(lambda: FlatLoop(setting, workload), workload),
        ),
    ]
    if name == "single":
        contenders.append(
            Contender("TRL GRPOTrainer", lambda: trl_grpo(setting, workload), unless_installed("trl"))
        )
    race(f"iteration: {name}", contenders, iteration_work(setting, workload.made_up_rows()), rounds=1)
