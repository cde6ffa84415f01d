"""Each row's return G and episode score E. docs/method.md has the formulas."""

from collections.abc import Sequence
from typing import NamedTuple

from mage_fast.settings.config import Config
from mage_fast.trials.records import Episode


class Payout(NamedTuple):
    """What an episode pays, after the reward scale."""

    by_turn: list[float]  # one entry if it overflowed before its first turn
    score: float


def plain_payouts(episodes: Sequence[Episode], config: Config) -> list[Payout]:
    """Each turn's own reward, for LaMer and the baselines."""
    payouts = []
    for episode in episodes:
        by_turn = [config.reward_scale * row.reward for row in episode.rows if row.kind == "play"] or [0.0]
        score = config.reward_scale * episode.reward
        if episode.overflowed:
            # It keeps no gain, and its loss is repeated in the episodes that it cancelled.
            score, played_or_cancelled = min(score, 0.0), config.episodes - len(episodes) + 1
            by_turn[-1] += score * sum(config.episode_gamma**n for n in range(played_or_cancelled)) - sum(
                by_turn
            )
        payouts.append(Payout(by_turn, score))
    return payouts


def mage_payouts(episodes: Sequence[Episode], config: Config) -> list[Payout]:
    """The gain over the previous episode, paid on the last turn."""
    payouts, previous = [], 0.0
    for episode in episodes:
        total = config.reward_scale * episode.reward
        gain = total - previous
        if episode.overflowed:
            gain = min(gain, 0.0)
        turns = sum(row.kind == "play" for row in episode.rows)
        payouts.append(Payout([0.0] * (turns - 1) + [gain], gain))
        previous = total
    return payouts


def trial_total(episodes: Sequence[Episode], config: Config) -> float:
    return sum(payout.score for payout in plain_payouts(episodes, config))


def returns_and_scores(episodes: Sequence[Episode], config: Config) -> list[tuple[float, float]]:
    """(G, E) for each row of a trial, in order."""
    payouts = (mage_payouts if config.algo == "mage" else plain_payouts)(episodes, config)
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
