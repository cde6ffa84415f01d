"""An environment in one file: python -m mage_fast.train --env examples/doors.py:Doors"""

import random

from mage_fast import Split, Step


class Doors:
    rules = "One door hides a prize. It stays there from round to round."
    max_turns = 1

    def __init__(self, doors: int = 3) -> None:  # --env-option doors=2
        if doors < 2:
            raise ValueError("doors must be at least 2")
        self.doors = tuple(str(door) for door in range(doors))

    def reset(self, seed: int, split: Split) -> Step:
        """Draws a task from the seed alone. With more tasks, keep some for the split "test"."""
        self.prize = random.Random(seed).choice(self.doors)
        return self.restart()

    def restart(self) -> Step:
        """Starts the next episode of the same task."""
        return Step(f"Pick a door: {', '.join(self.doors)}.", legal_actions=self.doors)

    def step(self, action: str) -> Step:
        if action not in self.doors:  # with --actions text, the model may say anything
            return Step("There is no such door.", valid=False, legal_actions=self.doors)
        won = action == self.prize
        return Step("A prize!" if won else "Empty.", reward=float(won), done=True, success=won)

    def expert_action(self) -> str:
        """Optional: what sft and StepAgent imitate."""
        return self.prize
