"""Games for two, to test a model in the other seat."""

import random

from mage_fast import Step


class Whispers:
    """Each side has a secret word, and says high or low twice. `fault` breaks the protocol."""

    rules, max_turns = "Say high or low.", 2
    population = {"random": 1.0}  # noqa: RUF012

    def __init__(self, fault: str = "", lists_actions: bool = True):
        self._fault, self._legal = fault, ("high", "low") if lists_actions else None

    def reset(self, seed, split, opponent, seat):
        self._seat, self._has_model, self._rng = seat, opponent == "model", random.Random(seed)
        self.rules += " Your own secret is walnut."
        return self.restart()

    def restart(self):
        self._said = []
        return self._next()

    def step(self, action):
        if action not in ("high", "low"):
            return self._ask(valid=False)
        self._said.append(action)
        return self._next()

    def last_step_for_opponent(self):
        return Step("It is over, quince.", reward=-self._score(), done=True)

    def _next(self):
        if len(self._said) == 4:
            return Step("It is over, walnut.", self._score(), True, for_opponent=self._fault == "ending")
        if len(self._said) % 2 != self._seat and not self._has_model and self._fault != "leak":
            return self.step(self._rng.choice(("high", "low")))
        return self._ask()

    def _ask(self, valid=True):
        is_theirs = len(self._said) % 2 != self._seat
        secret = "quince" if is_theirs else "walnut"
        text = f"Heard {' '.join(self._said[-1:])}, {secret}."
        return Step(
            text, valid=valid, legal_actions=self._legal, task=f"Keep {secret}.", for_opponent=is_theirs
        )

    def _score(self):
        return self._said[self._seat :: 2].count("high") - self._said[1 - self._seat :: 2].count("high")


class Quitters:
    """It has no bots. Whoever starts may quit; else the other side answers, and that is all."""

    rules = "Stay or quit."

    def __init__(self, lists_actions: bool = True):
        self._legal = ("stay", "quit") if lists_actions else None

    def reset(self, seed, split, opponent, seat):
        self._seat = seat
        return self.restart()

    def restart(self):
        self._turn = 0
        return Step("Well?", legal_actions=self._legal, for_opponent=self._seat == 1)

    def step(self, action):
        self._turn += 1
        if action == "quit" or self._turn == 2:
            return Step("Over.", done=True)
        return Step("And you?", legal_actions=self._legal, for_opponent=self._seat == 0)

    def last_step_for_opponent(self):
        return Step("Over.", done=True)
