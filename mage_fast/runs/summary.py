"""Statistics over trials, in the environment's own units."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from mage_fast.sampler.requests import StopReason
from mage_fast.trials.records import Episode, Trial

_Z_95 = 1.959964


def summarise(trials: Sequence[Trial], episodes: int) -> dict[str, Any]:
    """An episode's return is over the trials that reached it, and None if none did."""
    played = _by_episode(trials, episodes)
    rows = [row for trial in trials for row in trial.rows]
    first_wins = [
        next((n for n, episode in enumerate(t.episodes) if episode.success), episodes) for t in trials
    ]
    return {
        "trials": len(trials),
        "trials_by_episode": [len(reached) for reached in played],
        "return_by_episode": [fmean([e.reward for e in reached]) if reached else None for reached in played],
        "success_by_episode": [fmean([first <= n for first in first_wins]) for n in range(episodes)],
        "invalid_rate": sum(not row.valid for row in rows) / max(len(rows), 1),
        "truncated_rate": sum(row.stop_reason is not StopReason.STOP for row in rows) / max(len(rows), 1),
        "overflowed_trials": sum(trial.episodes[-1].overflowed for trial in trials),
    }


def summarise_with_intervals(trials: Sequence[Trial], episodes: int) -> dict[str, Any]:
    summary, played = summarise(trials, episodes), _by_episode(trials, episodes)
    return summary | {
        "return_interval_by_episode": [_mean_interval([e.reward for e in reached]) for reached in played],
        "success_interval_by_episode": [
            _wilson(share, len(trials)) for share in summary["success_by_episode"]
        ],
        "draw_by_episode": [fmean(map(_is_draw, reached)) if reached else None for reached in played],
    }


def _by_episode(trials: Sequence[Trial], episodes: int) -> list[list[Episode]]:
    return [[trial.episodes[n] for trial in trials if n < len(trial.episodes)] for n in range(episodes)]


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
