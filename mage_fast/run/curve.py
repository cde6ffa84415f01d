"""A run's learning curve, and what can be told from it through the noise. docs/learning.md has the rules."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

STRETCH = 10  # iterations that make a level
_REMEMBERED = 1000
_STANDARD_ERRORS = 3
_SOLVED = 0.95


class Point(NamedTuple):
    """A figure that a line lacks is NaN: earlier releases had fewer, and free text has no `entropy_share`."""

    score: float
    first_return: float
    first_wins: float
    reward_deviation: float
    entropy: float
    entropy_share: float


class Curve:
    """Made from the lines of metrics.jsonl, so that a resumed run sees all of it."""

    def __init__(self, stops_on_success: bool, has_memory: bool) -> None:
        self._stops_on_success, self._has_memory = stops_on_success, has_memory
        self._points: deque[Point] = deque(maxlen=_REMEMBERED)
        self._first: list[float] = []
        self._ceilings: dict[str, float] = {}
        self.length, self.rewards_have_differed = 0, False

    def add(self, line: dict[str, Any]) -> None:
        returns, wins = line.get("return_by_episode"), line.get("success_by_episode")
        if line.get("warm_up") or not returns or not wins:
            return
        self.rewards_have_differed |= bool(line.get("reward_deviation", any(returns)))
        self.rewards_have_differed |= bool(self._points) and returns[0] != self._points[-1].first_return
        # With --stop-on-success, only the trials that have lost so far play the last episode.
        if (score := wins[-1] if self._stops_on_success else returns[-1]) is None:
            return
        self._points.append(Point._make([score, returns[0], wins[0], *map(line.get, Point._fields[3:])]))
        self._first += [score] * (self.length < STRETCH)
        self._ceilings, self.length = line.get("ceilings", {}), self.length + 1

    def lately(self) -> Point:
        return Point(*np.array([*self._points][-STRETCH:], dtype=float).mean(0).tolist())

    def is_stuck(self) -> bool:
        """No higher than at the start, or hardly above what needs no memory; and with no sign of success."""
        scores, noise = self._scores()
        first, last = self._first[: len(scores) // 4], scores[-(len(scores) // 4) :]
        level, margin = last.mean(), _STANDARD_ERRORS * noise / len(last) ** 0.5
        memoryless, optimal = (self._ceilings.get(name, np.nan) for name in ("memoryless", "optimal"))
        best = optimal if self._has_memory else memoryless
        lately = self.lately()
        gain = 0 if self._stops_on_success else lately.score - lately.first_return
        uses_memory = gain > max(2 * margin, lately.reward_deviation / 2)
        if lately.first_wins >= _SOLVED or level + margin >= best or uses_memory:
            return False
        if level + margin < memoryless + (best - memoryless) / 4 and len(scores) > 10 * STRETCH:
            first = scores[-2 * len(last) : -len(last)].tolist()  # a rise at the start is no comfort then
        return bool(level - np.mean(first) <= margin * (1 + len(last) / len(first)) ** 0.5)

    def fall(self, lasting: int) -> tuple[float, float] | None:
        """From the best level so far to the last `lasting` iterations, if each of those is far below it.

        Over two stretches or more, it is enough that most have lost a good part of what was gained.
        """
        if self.length < STRETCH + lasting:
            return None
        scores, noise = self._scores()
        earlier, last = scores[:-lasting], scores[-lasting:]
        peak = np.convolve(earlier, np.ones(STRETCH), "valid").max() / STRETCH
        spread = 0.5 if self._stops_on_success else self.lately().reward_deviation
        has_fallen = last.max() < peak - max(4 * noise, spread / 4)
        slip = max(2 * noise, (peak - np.mean(self._first)) / 6, spread / 16)
        has_fallen |= lasting >= 2 * STRETCH and np.quantile(last, 0.75) < peak - slip
        return (peak, last.mean()) if has_fallen else None

    def _scores(self) -> tuple[np.ndarray, float]:
        """And the deviation of one, from the differences between neighbours, which a trend hardly moves."""
        scores = np.array([point.score for point in self._points], dtype=float)
        return scores, float(np.mean(np.diff(scores) ** 2) / 2) ** 0.5
