"""Kuhn poker against an unnamed opponent. The text is terse, since each token costs time in every trial."""

import random

from mage_fast.envs.kuhn_ceilings import best_chips
from mage_fast.envs.kuhn_rules import (
    BET_CHANCE,
    CARDS,
    DEALS,
    MIXED,
    SHOWDOWN_STAKES,
    chips_won,
    is_over,
    mixed_strategy,
)
from mage_fast.envs.population import parse_population, whole_shares
from mage_fast.envs.protocol import MODEL, Split, Step

_MOVES = {"PASS": "p", "BET": "b"}
_ACTIONS = tuple(_MOVES)
_MAX_ENUMERATED = 8  # episodes; this many can take seconds
_VERBS = {"p": "check", "b": "bet", "pp": "check", "pb": "bet", "bp": "fold", "bb": "call"}


class KuhnPoker:
    max_turns = 6
    is_terse = True
    thread_safe = property(lambda self: type(self) is KuhnPoker)  # a subclass must say so itself
    reward_scale = 5.0
    timeout_reward = -1.0  # stalling is folding: at 0 it would be the best way to play a jack
    cases = len(DEALS)
    _goal_sentences = "If nobody folds, the higher card takes the pot. Win all the chips that you can. "

    def __init__(self, opponents: str = "conservative,aggressive,intermediate", redeal: bool = False) -> None:
        self.population = parse_population(opponents, (*BET_CHANCE, MIXED))
        self.held_out = () if "nash" in self.population else ("nash",)
        self.redeal = redeal
        self.rules = (
            "Kuhn poker. You and they each ante 1 chip and get one card of J < Q < K. "
            f"PASS checks or folds. BET bets or calls 1 chip. {self._goal_sentences}"
            f"The cards {'are dealt again' if redeal else 'stay the same'} each round."
        )

    def reset(self, seed: int, split: Split, opponent: str = "nash", seat: int = 0) -> Step:
        """With six deals there is nothing to hold out, so both splits have them all."""
        self._rng = random.Random(seed)
        self._seat, self._has_bot = seat, opponent != MODEL
        if self._has_bot:
            self._bet_chance = mixed_strategy(seed) if opponent == MIXED else BET_CHANCE[opponent]
        self._deal = DEALS[seed % len(DEALS)]
        return self._start()

    def restart(self) -> Step:
        if self.redeal:
            self._deal = self._rng.choice(DEALS)
        return self._start()

    def step(self, action: str) -> Step:
        move = _MOVES.get(action.strip().upper())
        if move is None:
            return self._await_move("Play PASS or BET.", valid=False)
        self._line += move
        return self._next_step()

    def last_step_for_opponent(self) -> Step:
        return self._finish(1 - self._seat)

    def ceilings(self, population: dict[str, float], episodes: int) -> dict[str, float]:
        """The most chips to expect in the last episode, for a player who knows the population."""
        if MIXED in population:  # too many strategies to go through
            return {}
        shares = tuple(whole_shares(population).items())
        horizons = {"memoryless": 1} | ({"optimal": episodes} if episodes <= _MAX_ENUMERATED else {})
        return {name: float(best_chips(shares, self.redeal, length)) for name, length in horizons.items()}

    def _start(self) -> Step:
        self._line = ""
        # Drawn whether or not they are used, so later deals do not depend on how this hand is played.
        self._luck = self._rng.random(), self._rng.random(), self._rng.random()
        return self._next_step()

    def _next_step(self) -> Step:
        if self._has_bot and len(self._line) % 2 != self._seat and not is_over(self._line):
            bets = self._luck[len(self._line)] < self._bet_chance[self._line][self._deal[1]]
            self._line += "b" if bets else "p"
        if is_over(self._line):
            return self._finish(self._seat)
        if len(self._line) > 1:
            return self._await_move(f"They {_VERBS[self._line]}")
        opening = f"they {_VERBS[self._line]}" if self._line else "you start"
        return self._await_move(f"Card {CARDS[self._cards(len(self._line))[0]]}, {opening}")

    def _cards(self, seat: int) -> tuple[int, ...]:
        """That seat's, and then the other's."""
        return self._deal if seat == self._seat else self._deal[::-1]

    def _await_move(self, text: str, valid: bool = True) -> Step:
        seat = len(self._line) % 2
        anchor = f"{CARDS[self._cards(seat)[0]]}:{self._line}"
        return Step(text, valid=valid, anchor=anchor, legal_actions=_ACTIONS, for_opponent=seat != self._seat)

    def _finish(self, seat: int) -> Step:
        card, other = self._cards(seat)
        news = f"They {_VERBS[self._line[-2:]]}" if len(self._line) % 2 == seat else ""  # if they moved last
        if self._line in SHOWDOWN_STAKES:
            text = f"{news} with {CARDS[other]}." if news else f"They show {CARDS[other]}."
        else:
            text = news and f"{news}."
        chips = chips_won(self._line, seat, card, other)
        return Step(text, reward=float(chips), done=True, success=chips > 0)
