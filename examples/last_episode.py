"""An advantage of your own: python -m mage_fast.train --advantage examples/last_episode.py:advantages"""

from statistics import fmean

from mage_fast import Trial

SCALE = 5.0  # rewards come in the environment's units, and this is Kuhn poker's --reward-scale


def advantages(group: list[Trial]) -> list[list[float]]:
    """REINFORCE on the last episode's reward alone, with the group's mean as the baseline."""
    rewards = [SCALE * trial.episodes[-1].reward for trial in group]
    baseline = fmean(rewards)
    return [
        [reward - baseline - row.penalty for row in trial.rows]
        for trial, reward in zip(group, rewards, strict=True)
    ]
