"""Ten times the episodes, or the groups. The share of the floor should hold."""

from dataclasses import replace

from bench.costs import iteration_work
from bench.race import Contender
from bench.trainer import ours


def test_growth(race, setting):
    usual = replace(setting.workload("episodes"), groups=1)
    factor = 2 if setting.size == "smoke" else 10
    workloads = {
        "as it is": usual,
        f"{factor} times the episodes": replace(usual, episodes=factor * usual.episodes),
        f"{factor} times the groups": replace(usual, groups=factor),
    }
    contenders = [
        Contender(
            name,
            lambda workload=workload: ours(setting, workload),
            work=iteration_work(setting, workload.made_up_rows()),
        )
        for name, workload in workloads.items()
    ]
    race("growth: episodes", contenders, contenders[0].work, rounds=1)
