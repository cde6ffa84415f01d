"""Kuhn poker with scripted note-takers, for the supervised starts of the runs with reflections.

Both choose their moves by a coin, so neither teaches anything about poker.
"""

import random

from mage_fast import Split, Step
from mage_fast.envs.kuhn import KuhnPoker

_MOVES = ("PASS", "BET")


class Planner(KuhnPoker):
    """Notes a random move, and plays it in the next hand. Rewards must teach which move to note."""

    def reset(self, seed: int, split: Split, opponent: str = "nash", seat: int = 0) -> Step:
        self._coin = random.Random(f"moves {seed}")
        self._plan: str | None = None
        return super().reset(seed, split, opponent, seat)

    def expert_action(self) -> str:
        return self._plan or self._coin.choice(_MOVES)

    def expert_note(self) -> str:
        self._plan = self._coin.choice(_MOVES)
        return f"next {self._plan}"


class Reporter(KuhnPoker):
    """Notes what the opponent did and showed, and ignores it. Rewards must teach how to use the note."""

    def reset(self, seed: int, split: Split, opponent: str = "nash", seat: int = 0) -> Step:
        self._coin = random.Random(f"moves {seed}")
        self._seen: list[str] = []
        return self._watch(super().reset(seed, split, opponent, seat))

    def restart(self) -> Step:
        self._seen = []
        return self._watch(super().restart())

    def step(self, action: str) -> Step:
        return self._watch(super().step(action))

    def expert_action(self) -> str:
        return self._coin.choice(_MOVES)

    def expert_note(self) -> str:
        """Such as "They call with K", or "They fold"."""
        move = next(word for word in self._seen if word in ("check", "bet", "call", "fold"))
        card = self._seen[-1]
        return f"They {move} with {card}" if card in ("J", "Q", "K") else f"They {move}"

    def _watch(self, step: Step) -> Step:
        self._seen += step.text.replace(".", "").split()
        return step
