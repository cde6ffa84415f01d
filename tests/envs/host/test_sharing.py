"""Many trials in one worker, and what a failure costs the others."""

import resource
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import unsafe_envs
from mage_fast.base.errors import UsageError
from mage_fast.envs.host.failures import EnvFailure
from mage_fast.envs.host.instances import reset
from mage_fast.envs.host.loading import load_env
from mage_fast.records import Task

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
TENANT = "unsafe_envs:Tenant"


def noted(name):
    return Path(name).read_text().split()


def one_step(action, seed, instance):
    yield from reset(Task(seed, "train"), instance)
    return int((yield from instance.call("step", action)).text)


def beside_a_fault(fault, **options):
    """The outcomes of four trials in one worker. The first commits the fault while the others count."""
    counting, is_over = set(), False

    def culprit(instance):
        yield from reset(Task(0, "train"), instance)
        while len(counting) < 3:
            yield from instance.call("step", "count")
        yield from instance.call("step", fault)

    def bystander(seed, instance):
        yield from reset(Task(seed, "train"), instance)
        steps = seed
        while not is_over and len(noted("resets")) <= 4:  # more are replays
            steps += 1
            assert (yield from instance.call("step", "count")).text == str(steps)
            counting.add(seed)
        return int((yield from instance.call("step", "count")).text) == steps + 1

    def outcome(use):
        nonlocal is_over
        try:
            return (yield from env.using(use))
        except EnvFailure as failure:
            is_over = True
            return failure

    with closing(
        load_env(TENANT, options, workers=1, timeout=1 if fault in ("hangs", "spins") else 60)
    ) as env:
        return env.run(map(outcome, [culprit, *(partial(bystander, seed) for seed in (100, 200, 300))]))


def test_the_steps_of_a_workers_trials_overlap():
    with closing(load_env(TENANT, {}, workers=1)) as env:
        assert env.run(env.using(partial(one_step, "meet", seed)) for seed in range(64)) == [*range(1, 65)]
    assert len(set(noted("resets"))) == 1
    assert sorted(map(int, noted("closes"))) == [*range(64)]


@pytest.mark.slow
def test_the_most_trials_are_spread_evenly_also_where_few_files_may_be_open():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with closing(load_env(TENANT, {}, workers=2)) as env:
            counts = env.run(env.using(partial(one_step, "count", seed)) for seed in range(512))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert counts == [*range(1, 513)]
    assert [noted("resets").count(pid) for pid in set(noted("resets"))] == [256, 256]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raises", "step raised ZeroDivisionError"), ("hangs", "step took longer than --env-timeout 1")],
)
def test_an_error_or_a_wait_without_end_does_not_touch_the_other_trials(fault, cause, capsys):
    failure, *others = beside_a_fault(fault)
    assert cause in str(failure)
    assert "unsafe_envs.py" in failure.trace
    assert others == [True] * 3
    assert len(noted("resets")) == 4
    assert ("0" in noted("closes")) == (fault == "raises")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crashes", "died of signal 11"),
        pytest.param("vanishes", "ended its process with status 4", marks=pytest.mark.slow),
        pytest.param("spins", "took longer than --env-timeout 1", marks=pytest.mark.slow),
    ],
)
def test_the_trials_of_a_lost_worker_are_replayed_and_only_the_culprit_is_dropped(fault, cause, capsys):
    failure, *others = beside_a_fault(fault)
    assert f"the environment's step {cause}" in str(failure)
    assert others == [True] * 3
    assert len(noted("resets")) == 8
    assert capsys.readouterr().err.count(f"a shared worker was lost, as a call {cause}") == 1


def test_a_trial_that_goes_otherwise_when_replayed_is_dropped():
    outcomes = beside_a_fault("vanishes", tells_process=True)
    assert ["reset gave another result" in str(outcome) for outcome in outcomes] == [True] * 4


def test_a_users_file_runs_once_in_a_worker():
    source = "import time\nfrom unsafe_envs import Tenant\nopen('runs', 'a').write('x ')\ntime.sleep(0.1)\n"
    Path("own.py").write_text(source)
    with closing(load_env("own.py:Tenant", {}, workers=1)) as env:
        env.run(env.using(partial(one_step, "count", seed)) for seed in range(8))
    assert len(noted("runs")) == 2  # here, and there


def test_workers_are_not_shared_if_a_variant_cannot_share(monkeypatch):
    assert load_env("unsafe_envs:Sleepy", {"thread_safe": True}, workers=2).at_once == 512
    monkeypatch.setattr(unsafe_envs.Sleepy, "variants", ({"thread_safe": False},))
    assert load_env("unsafe_envs:Sleepy", {"thread_safe": True}, workers=2).at_once == 2


def test_the_attribute_must_be_a_bool(monkeypatch):
    monkeypatch.setattr(unsafe_envs.Tenant, "thread_safe", "no")
    with pytest.raises(UsageError, match="thread_safe must be True or False, got 'no'"):
        load_env(TENANT, {})
