"""Sokoban's generator and solver.

Cells are those inside the outer wall: cell = side * row + column. A set of cells is a bit mask, and a
position is the set of boxes with the player's cell.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

MOVES = ("up", "down", "left", "right")
WALL = -1
UNSOLVABLE = -1
MAX_SIDE = 7  # 49 cells and the player's 6 bits fit an int64
_PLAYER_BITS = 6
_PLAYER_MASK = (1 << _PLAYER_BITS) - 1
_OFFSETS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # in the order of MOVES; `move ^ 1` is the opposite move
_BINOMIAL = np.array([[math.comb(n, k) for k in range(MAX_SIDE**2 + 1)] for n in range(MAX_SIDE**2 + 1)])


@njit(cache=True)
def draw_room(side: int, boxes: int, seed: int) -> tuple[int, int]:
    """The floor and the targets. A random walk carves the floor, so it is connected."""
    np.random.seed(seed)  # numba's own generator: numpy's and Python's are untouched
    cells = side * side
    most_walls = min(3 * cells // 8, cells - boxes - 1)
    floor_cells = cells - np.random.randint(1, most_walls + 1)
    floor, carved, cell = 0, 0, np.random.randint(0, cells)
    while carved < floor_cells:
        carved += 1 - (floor >> cell & 1)
        floor |= 1 << cell
        neighbour = _adjacent(side, cell, np.random.randint(0, len(_OFFSETS)))
        if neighbour != WALL:
            cell = neighbour

    targets, placed = 0, 0
    while placed < boxes:
        cell = np.random.randint(0, cells)
        if (floor & ~targets) >> cell & 1:
            targets |= 1 << cell
            placed += 1
    return floor, targets


@njit(cache=True)
def floor_neighbours(side: int, floor: int) -> NDArray:
    """[cell, move]: the cell that the move leads to, or WALL."""
    neighbours = np.empty((side * side, len(_OFFSETS)), np.int64)
    for cell in range(side * side):
        for move in range(len(_OFFSETS)):
            ahead = _adjacent(side, cell, move)
            neighbours[cell, move] = ahead if ahead != WALL and floor >> ahead & 1 else WALL
    return neighbours


@njit(cache=True)
def play_backwards(
    neighbours: NDArray, floor: int, targets: int, box_count: int, min_moves: int, max_moves: int
) -> tuple[NDArray, NDArray]:
    """Searches breadth first from the solved positions, pulling boxes.

    Returns every position's shortest solution in moves, or UNSOLVABLE, as [rank of the boxes, player];
    and the starts, as rows of (boxes, player): positions within the bounds with no box on a target.
    """
    cells = len(neighbours)
    distances = np.full((_BINOMIAL[cells, box_count], cells), UNSOLVABLE, np.int16)
    queue, head, tail = np.empty(distances.size, np.int64), 0, 0
    starts, start_count = np.empty((distances.size, 2), np.int64), 0
    for player in range(cells):
        if (floor & ~targets) >> player & 1:
            distances[rank_of(targets), player] = 0
            queue[tail] = targets << _PLAYER_BITS | player
            tail += 1

    while head < tail:
        boxes, player = queue[head] >> _PLAYER_BITS, queue[head] & _PLAYER_MASK
        head += 1
        rank = rank_of(boxes)
        distance = distances[rank, player]
        if min_moves <= distance <= max_moves and not boxes & targets:
            starts[start_count, 0], starts[start_count, 1] = boxes, player
            start_count += 1
        for move in range(len(_OFFSETS)):
            behind, ahead = neighbours[player, move ^ 1], neighbours[player, move]
            if behind == WALL or boxes >> behind & 1:
                continue
            can_pull = ahead != WALL and boxes >> ahead & 1 == 1
            for pull in range(1 + can_pull):
                earlier = boxes ^ (1 << ahead | 1 << player) if pull else boxes
                earlier_rank = rank_of(earlier) if pull else rank
                if distances[earlier_rank, behind] == UNSOLVABLE:
                    distances[earlier_rank, behind] = distance + 1
                    queue[tail] = earlier << _PLAYER_BITS | behind
                    tail += 1
    return distances, starts[:start_count]


@njit(cache=True)
def rank_of(boxes: int) -> int:
    """A set's place among the sets of its size, in the combinatorial number system."""
    rank, seen, cell = 0, 0, 0
    while boxes >> cell:
        if boxes >> cell & 1:
            seen += 1
            rank += _BINOMIAL[cell, seen]
        cell += 1
    return rank


@njit(cache=True)
def _adjacent(side: int, cell: int, move: int) -> int:
    row, column = cell // side + _OFFSETS[move][0], cell % side + _OFFSETS[move][1]
    return side * row + column if 0 <= row < side and 0 <= column < side else WALL
