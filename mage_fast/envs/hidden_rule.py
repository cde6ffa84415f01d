"""A small game whose task is one secret among a few, and its best values, found by trying every plan."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeAlias

from mage_fast.envs.protocol import Split, Step

Moves: TypeAlias = tuple[str, ...]
_MAX_ENUMERATED = 8  # episodes


class HiddenRuleGame(ABC):
    """Its texts give away all that its rewards do, so the best values hold whether or not those are shown."""

    secrets: Sequence[Any]  # equally likely
    moves: Moves
    max_turns = 1

    def __init__(self, scale: float = 1.0) -> None:
        if not 0 < scale < float("inf"):
            raise ValueError(f"scale must be above 0, not {scale}")
        self._scale, self.cases = scale, len(self.secrets)

    @abstractmethod
    def show(self, secret: Any, episode: int, played: Moves) -> Step:
        """The step after these moves of an episode."""

    def reset(self, seed: int, split: Split) -> Step:
        """With so few secrets there is nothing to hold out, so both splits have them all."""
        self._secret, self._episode = self.secrets[seed % self.cases], -1
        return self.restart()

    def restart(self) -> Step:
        self._episode += 1
        self._played: Moves = ()
        return self._now()

    def step(self, action: str) -> Step:
        move = action.strip().lower()
        if move not in self.moves:
            return Step(f"Choose from {', '.join(self.moves)}.", valid=False, legal_actions=self.moves)
        self._played += (move,)
        return self._now()

    def ceilings(self, population: dict[str, float], episodes: int) -> dict[str, float]:
        """The most to expect in the last episode, knowing nothing of the earlier ones, and knowing all."""
        last = episodes - 1

        @functools.cache
        def best(secrets: tuple[Any, ...], episode: int, played: Moves) -> Fraction:
            """Summed over the secrets that are still possible."""
            alike: dict[tuple[str, bool], list[Any]] = {}
            total = Fraction(0)
            for secret in secrets:
                step = self.show(secret, episode, played)
                alike.setdefault((step.text, step.done), []).append(secret)
                total += Fraction(step.reward) * (episode == last)
            for (_, done), rest in alike.items():
                if not done:
                    total += max(best(tuple(rest), episode, (*played, move)) for move in self.moves)
                elif episode < last:
                    total += best(tuple(rest), episode + 1, ())
            return total

        starts = {"memoryless": last} | ({"optimal": 0} if episodes <= _MAX_ENUMERATED else {})
        return {
            name: float(best(tuple(self.secrets), first, ()) / self.cases) * self._scale
            for name, first in starts.items()
        }

    def _now(self) -> Step:
        step = self.show(self._secret, self._episode, self._played)
        return replace(step, reward=step.reward * self._scale, legal_actions=self.moves)
