"""Sokoban, on levels made by playing backwards from the solved position."""

import functools
import math
import random
import re
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from numpy.typing import NDArray

from mage_fast.envs.grid import numbered
from mage_fast.envs.protocol import Split, Step
from mage_fast.envs.sokoban_search import (
    MAX_SIDE,
    MOVES,
    UNSOLVABLE,
    WALL,
    draw_room,
    floor_neighbours,
    play_backwards,
    rank_of,
)
from mage_fast.envs.splits import split_of

MOVE_REWARD, BOX_REWARD, SOLVED_REWARD = -0.1, 1.0, 10.0
MIN_SIZE, MAX_SIZE = 5, MAX_SIDE + 2  # a push needs three cells in a line
MAX_POSITIONS = 400_000  # a level keeps two bytes for each

# Options are accepted if a few trial draws each find a level quickly. A real draw may then search a
# hundred times longer, so that bad luck cannot end a run.
_PROBES, _PROBE_ROOMS = 4, 1_000
_DRAW_ROOMS = 100 * _PROBE_ROOMS
_FILLERS = ("move", "go", "push", "step", "then", "and")


class Position(NamedTuple):
    boxes: int  # a bit mask of cells, numbered as in sokoban_search
    player: int


@dataclass(frozen=True)
class LevelOptions:
    size: int
    boxes: int
    min_moves: int
    max_moves: int


@dataclass(frozen=True, eq=False)
class Level:
    side: int  # without the outer wall
    floor: int
    targets: int
    start: Position
    neighbours: list[list[int]]  # [cell][move]
    distances: NDArray  # [rank of the boxes, player]

    def after(self, position: Position, move: str) -> Position:
        boxes, direction = position.boxes, MOVES.index(move)
        ahead = self.neighbours[position.player][direction]
        if ahead == WALL:
            return position
        if boxes >> ahead & 1:
            beyond = self.neighbours[ahead][direction]
            if beyond == WALL or boxes >> beyond & 1:
                return position
            boxes ^= 1 << ahead | 1 << beyond
        return Position(boxes, ahead)

    def distance(self, position: Position) -> int:
        """The length of a shortest solution, or UNSOLVABLE."""
        return int(self.distances[rank_of(position.boxes), position.player])

    def boxes_on_targets(self, position: Position) -> int:
        return (position.boxes & self.targets).bit_count()

    def board(self, position: Position) -> str:
        symbols = [self._symbol(position, cell) for cell in range(self.side**2)]
        rows = [
            ["#", *symbols[first : first + self.side], "#"] for first in range(0, len(symbols), self.side)
        ]
        wall = ["#"] * (self.side + 2)
        return "\n".join(" ".join(row) for row in (wall, *rows, wall))

    def _symbol(self, position: Position, cell: int) -> str:
        if not self.floor >> cell & 1:
            return "#"
        on_floor, on_target = (
            "P+" if cell == position.player else "B*" if position.boxes >> cell & 1 else ".T"
        )
        return on_target if self.targets >> cell & 1 else on_floor


class Sokoban:
    choice_options: ClassVar[dict[str, int]] = {"moves_per_turn": 1}
    no_action_reward = MOVE_REWARD  # or waiting would beat trying
    _draw_board = staticmethod(numbered)

    def __init__(
        self, size: int = 6, boxes: int = 2, min_moves: int = 5, max_moves: int = 21, moves_per_turn: int = 3
    ) -> None:
        if moves_per_turn < 1:
            raise ValueError(f"moves_per_turn must be at least 1, not {moves_per_turn}")
        self._options = LevelOptions(size, boxes, min_moves, max_moves)
        if obstacle := _obstacle(self._options):
            raise ValueError(obstacle)
        self._moves_per_turn = moves_per_turn
        self._allowance = "one move" if moves_per_turn == 1 else f"1 to {moves_per_turn} moves"
        self.max_turns = math.ceil(max_moves / moves_per_turn)
        self.variants = tuple(
            {"boxes": count}
            for count in (boxes - 1, boxes + 1)
            if not _obstacle(replace(self._options, boxes=count))
        )
        self.rules = (
            "Sokoban. Push every box onto a target. You cannot pull a box or push two at once.\n"
            "# wall, . floor, P you, B box, T target, * box on a target, + you on a target\n"
            f"Each turn, give {self._allowance}: up, down, left or right."
        )

    def reset(self, seed: int, split: Split) -> Step:
        self._level = draw_level(self._options, seed, split)
        return self.restart()

    def restart(self) -> Step:
        self._position = self._level.start
        return self._show()

    def step(self, action: str) -> Step:
        level, moves = self._level, self._read_moves(action.lower())
        if not 1 <= len(moves) <= self._moves_per_turn or not set(moves) <= set(MOVES):
            return self._show(f"Give {self._allowance}.", self.no_action_reward, valid=False)
        reward = -BOX_REWARD * level.boxes_on_targets(self._position)
        for move in moves:
            self._position = level.after(self._position, move)
            reward += MOVE_REWARD
            distance = level.distance(self._position)
            if distance in (0, UNSOLVABLE):
                break
        reward += BOX_REWARD * level.boxes_on_targets(self._position)
        if distance == 0:
            return self._show("Solved.", reward + SOLVED_REWARD, done=True, success=True)
        if distance == UNSOLVABLE:
            return self._show("Stuck.", reward, done=True)
        return self._show(reward=reward)

    def expert_action(self) -> str:
        """The next turn of a shortest solution."""
        level, position, moves = self._level, self._position, []
        for _ in range(min(self._moves_per_turn, level.distance(position))):
            closer = level.distance(position) - 1
            move = next(move for move in MOVES if level.distance(level.after(position, move)) == closer)
            position = level.after(position, move)
            moves.append(move)
        return " ".join(moves)

    @staticmethod
    def _read_moves(action: str) -> list[str]:
        return [word for word in re.findall(r"\w+", action) if word not in _FILLERS]

    def _show(
        self,
        news: str = "",
        reward: float = 0.0,
        done: bool = False,
        success: bool = False,
        valid: bool = True,
    ) -> Step:
        board = self._level.board(self._position)
        return Step(
            f"{news or 'Board:'}\n{self._draw_board(board)}",  # on its own lines, in any prompt format
            reward=round(reward, 1) + 0.0,  # adding 0.0 turns -0.0 into 0.0
            done=done,
            success=success,
            valid=valid,
            anchor=board,
            legal_actions=None if done else MOVES,
        )


@functools.lru_cache(maxsize=256)  # the trials of a group share a level
def draw_level(options: LevelOptions, seed: int, split: Split) -> Level:
    level = _find_level(options, seed, split, _DRAW_ROOMS)
    if level is None:
        raise ValueError(_too_rare(options))
    return level


def _find_level(options: LevelOptions, seed: int, split: Split, rooms: int) -> Level | None:
    rng, side = random.Random(f"{split} {seed}"), options.size - 2
    for _ in range(rooms):
        floor, targets = draw_room(side, options.boxes, rng.getrandbits(32))
        # The room and its targets decide the split: then no training episode passes through a test level.
        if split_of(floor << side**2 | targets) != split:
            continue
        neighbours = floor_neighbours(side, floor)
        longest = min(options.max_moves, MAX_POSITIONS)  # numba takes no integer beyond 64 bits
        distances, starts = play_backwards(
            neighbours, floor, targets, options.boxes, options.min_moves, longest
        )
        if len(starts):
            start = Position(*starts[rng.randrange(len(starts))].tolist())
            return Level(side, floor, targets, start, neighbours.tolist(), distances)
    return None


@functools.lru_cache(maxsize=64)  # every trial constructs an environment
def _obstacle(options: LevelOptions) -> str | None:
    """Why these options cannot be played, if they cannot."""
    size, boxes, cells = options.size, options.boxes, (options.size - 2) ** 2
    if not MIN_SIZE <= size <= MAX_SIZE:
        return f"size must be from {MIN_SIZE} to {MAX_SIZE}, with the outer wall, not {size}"
    most_boxes = (cells - 1) // 2  # each box starts off its target, and a room has an inner wall
    if not 1 <= boxes <= most_boxes:
        return f"boxes must be from 1 to {most_boxes} at size {size}, not {boxes}"
    if not 1 <= options.min_moves <= options.max_moves:
        return f"min_moves must be from 1 to max_moves ({options.max_moves}), not {options.min_moves}"
    positions = math.comb(cells, boxes) * cells
    if positions > MAX_POSITIONS:
        return (
            f"{boxes} boxes at size {size} make {positions:,} positions, and the solver holds "
            f"{MAX_POSITIONS:,}: lower boxes or size"
        )
    splits: tuple[Split, ...] = ("test", "train")
    if options.min_moves >= positions or not all(
        _find_level(options, seed, split, _PROBE_ROOMS) for split in splits for seed in range(_PROBES)
    ):
        return _too_rare(options)
    return None


def _too_rare(options: LevelOptions) -> str:
    return (
        f"levels with size={options.size}, boxes={options.boxes} and a shortest solution of "
        f"{options.min_moves} to {options.max_moves} moves are too rare or do not exist: "
        "change size or boxes, or widen min_moves and max_moves"
    )
