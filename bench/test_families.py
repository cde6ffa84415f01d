"""Other families' layers beside Llama's. The work is the same, so Llama's ratio is that of their shares."""

from dataclasses import replace
from functools import partial

import pytest

from bench.costs import iteration_work
from bench.race import Contender
from bench.setting import FAMILIES
from bench.trainer import ours


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "llama"])
def test_families(race, setting, family):
    if setting.on_gpu:
        pytest.skip("compared on a CPU only")
    workload = setting.workload("episodes")
    contenders = [
        Contender(name, partial(ours, replace(setting, family=name), workload)) for name in (family, "llama")
    ]
    work = iteration_work(setting, workload.made_up_rows())
    race(f"families: {family}", contenders, work, rounds=1 if setting.size == "full" else 3)
