"""Each algorithm learns, in a short seeded run."""

import os
import subprocess
import sys

import pytest

from running import read, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_default_run_learns_to_exploit_its_opponents(device):
    environment = (
        os.environ | {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    )
    command = [sys.executable, "-m", "mage_fast.train"]
    assert (
        "warning"
        not in subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
    )
    (out,) = os.listdir("runs")
    results = read(f"runs/{out}/eval.json")
    assert results["trials"] >= 2000
    assert results["return_by_episode"][2] >= 0.35
    assert results["return_by_episode"][0] <= 1 / 9 + 0.02  # nothing is known yet, so more would be a leak


@pytest.mark.slow
def test_without_memory_a_run_stays_under_the_memoryless_ceiling():
    results = read(run("--memory none --iterations 100", sizes="") + "/eval.json")
    assert 0 < results["return_by_episode"][2] <= 1 / 9 + 0.02


@pytest.mark.parametrize("algo", ["mage", pytest.param("lamer", marks=pytest.mark.slow)])
def test_meta_rl_learns_not_to_open_the_same_door_twice(algo):
    """Without memory, no player wins the last episode more often than one time in three."""
    flags = f"--algo {algo} --env toy_envs:Doors --iterations 100 --decay-iterations 100"
    results = read(run(flags, sizes="--eval-trials 300") + "/eval.json")
    assert results["return_by_episode"][2] > 0.9
    assert results["without"]["memory"]["return_by_episode"][2] < 0.45


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["gigpo", "grpo", "rloo"])
def test_a_baseline_learns_poker_up_to_the_memoryless_ceiling(algo):
    """Greedy play of each of the 36 cases once has no sampling noise."""
    flags = f"--algo {algo} --iterations 100 --decay-iterations 100"
    returns = read(run(flags, sizes="--eval-trials 36 --eval-temperature 0") + "/eval.json")[
        "return_by_episode"
    ]
    assert len(returns) == 3
    assert all(0.05 < value <= 1 / 9 + 1e-9 for value in returns)  # random play gets -0.13


@pytest.mark.parametrize("algo", ["sft", "stepagent-implicit", "stepagent-inverse"])
def test_imitation_learns_to_follow_a_sign_as_the_expert_does(algo):
    flags = f"--algo {algo} --env toy_envs:Doors --env-option signed=true --iterations 40 --lr 2e-3"
    assert read(run(flags, sizes="--eval-trials 60") + "/eval.json")["success_by_episode"][0] > 0.95


def test_adapters_alone_learn_from_rewards_to_follow_a_sign():
    flags = (
        "--lora-rank 4 --env toy_envs:Doors --env-option signed=true --episodes 1 --iterations 40 --lr 2e-3"
    )
    assert (
        read(run(flags, sizes="--entropy-coef 0.1 --eval-trials 60") + "/eval.json")["success_by_episode"][0]
        > 0.95
    )
