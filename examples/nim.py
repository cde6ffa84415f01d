"""A game for two, learned by self-play: python -m mage_fast.train --env examples/nim.py:Nim --league 4"""

import random

from mage_fast import Split, Step


class Nim:
    rules = "You and they take turns to remove 1 or 2 stones. Whoever takes the last one wins."
    max_turns = 5

    def reset(self, seed: int, split: Split, opponent: str, seat: int) -> Step:
        self.pile, self.seat = random.Random(seed).randint(4, 9), seat
        return self.restart()

    def restart(self) -> Step:
        self.stones, self.mover = self.pile, 0
        return self.ask()

    def step(self, action: str) -> Step:
        """Plays for whichever side the last step was shown to."""
        if action not in self.legal():
            return self.ask(valid=False)
        self.stones -= int(action)
        if not self.stones:
            return self.ending(self.seat)
        self.mover = 1 - self.mover
        return self.ask()

    def last_step_for_opponent(self) -> Step:
        return self.ending(1 - self.seat)

    def legal(self) -> tuple[str, ...]:
        return ("1", "2")[: self.stones]

    def ask(self, valid: bool = True) -> Step:
        text, is_theirs = f"{self.stones} stones are left.", self.mover != self.seat
        return Step(text, valid=valid, legal_actions=self.legal(), for_opponent=is_theirs)

    def ending(self, seat: int) -> Step:
        won = self.mover == seat
        return Step(
            f"{'You' if won else 'They'} took the last one.", 1 if won else -1, done=True, success=won
        )
