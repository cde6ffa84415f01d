"""Kuhn poker against an unnamed opponent. The text is terse, since each token costs time in every trial."""

import random

from mage_fast.envs.kuhn_ceilings import best_chips
from mage_fast.envs.kuhn_rules import BET_CHANCE, CARDS, DEALS, SHOWDOWN_STAKES, chips_won, is_over
from mage_fast.envs.population import parse_population, whole_shares
from mage_fast.envs.protocol import Split, Step

_MOVES = {"PASS": "p", "BET": "b"}
_ACTIONS = tuple(_MOVES)
_MAX_ENUMERATED = 8  # episodes; this many can take seconds
_OPPONENT_VERBS = {"p": "check", "b": "bet", "pp": "check", "pb": "bet", "bp": "fold", "bb": "call"}


class KuhnPoker:
    max_turns = 6
    is_terse = True
    thread_safe = property(lambda self: type(self) is KuhnPoker)  # a subclass must say so itself
    reward_scale = 5.0
    timeout_reward = -1.0  # stalling is folding: at 0 it would be the best way to play a jack
    cases = len(DEALS)
    _goal_sentences = "If nobody folds, the higher card takes the pot. Win all the chips that you can. "

    def __init__(self, opponents: str = "conservative,aggressive,intermediate", redeal: bool = False) -> None:
        self.population = parse_population(opponents, tuple(BET_CHANCE))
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
        self._bet_chance, self._seat = BET_CHANCE[opponent], seat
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
        if is_over(self._line):
            return self._finish("They show" if self._line in SHOWDOWN_STAKES else "")
        answer = f"They {self._opponent_moves()}"
        if not is_over(self._line):
            return self._await_move(answer)
        return self._finish(f"{answer} with" if self._line in SHOWDOWN_STAKES else f"{answer}.")

    def ceilings(self, population: dict[str, float], episodes: int) -> dict[str, float]:
        """The most chips to expect in the last episode, for a player who knows the population."""
        shares = tuple(whole_shares(population).items())
        horizons = {"memoryless": 1} | ({"optimal": episodes} if episodes <= _MAX_ENUMERATED else {})
        return {name: float(best_chips(shares, self.redeal, length)) for name, length in horizons.items()}

    def _start(self) -> Step:
        self._line = ""
        # Drawn whether or not they are used, so later deals do not depend on how this hand is played.
        self._luck = self._rng.random(), self._rng.random(), self._rng.random()
        opening = "you start" if self._seat == 0 else f"they {self._opponent_moves()}"
        return self._await_move(f"Card {CARDS[self._deal[0]]}, {opening}")

    def _opponent_moves(self) -> str:
        bets = self._luck[len(self._line)] < self._bet_chance[self._line][self._deal[1]]
        self._line += "b" if bets else "p"
        return _OPPONENT_VERBS[self._line[-2:]]

    def _await_move(self, text: str, valid: bool = True) -> Step:
        return Step(text, valid=valid, anchor=f"{CARDS[self._deal[0]]}:{self._line}", legal_actions=_ACTIONS)

    def _finish(self, text: str) -> Step:
        if self._line in SHOWDOWN_STAKES:
            text = f"{text} {CARDS[self._deal[1]]}."
        chips = chips_won(self._line, self._seat, *self._deal)
        return Step(text, reward=float(chips), done=True, success=chips > 0)
