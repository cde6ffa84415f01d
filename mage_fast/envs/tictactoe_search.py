"""Tic-tac-toe's search. A position is two 9-bit masks: the player to move, and the other."""

import functools
import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

FULL = 0o777
_LINES = (0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124)
HAS_LINE = np.array([any(marks & line == line for line in _LINES) for marks in range(FULL + 1)])
EXPLORATION = 1.4
_UNSOLVED = 2  # a solved node holds -1, 0 or 1, for the player who moved into it


def free_cells(mover: int, other: int) -> list[int]:
    return [cell for cell in range(9) if not (mover | other) >> cell & 1]


@functools.cache
def move_value(mover: int, other: int, cell: int) -> int:
    """-1, 0 or 1 for the mover, with perfect play after this move."""
    mover |= 1 << cell
    if HAS_LINE[mover]:
        return 1
    return -max((move_value(other, mover, reply) for reply in free_cells(mover, other)), default=0)


@njit(cache=True)
def mcts_move(mover: int, other: int, simulations: int, seed: int) -> int:
    """UCT with one random playout per leaf; solved nodes are backed up."""
    np.random.seed(seed)  # numba's own generator: numpy's and Python's are untouched
    size = 1 + 9 * simulations
    cell, first_child, end_child = np.zeros((3, size), np.int64)
    visits, total = np.zeros((2, size))
    solved = np.full(size, _UNSOLVED)
    path, nodes = np.zeros(10, np.int64), 1
    for _ in range(simulations):
        node, depth, to_move, moved = 0, 0, mover, other
        while visits[node] > 0 and solved[node] == _UNSOLVED:
            if end_child[node] == 0:
                first_child[node] = nodes
                for free in _shuffled_free_cells(to_move | moved):
                    cell[nodes] = free
                    nodes += 1
                end_child[node] = nodes
            node = _most_promising(first_child[node], end_child[node], visits[node], visits, total, solved)
            to_move, moved = moved, to_move | 1 << cell[node]
            depth += 1
            path[depth] = node
            if HAS_LINE[moved] or to_move | moved == FULL:
                solved[node] = 1 if HAS_LINE[moved] else 0

        value = solved[node] if solved[node] != _UNSOLVED else -_playout(to_move, moved)
        for node in path[depth::-1]:
            visits[node] += 1
            total[node] += value
            value = -value
            replies = solved[first_child[node] : end_child[node]]
            if len(replies) and (1 in replies or _UNSOLVED not in replies):
                solved[node] = -1 if 1 in replies else -replies.max()
        if solved[0] != _UNSOLVED:
            break

    # A proven win first and a proven loss last; otherwise the most visited.
    best, best_rank = 0, (-2, 0.0, 0.0)
    for child in range(first_child[0], end_child[0]):
        rank = (0 if solved[child] == _UNSOLVED else solved[child], visits[child], total[child])
        if rank > best_rank:
            best, best_rank = child, rank
    return cell[best]


@njit(cache=True)
def _most_promising(
    first: int, end: int, tries: float, visits: NDArray, total: NDArray, solved: NDArray
) -> int:
    best, best_bound = first, -math.inf
    for child in range(first, end):
        if visits[child] == 0:
            return child
        bound = float(solved[child])
        if solved[child] == _UNSOLVED:
            bound = total[child] / visits[child] + EXPLORATION * math.sqrt(math.log(tries) / visits[child])
        if bound > best_bound:
            best, best_bound = child, bound
    return best


@njit(cache=True)
def _playout(to_move: int, moved: int) -> int:
    """The result of random play, for the player to move."""
    sign = 1
    for cell in _shuffled_free_cells(to_move | moved):
        to_move, moved = moved, to_move | 1 << cell
        if HAS_LINE[moved]:
            return sign
        sign = -sign
    return 0


@njit(cache=True)
def _shuffled_free_cells(taken: int) -> NDArray:
    cells, count = np.empty(9, np.int64), 0
    for cell in range(9):
        if not taken >> cell & 1:
            place = np.random.randint(count + 1)
            cells[count], cells[place] = cells[place], cell
            count += 1
    return cells[:count]
