"""MineSweeper. Inside, cell = size * row + column from 0; the player counts rows and columns from 1."""

import functools
import math
import random
import re
from dataclasses import replace

from mage_fast.envs.grid import numbered
from mage_fast.envs.protocol import Split, Step
from mage_fast.envs.splits import split_of

WIN_REWARD, CELL_REWARD, CASCADE_REWARD, MINE_REWARD, INVALID_REWARD = 10.0, 0.5, 2.0, -0.1, -1.0
MIN_SIZE, MAX_SIZE = 3, 16  # a smaller board has too few sets of mines to hold some out


class MineSweeper:
    thread_safe = property(lambda self: type(self) is MineSweeper)  # a subclass must say so itself
    no_action_reward = INVALID_REWARD  # or waiting would beat risking a mine
    _draw_board = staticmethod(numbered)
    _row_and_column = re.compile(
        r"[(\[]?\s*(?:row\s*)?([0-9]{1,9})[\s,]+(?:col(?:umn)?\s*)?([0-9]{1,9})\s*[)\]]?\.?", re.IGNORECASE
    )

    def __init__(self, size: int = 6, mines: int = 3) -> None:
        if not MIN_SIZE <= size <= MAX_SIZE:
            raise ValueError(f"size must be from {MIN_SIZE} to {MAX_SIZE}, not {size}")
        most_mines = size**2 - 2  # one safe cell for the opening, and one for the player
        if not 1 <= mines <= most_mines:
            raise ValueError(f"mines must be from 1 to {most_mines} at size {size}, not {mines}")
        self._size, self._mine_count = size, mines
        # The paper's 7 turns would leave almost no larger board winnable.
        self.max_turns = 7 if size == 6 and mines <= 5 else size**2 - mines - 1
        self._cells, self._neighbours = range(size**2), _neighbours(size)
        self.variants = tuple({"mines": count} for count in (mines + 1, mines + 2) if count <= most_mines)
        self.rules = (
            f"MineSweeper with {mines} mine{'s' if mines > 1 else ''}. Open every safe cell and no mine.\n"
            "? is closed, * is a mine, and a number counts the mines in the 8 cells around it.\n"
            f"Each turn, give a closed cell's row and column, from 1 1 (top left) to {size} {size}."
        )

    def reset(self, seed: int, split: Split) -> Step:
        rng = random.Random(f"{split} {seed}")
        self._mines = self._draw_mines(rng, split)
        self._counts = [len(self._mines & around) for around in self._neighbours]
        safe = [cell for cell in self._cells if cell not in self._mines]
        rng.shuffle(safe)
        # There is always such an opening: a cell beside a mine opens alone.
        self._opening = next(opened for opened in map(self._cascade, safe) if len(opened) < len(safe))
        return self.restart()

    def restart(self) -> Step:
        self._open = set(self._opening)
        return self._show()

    def step(self, action: str) -> Step:
        cell = self._read_cell(action)
        if cell is None or cell in self._open:
            refusal = self._show("That is not a closed cell.", INVALID_REWARD, valid=False)
            return replace(refusal, well_formed=cell is not None)
        if cell in self._mines:
            self._open.add(cell)
            return self._show("A mine.", MINE_REWARD, done=True)
        opened = self._cascade(cell) - self._open
        self._open |= opened
        if len(self._open) + len(self._mines) == len(self._cells):
            return self._show("Cleared.", WIN_REWARD, done=True, success=True)
        return self._show(reward=CELL_REWARD if len(opened) == 1 else CASCADE_REWARD)

    def _draw_mines(self, rng: random.Random, split: Split) -> frozenset[int]:
        while True:  # ranks run from 0 without gaps, so at least one draw in nine is of either split
            mines = sorted(rng.sample(self._cells, self._mine_count))
            rank = sum(math.comb(cell, place) for place, cell in enumerate(mines, start=1))
            if split_of(rank) == split:
                return frozenset(mines)

    def _cascade(self, first: int) -> set[int]:
        """The cells that open with this safe one."""
        opened, pending = {first}, [first]
        while pending:
            cell = pending.pop()
            if self._counts[cell] == 0:
                pending += self._neighbours[cell] - opened
                opened |= self._neighbours[cell]
        return opened

    def _read_cell(self, action: str) -> int | None:
        match = self._row_and_column.fullmatch(action.strip())
        if match is None:
            return None
        row, column = int(match[1]) - 1, int(match[2]) - 1
        return self._size * row + column if 0 <= row < self._size and 0 <= column < self._size else None

    def _symbol(self, cell: int) -> str:
        return "?" if cell not in self._open else "*" if cell in self._mines else str(self._counts[cell])

    def _show(
        self,
        news: str = "",
        reward: float = 0.0,
        done: bool = False,
        success: bool = False,
        valid: bool = True,
    ) -> Step:
        size, symbols = self._size, [self._symbol(cell) for cell in self._cells]
        board = "\n".join(" ".join(symbols[first : first + size]) for first in self._cells[::size])
        closed = (f"{cell // size + 1} {cell % size + 1}" for cell in self._cells if cell not in self._open)
        return Step(
            f"{news or 'Board:'}\n{self._draw_board(board)}",  # on its own lines, in any prompt format
            reward=reward,
            done=done,
            success=success,
            valid=valid,
            anchor=board,
            legal_actions=None if done else tuple(closed),
        )


@functools.cache
def _neighbours(size: int) -> tuple[frozenset[int], ...]:
    """The cells around each cell, diagonals included."""

    def near(index: int) -> range:
        return range(max(index - 1, 0), min(index + 2, size))

    return tuple(
        frozenset(size * row + column for row in near(cell // size) for column in near(cell % size)) - {cell}
        for cell in range(size**2)
    )
