"""Kuhn poker with a scripted note-taker, for the supervised start of the runs with reflections.

It decides everything by a coin, so it teaches nothing about poker.
"""

import random

from mage_fast import Split, Step
from mage_fast.envs.kuhn import KuhnPoker

_MOVES = ("PASS", "BET")
_PLANS = {"PASS": "be timid", "BET": "be bold"}


class Planner(KuhnPoker):
    """Notes a random plan, and follows it in the next hand. Rewards must teach which plan to note."""

    def reset(self, seed: int, split: Split, opponent: str = "nash", seat: int = 0) -> Step:
        self._coin = random.Random(f"moves {seed}")
        self._plan: str | None = None
        return super().reset(seed, split, opponent, seat)

    def expert_action(self) -> str:
        return self._plan or self._coin.choice(_MOVES)

    def expert_note(self) -> str:
        self._plan = self._coin.choice(_MOVES)
        return _PLANS[self._plan]
