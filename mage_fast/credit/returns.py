"""Each row's return G and episode score E, for MAGE and LaMer. docs/method.md has the formulas."""

from collections.abc import Sequence
from typing import NamedTuple

from mage_fast.settings.config import Config
from mage_fast.trials.records import Episode


class Payout(NamedTuple):
    """What an episode pays, after the reward scale."""

    by_turn: list[float]  # one entry if it overflowed before its first turn
    score: float


def lamer_payouts(episodes: Sequence[Episode], scale: float) -> list[Payout]:
    return [
        Payout(
            [scale * row.reward for row in episode.rows if row.kind == "play"] or [scale * episode.reward],
            scale * episode.reward,
        )
        for episode in episodes
    ]


def mage_payouts(episodes: Sequence[Episode], scale: float) -> list[Payout]:
    """The gain over the previous episode, paid on the last turn."""
    payouts, previous = [], 0.0
    for episode in episodes:
        gain = scale * episode.reward - previous
        if episode.overflowed:
            gain = min(gain, 0.0)
        turns = sum(row.kind == "play" for row in episode.rows)
        payouts.append(Payout([0.0] * (turns - 1) + [gain], gain))
        previous = scale * episode.reward
    return payouts


PAYOUTS = {"mage": mage_payouts, "lamer": lamer_payouts}


def returns_and_scores(episodes: Sequence[Episode], config: Config) -> list[tuple[float, float]]:
    """(G, E) for each row of a trial, in order."""
    payouts = PAYOUTS[config.algo](episodes, config.reward_scale)
    backwards = []
    future = 0.0
    for episode, payout in zip(reversed(episodes), reversed(payouts), strict=True):
        turn_returns, gamma = [], config.episode_gamma
        for paid in reversed(payout.by_turn):
            future, gamma = paid + gamma * future, config.step_gamma
            turn_returns.append(future)
        for index, row in enumerate(reversed(episode.rows)):
            backwards.append((turn_returns[index], payout.score) if row.kind == "play" else (future, 0.0))
    return backwards[::-1]
