"""Statistics over held-out trials, in the environment's own units, with 95% intervals."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from mage_fast.records import Episode, Trial
from mage_fast.rollout.groups import by_episode, count_faults, mean_info, mean_returns

_Z_95 = 1.959964


def summarise(trials: Sequence[Trial], episodes: int) -> dict[str, Any]:
    returns, played = mean_returns(trials, episodes), by_episode(trials, episodes)
    return {
        **vars(returns),
        **vars(count_faults(trials)),
        "return_interval_by_episode": [_mean_interval([e.reward for e in reached]) for reached in played],
        "success_interval_by_episode": [_wilson(share, len(trials)) for share in returns.success_by_episode],
        "draw_by_episode": [fmean(map(_is_draw, reached)) if reached else None for reached in played],
        **({"info": info} if (info := mean_info(trials)) else {}),
    }


def paired_gain(trials: Sequence[Trial], controls: Sequence[Trial]) -> dict[str, Any]:
    """How much better each trial did than its control, which played the same task."""
    by_task = {control.group: control for control in controls}  # either side may have lost trials
    pairs = [(trial, by_task[trial.group]) for trial in trials if trial.group in by_task]
    rewards = [trial.episodes[-1].reward - control.episodes[-1].reward for trial, control in pairs]
    wins = [float(_is_won(trial) - _is_won(control)) for trial, control in pairs]
    return {
        "return_gain": fmean(rewards) if pairs else None,
        "return_gain_interval": _mean_interval(rewards),
        "success_gain": fmean(wins) if pairs else None,
        "success_gain_interval": _mean_interval(wins),
    }


def diversity(trials: Sequence[Trial]) -> dict[str, Any]:
    """Over the first episodes of each group: two are the same if their states and actions are."""
    by_task: dict[int, Counter[object]] = {}
    for trial in trials:
        trajectory = tuple((row.anchor, row.action) for row in trial.episodes[0].rows)
        by_task.setdefault(trial.group, Counter())[trajectory] += 1
    entropies = [
        sum(count / seen.total() * math.log2(seen.total() / count) for count in seen.values())
        for seen in by_task.values()
    ]
    return {
        "tasks": len(by_task),
        "samples": max(seen.total() for seen in by_task.values()),
        "distinct": fmean(map(len, by_task.values())),
        "entropy_bits": fmean(entropies),
        "entropy_bits_interval": _mean_interval(entropies),
    }


def _is_won(trial: Trial) -> bool:
    return any(episode.success for episode in trial.episodes)


def _is_draw(episode: Episode) -> bool:
    """Running out of turns also pays 0, but is no draw."""
    return episode.finished and not episode.success and episode.reward == 0


def _mean_interval(values: list[float]) -> list[float] | None:
    if len(values) < 2:
        return None
    margin = _Z_95 * stdev(values) / math.sqrt(len(values))
    return [fmean(values) - margin, fmean(values) + margin]


def _wilson(share: float, count: int) -> list[float]:
    pull = _Z_95**2 / count
    centre, margin = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [max((centre - margin) / (1 + pull), 0.0), min((centre + margin) / (1 + pull), 1.0)]
