"""Tic-tac-toe against an unnamed opponent. Each side sees itself as X; cell = 3 * row + column."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mage_fast.envs.population import parse_population
from mage_fast.envs.protocol import MODEL, Split, Step
from mage_fast.envs.tictactoe_search import FULL, HAS_LINE, free_cells, mcts_move, move_value

WIN_REWARD = 10.0
_ORDERS = ("402681357", "026841357", "135740268", "048261357", "246081357", "862047531")


def _random(mover: int, other: int, rng: random.Random) -> int:
    return rng.choice(free_cells(mover, other))


def _perfect(mover: int, other: int, rng: random.Random) -> int:
    values = {cell: move_value(mover, other, cell) for cell in free_cells(mover, other)}
    return rng.choice([cell for cell, value in values.items() if value == max(values.values())])


def _mcts(simulations: int, mover: int, other: int, rng: random.Random) -> int:
    return mcts_move(mover, other, simulations, rng.getrandbits(32))


def _first_free(order: str, mover: int, other: int, rng: random.Random) -> int:
    return min(free_cells(mover, other), key=lambda cell: order.index(str(cell)))


OPPONENTS: dict[str, Callable[[int, int, random.Random], int]] = {
    "random": _random,
    "perfect": _perfect,
    "mcts-100": partial(_mcts, 100),
    "mcts-1000": partial(_mcts, 1000),
    **{f"list-{order}": partial(_first_free, order) for order in _ORDERS},
}
_POPULATION = ",".join(["mcts-100:8", *(f"list-{order}" for order in _ORDERS), "random:2"])


class TicTacToe:
    max_turns = 8
    thread_safe = property(lambda self: type(self) is TicTacToe)  # a subclass must say so itself
    timeout_reward = -WIN_REWARD  # or stalling would beat losing
    rules = (
        "Tic-tac-toe. You are X and they are O. Three in a row, column or diagonal wins. "
        "A move is the number of a free cell:\n0 1 2\n3 4 5\n6 7 8"
    )

    def __init__(self, opponents: str = _POPULATION) -> None:
        self.population = parse_population(opponents, tuple(OPPONENTS))
        self.held_out = () if "mcts-1000" in self.population else ("mcts-1000",)

    def reset(self, seed: int, split: Split, opponent: str = "random", seat: int = 0) -> Step:
        """With at most nine openings there is nothing to hold out, so both splits have them all."""
        self._rng = random.Random(seed)
        self._seat, self._bot = seat, None if opponent == MODEL else OPPONENTS[opponent]
        self._opening = self._bot(0, 0, self._rng) if self._bot and seat == 1 else None
        return self.restart()

    def restart(self) -> Step:
        self._xs = self._os = 0  # X is the side to move
        self._is_opponents_turn = self._seat == 1
        return self._await_move("You start.") if self._opening is None else self._play(self._opening)

    def step(self, action: str) -> Step:
        if action.strip() not in self._legal_actions():
            refusal = self._await_move("That is not a free cell.", valid=False)
            return replace(refusal, well_formed=action.strip() in map(str, range(9)))
        return self._play(int(action))

    def last_step_for_opponent(self) -> Step:
        return self._finish(for_opponent=True)

    def _play(self, cell: int) -> Step:
        self._news = f"They {'take' if self._os else 'start at'} {cell}."
        self._xs |= 1 << cell
        self._turn_the_board()
        if HAS_LINE[self._os] or self._xs | self._os == FULL:
            self._opponent_moved_last = not self._is_opponents_turn
            return self._finish(for_opponent=False)
        if self._bot and self._is_opponents_turn:
            return self._play(self._bot(self._xs, self._os, self._rng))
        return self._await_move(self._news)

    def _turn_the_board(self) -> None:
        self._xs, self._os, self._is_opponents_turn = self._os, self._xs, not self._is_opponents_turn

    def expert_action(self) -> str:
        """A minimax move. Of equals, one that wins at once, or else the first of centre, corners, edges."""

        def merit(cell: int) -> tuple[int, bool, int]:
            wins = bool(HAS_LINE[self._xs | 1 << cell])
            return move_value(self._xs, self._os, cell), wins, -_ORDERS[0].index(str(cell))

        return str(max(free_cells(self._xs, self._os), key=merit))

    def _legal_actions(self) -> tuple[str, ...]:
        return tuple(map(str, free_cells(self._xs, self._os)))

    def _board(self) -> str:
        marks = ["X" if self._xs >> cell & 1 else "O" if self._os >> cell & 1 else "." for cell in range(9)]
        return "\n".join(" ".join(marks[row : row + 3]) for row in (0, 3, 6))

    def _await_move(self, news: str, valid: bool = True) -> Step:
        board, legal = self._board(), self._legal_actions()
        text = f"{news}\n{board}" if valid else news
        hint, is_theirs = f"Free cells: {' '.join(legal)}", self._is_opponents_turn
        return Step(text, valid=valid, anchor=board, legal_actions=legal, hint=hint, for_opponent=is_theirs)

    def _finish(self, for_opponent: bool) -> Step:
        if self._is_opponents_turn != for_opponent:
            self._turn_the_board()
        news = "" if self._opponent_moved_last == for_opponent else f"{self._news} "
        reward = WIN_REWARD * (int(HAS_LINE[self._xs]) - int(HAS_LINE[self._os]))
        verdict = f"{'You' if reward > 0 else 'They'} have three in a line." if reward else "It is a draw."
        return Step(f"{news}{verdict}\n{self._board()}", reward=reward, done=True, success=reward > 0)
