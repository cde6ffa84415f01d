"""The exact best value of Kuhn poker's last episode, by enumerating what a player can come to believe."""

import functools
from collections import defaultdict
from fractions import Fraction

from mage_fast.envs.kuhn_rules import BET_CHANCE, CARDS, SHOWDOWN_STAKES, chips_won, is_over

# (opponent, its card, chance). The chances are joint with what has been seen, so they need not sum to 1.
Belief = tuple[tuple[str, int, Fraction], ...]
_CARDS = range(len(CARDS))


def best_chips(shares: tuple[tuple[str, int], ...], redeal: bool, episodes: int) -> Fraction:
    """Over both seats, when earlier episodes are played only to learn. One episode is play without memory."""

    @functools.cache
    def before_deal(opponents: tuple[tuple[str, Fraction], ...], seat: int, left: int) -> Fraction:
        total = Fraction(0)
        for card in _CARDS:
            belief = tuple((name, other, p / 6) for name, p in opponents for other in _CARDS if other != card)
            total += play(belief, seat, card, "", left)
        return total

    @functools.cache
    def play(belief: Belief, seat: int, card: int, line: str, left: int) -> Fraction:
        if not belief:
            return Fraction(0)
        if not is_over(line):
            if len(line) % 2 == seat:
                return max(play(belief, seat, card, line + move, left) for move in "pb")
            branches = (play(_after_move(belief, line, move), seat, card, line + move, left) for move in "pb")
            return sum(branches, Fraction(0))
        if left == 1:
            return sum((p * chips_won(line, seat, card, other) for _, other, p in belief), Fraction(0))
        seen = _by_card(belief) if line in SHOWDOWN_STAKES else [belief]
        return sum((next_episode(part, seat, card, left - 1) for part in seen), Fraction(0))

    def next_episode(belief: Belief, seat: int, card: int, left: int) -> Fraction:
        mass = sum((p for *_, p in belief), Fraction(0))  # normalised, equal beliefs share a cache entry
        if not redeal:
            return mass * play(
                tuple((name, other, p / mass) for name, other, p in belief), seat, card, "", left
            )
        opponents: dict[str, Fraction] = defaultdict(Fraction)
        for name, _, p in belief:
            opponents[name] += p / mass
        return mass * before_deal(tuple(opponents.items()), seat, left)

    prior = tuple((name, Fraction(share, sum(dict(shares).values()))) for name, share in shares)
    return (before_deal(prior, 0, episodes) + before_deal(prior, 1, episodes)) / 2


def _after_move(belief: Belief, line: str, move: str) -> Belief:
    def likelihood(name: str, card: int) -> Fraction | int:
        bet = BET_CHANCE[name][line][card]
        return bet if move == "b" else 1 - bet

    return tuple((name, card, p * chance) for name, card, p in belief if (chance := likelihood(name, card)))


def _by_card(belief: Belief) -> list[Belief]:
    return [part for card in _CARDS if (part := tuple(case for case in belief if case[1] == card))]
