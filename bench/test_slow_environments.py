"""64 trials whose every step sleeps 0.1 s, with the model `tiny`: what workers cost the sampler's batch."""

import json

import pytest

from mage_fast import train
from mage_fast.sampler.batching import Sampler

TURNS = 5


@pytest.fixture
def batches(monkeypatch):
    """The number of open requests in each of the sampler's steps."""
    sizes, asking, submit, step = [], set(), Sampler.submit, Sampler.step

    def counted_submit(sampler, trial, request):
        if (reply := submit(sampler, trial, request)) is None:
            asking.add(trial)
        return reply

    def counted_step(sampler, sampling):
        sizes.append(len(asking))
        asking.difference_update(replies := step(sampler, sampling))
        return replies

    monkeypatch.setattr(Sampler, "submit", counted_submit)
    monkeypatch.setattr(Sampler, "step", counted_step)
    return sizes


@pytest.mark.parametrize(("thread_safe", "workers"), [(False, 8), (False, 64), (True, 1), (True, 8)])
def test_slow_environment(thread_safe, workers, batches, benchmark, note, setting, tmp_path):
    trials, seconds = 64, 0.1
    if setting.size == "smoke":
        trials, seconds, workers = 8, 0.001, max(workers // 8, 1)
    options = {"length": TURNS, "seconds": seconds, "thread_safe": thread_safe}
    command = (
        f"--env unsafe_envs:Sleepy --env-workers {workers} --groups {trials // 8} --group-size 8 "
        "--episodes 1 --iterations 2 --eval-trials 0 "
        + " ".join(f"--env-option {key}={value}" for key, value in options.items())
    )
    benchmark.pedantic(train.main, ([*command.split(), "--out", str(tmp_path)],))
    warm = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])  # the first starts workers
    note(
        f"{trials} sleeping trials, {workers} workers, thread_safe {thread_safe}: "
        f"{warm['rollout_seconds'] / TURNS:.2f} s a turn, largest batch {max(batches)}"
    )
    assert warm["trials"] == trials
