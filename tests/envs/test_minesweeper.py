import math
import random
from collections import Counter
from itertools import product

import numpy as np
import pytest

from mage_fast.envs.grid import numbered
from mage_fast.envs.minesweeper import MineSweeper

SETTINGS = [(6, 3), (6, 5), (10, 12), (3, 7), *product((3, 4), (1, 2, 3))]


def read(board):
    return {
        (row, column): symbol
        for row, line in enumerate(board.splitlines(), start=1)
        for column, symbol in enumerate(line.split(" "), start=1)
    }


def open_cells(step):
    return {cell for cell, symbol in read(step.anchor).items() if symbol != "?"}


def touching(cell, cells):
    return {other for other in cells if max(abs(cell[0] - other[0]), abs(cell[1] - other[1])) == 1}


def find_mines(env):
    """Tries each closed cell in an episode of its own, as a player could."""
    mines = set()
    for action in env.restart().legal_actions:
        mines |= {cell for cell, symbol in read(env.step(action).anchor).items() if symbol == "*"}
        env.restart()
    return frozenset(mines)


def cascade(first, mines, cells):
    opened = {first}
    while (
        more := {near for cell in opened if not touching(cell, mines) for near in touching(cell, cells)}
        - opened
    ):
        opened |= more
    return opened


@pytest.mark.parametrize(("size", "mine_count"), SETTINGS)
@pytest.mark.parametrize("split", ["train", "test"])
def test_a_task_starts_with_one_safe_reveal_and_is_not_yet_won(size, mine_count, split):
    env, cells = MineSweeper(size, mine_count), set(product(range(1, size + 1), repeat=2))
    for seed in range(15):
        step, mines = env.reset(seed, split), find_mines(env)
        opened = open_cells(step)
        assert step.text == f"Board:\n{numbered(step.anchor)}"
        assert set(read(step.anchor)) == cells
        assert len(mines) == mine_count
        assert opened < cells - mines
        assert any(cascade(cell, mines, cells) == opened for cell in opened)


def test_every_reveal_follows_the_rules():
    rewards = Counter()
    for seed in range(200):
        env, rng = MineSweeper(*SETTINGS[seed % len(SETTINGS)]), random.Random(seed)
        step, mines = env.reset(seed, "train"), find_mines(env)
        cells = set(read(step.anchor))
        while not step.done:
            before = open_cells(step)
            closed = sorted(cells - before)
            assert step.legal_actions == tuple(f"{row} {column}" for row, column in closed)
            row, column = cell = rng.choice(closed)
            step = env.step(f"{row} {column}")

            after = before | ({cell} if cell in mines else cascade(cell, mines, cells))
            shown = {cell: "*" if cell in mines else str(len(touching(cell, mines))) for cell in after}
            assert read(step.anchor) == dict.fromkeys(cells, "?") | shown
            assert step.text.endswith(numbered(step.anchor))
            lost, won = cell in mines, after == cells - mines
            assert step.reward == (-0.1 if lost else 10 if won else 2 if len(after - before) > 1 else 0.5)
            assert (step.done, step.success, step.valid) == (lost or won, won, True)
            rewards[step.reward] += 1
    assert min(rewards[reward] for reward in (-0.1, 0.5, 2, 10)) >= 5


@pytest.mark.parametrize("form", ["{},{}", "({}, {})", " {}  {}\n"])
def test_other_ways_to_write_a_cell(form):
    env = MineSweeper()
    for action in env.reset(0, "train").legal_actions:
        expected = env.step(action)
        env.restart()
        assert env.step(form.format(*action.split())) == expected
        env.restart()


def test_an_invalid_action_costs_one_and_changes_nothing():
    env = MineSweeper()
    before = env.reset(0, "test")
    already_open = [f"{row} {column}" for row, column in open_cells(before)]
    off_board = ["0 1", "1 0", "7 1", "1 7", "-1 1", "9" * 5000 + " 1"]
    unreadable = ["", "1", "11", "1 1 1", "a b", "1.0 1", "² ²"]
    for action in already_open + off_board + unreadable:
        after = env.step(action)
        assert (after.valid, after.done, after.reward) == (False, False, -1)
        assert (after.anchor, after.legal_actions) == (before.anchor, before.legal_actions)


@pytest.mark.parametrize(("size", "mine_count"), [(3, 1), (3, 2), (3, 7), (4, 1)])
def test_the_splits_divide_the_sets_of_mines_four_to_one(size, mine_count):
    env, layouts = MineSweeper(size, mine_count), {"train": set(), "test": set()}
    for split, seed in product(layouts, range(300)):
        env.reset(seed, split)
        layouts[split].add(find_mines(env))
    total = math.comb(size**2, mine_count)
    assert not layouts["train"] & layouts["test"]
    assert len(layouts["train"] | layouts["test"]) == total
    assert len(layouts["test"]) in (total // 5, total // 5 + 1)


def test_a_restart_keeps_mines_and_opening():
    env = MineSweeper()
    for seed in range(10):
        first, mines = env.reset(seed, "train"), find_mines(env)
        row, column = min(mines)
        assert env.step(f"{row} {column}").done
        assert env.restart() == first
        assert find_mines(env) == mines


def test_global_random_state_is_neither_read_nor_changed():
    def tasks(global_seed, seeds):
        random.seed(global_seed)
        np.random.seed(global_seed)
        env = MineSweeper()
        drawn = {seed: (env.reset(seed, "train"), find_mines(env)) for seed in seeds}
        assert random.random() == random.Random(global_seed).random()
        assert np.random.random() == np.random.RandomState(global_seed).random()
        return drawn

    seeds = [0, 1, -1, 2**70]
    assert tasks(1, seeds) == tasks(2, seeds[::-1])


def test_the_test_set_is_fixed():
    env = MineSweeper()
    env.reset(0, "test")
    assert find_mines(env) == {(2, 4), (4, 5), (6, 1)}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 2, "mines": 1}, "size must"),
        ({"size": 17}, "size must"),
        ({"mines": 0}, "mines must"),
        ({"size": 3, "mines": 8}, "mines must be from 1 to 7"),
    ],
    ids=str,
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        MineSweeper(**options)


@pytest.mark.parametrize(("size", "mines", "harder"), [(6, 3, [4, 5]), (3, 6, [7]), (3, 7, [])])
def test_variants_are_the_playable_mine_counts(size, mines, harder):
    assert MineSweeper(size, mines).variants == tuple({"mines": count} for count in harder)
    for count in harder:
        env = MineSweeper(size, count)
        env.reset(0, "test")
        assert len(find_mines(env)) == count
        assert f"{count} mines" in env.rules


def test_the_papers_boards_have_its_turn_limit_and_any_other_has_enough():
    assert [MineSweeper(6, mines).max_turns for mines in (3, 4, 5)] == [7, 7, 7]
    env = MineSweeper(8, 10)
    for seed in range(10):
        closed = 64 - len(open_cells(env.reset(seed, "test")))
        assert closed - 10 <= env.max_turns
