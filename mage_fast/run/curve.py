"""A run's learning curve, and what can be told from it through the noise. docs/learning.md has the rules."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

STRETCH = 10  # iterations that make a level
_REMEMBERED = 1000
_FALLEN_FOR = 5
_STANDARD_ERRORS = 3
_SOLVED = 0.95


class Point(NamedTuple):
    score: float
    deviation: float  # of the rewards
    entropy: float
    entropy_share: float  # NaN without choices
    first_wins: float


class Curve:
    """Made from the lines of metrics.jsonl, so that a resumed run sees all of it."""

    def __init__(self, stops_on_success: bool, has_memory: bool) -> None:
        self._stops_on_success, self._has_memory = stops_on_success, has_memory
        self._points: deque[Point] = deque(maxlen=_REMEMBERED)
        self._first: list[float] = []
        self._ceilings: dict[str, float] = {}
        self.length, self.has_been_paid = 0, False

    def add(self, line: dict[str, Any]) -> None:
        if line.get("warm_up") or "reward_deviation" not in line:  # imitation, or an earlier release
            return
        wins, score = line["success_by_episode"], line["return_by_episode"][-1]
        self.has_been_paid |= bool(line["reward_deviation"])
        if self._stops_on_success:  # only the trials that have lost so far play the last episode
            score = wins[-1]
        if score is None:
            return
        figures = (line.get(name) for name in ("reward_deviation", "entropy", "entropy_share"))
        self._points.append(Point._make([score, *figures, wins[0]]))
        self._first += [score] * (self.length < STRETCH)
        self._ceilings, self.length = line["ceilings"], self.length + 1

    def lately(self) -> Point:
        return Point(*np.array([*self._points][-STRETCH:], dtype=float).mean(0).tolist())

    def is_stuck(self) -> bool:
        """No higher than at the start, or hardly above what needs no memory; and with more to gain."""
        scores, noise = self._scores()
        first, last = self._first[: len(scores) // 4], scores[-(len(scores) // 4) :]
        level, margin = last.mean(), _STANDARD_ERRORS * noise / len(last) ** 0.5
        memoryless, optimal = (self._ceilings.get(name, np.nan) for name in ("memoryless", "optimal"))
        best = optimal if self._has_memory else memoryless
        if self.lately().first_wins >= _SOLVED or level + margin >= best:
            return False
        if level + margin < memoryless + (best - memoryless) / 4 and len(scores) > 10 * STRETCH:
            first = scores[-2 * len(last) : -len(last)].tolist()  # a rise at the start is no comfort then
        return bool(level - np.mean(first) <= margin * (1 + len(last) / len(first)) ** 0.5)

    def fall(self) -> tuple[float, float] | None:
        """From the best level so far to the last few iterations, if each of those is far below it."""
        if self.length < STRETCH + _FALLEN_FOR:
            return None
        scores, noise = self._scores()
        earlier, last = scores[:-_FALLEN_FOR], scores[-_FALLEN_FOR:]
        peak = np.convolve(earlier, np.ones(STRETCH), "valid").max() / STRETCH
        spread = 0.5 if self._stops_on_success else self.lately().deviation
        has_fallen = last.max() < peak - max(4 * noise, spread / 4)
        return (peak, last.mean()) if has_fallen else None

    def _scores(self) -> tuple[np.ndarray, float]:
        """And the deviation of one, from the differences between neighbours, which a trend hardly moves."""
        scores = np.array([point.score for point in self._points], dtype=float)
        return scores, float(np.mean(np.diff(scores) ** 2) / 2) ** 0.5
