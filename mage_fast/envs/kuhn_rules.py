"""Kuhn poker's payoffs and opponents. A line is the moves so far, as a string of p (pass) and b (bet)."""

import random
from fractions import Fraction
from itertools import permutations

CARDS = "JQK"
DEALS = tuple(permutations(range(3), 2))  # (the player's card, the opponent's)
SHOWDOWN_STAKES = {"pp": 1, "bb": 2, "pbb": 2}
FOLDING_SEAT = {"bp": 1, "pbp": 0}

_THIRD = Fraction(1, 3)
_BLUFF = Fraction(1, 6)  # any value from 0 to 1/3 gives the first player an equilibrium


def _by_pending_bet(free: tuple[int, ...], facing: tuple[int, ...]) -> dict[str, tuple[Fraction | int, ...]]:
    return {"": free, "p": free, "b": facing, "pb": facing}


# The chance that an opponent bets or calls, by line and by its card.
BET_CHANCE: dict[str, dict[str, tuple[Fraction | int, ...]]] = {
    "conservative": _by_pending_bet((0, 0, 1), (0, 0, 1)),
    "aggressive": _by_pending_bet((1, 1, 1), (0, 1, 1)),
    "intermediate": _by_pending_bet((0, 1, 1), (0, 0, 1)),
    "nash": {
        "": (_BLUFF, 0, 3 * _BLUFF),
        "p": (_THIRD, 0, 1),
        "b": (0, _THIRD, 1),
        "pb": (0, _BLUFF + _THIRD, 1),
    },
}


MIXED = "mixed"
_QUARTERS = tuple(Fraction(quarters, 4) for quarters in range(5))


def mixed_strategy(seed: int) -> dict[str, tuple[Fraction | int, ...]]:
    """One of 10,125. None is an equilibrium, as those all need a chance of one third.

    It never calls with a jack, or gives up or checks down a king. It bets or calls at most half its queens.
    """
    rng = random.Random(f"strategy {seed}")
    j, k, j_second = rng.choices(_QUARTERS, k=3)
    q, q_second, q_calls, q_calls_later = rng.choices(_QUARTERS[:3], k=4)
    return {"": (j, q, k), "p": (j_second, q_second, 1), "b": (0, q_calls, 1), "pb": (0, q_calls_later, 1)}


def is_over(line: str) -> bool:
    return line in SHOWDOWN_STAKES or line in FOLDING_SEAT


def chips_won(line: str, seat: int, card: int, other_card: int) -> int:
    if line in FOLDING_SEAT:
        return -1 if FOLDING_SEAT[line] == seat else 1
    return SHOWDOWN_STAKES[line] * (1 if card > other_card else -1)
