import random
import time
from collections import Counter, deque

import numpy as np
import pytest

from mage_fast.envs.grid import numbered
from mage_fast.envs.sokoban import Sokoban, draw_level

OFFSETS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
SETTINGS = [
    {},
    {"boxes": 1},
    {"boxes": 3},
    {"size": 5, "boxes": 1, "min_moves": 1, "max_moves": 6},
    {"size": 6, "boxes": 1, "min_moves": 1, "max_moves": 6},
    {"size": 9, "boxes": 1, "min_moves": 10, "max_moves": 12},
]


def cells(board, symbols):
    return frozenset(
        (row, column)
        for row, line in enumerate(board.splitlines())
        for column, symbol in enumerate(line.split(" "))
        if symbol in symbols
    )


def position(board):
    (player,) = cells(board, "P+")
    return cells(board, "B*"), player


def moved(walls, boxes, player, move):
    down, right = OFFSETS[move]
    ahead, beyond = ((player[0] + far * down, player[1] + far * right) for far in (1, 2))
    if ahead in walls or (ahead in boxes and (beyond in walls or beyond in boxes)):
        return boxes, player
    return (boxes - {ahead} | {beyond} if ahead in boxes else boxes), ahead


def shortest_solution(board):
    """Its length or None, by a forward search that knows only the text."""
    walls, targets = cells(board, "#"), cells(board, "T*+")
    lengths = {position(board): 0}
    queue = deque(lengths)
    while queue:
        state = queue.popleft()
        if state[0] == targets:
            return lengths[state]
        for move in OFFSETS:
            if (following := moved(walls, *state, move)) not in lengths:
                lengths[following] = lengths[state] + 1
                queue.append(following)
    return None


def expert_game(env, seed, split="train"):
    steps, moves = [env.reset(seed, split)], []
    while not steps[-1].done:
        moves += env.expert_action().split()
        steps.append(env.step(env.expert_action()))
    return steps, moves


def test_every_move_follows_the_rules():
    seen = Counter()
    for seed in range(150):
        env, rng = Sokoban(boxes=1 + seed % 3, moves_per_turn=1), random.Random(seed)
        step = env.reset(seed, "train")
        walls, targets = cells(step.anchor, "#"), cells(step.anchor, "T*+")
        while not step.done:
            assert step.legal_actions == tuple(OFFSETS)
            move = rng.choice([env.expert_action(), rng.choice(step.legal_actions)])
            (boxes, player), step = position(step.anchor), env.step(move)
            new_boxes, new_player = position(step.anchor)
            assert (new_boxes, new_player) == moved(walls, boxes, player, move)
            assert (cells(step.anchor, "#"), cells(step.anchor, "T*+")) == (walls, targets)

            solved, stuck = new_boxes == targets, shortest_solution(step.anchor) is None
            placed = len(new_boxes & targets) - len(boxes & targets)
            assert step.reward == (10.9 if solved else {-1: -1.1, 0: -0.1, 1: 0.9}[placed])
            assert (step.done, step.success, step.valid) == (solved or stuck, solved, True)
            assert step.text.endswith(numbered(step.anchor))
            seen.update(solved=solved, stuck=stuck, off_target=placed < 0, blocked=new_player == player)
    assert min(seen.values()) >= 5


def test_a_turn_pays_each_move_and_stops_at_the_end():
    cut_short = Counter()
    for seed in range(200):
        by_turn, by_move, rng = Sokoban(), Sokoban(moves_per_turn=1), random.Random(seed)
        step = by_turn.reset(seed, "train")
        by_move.reset(seed, "train")
        while not step.done:
            moves = [*by_turn.expert_action().split()[: rng.randrange(4)], *rng.choices(list(OFFSETS), k=3)][
                :3
            ]
            step, singles = by_turn.step(" ".join(moves)), []
            while moves and not (singles and singles[-1].done):
                singles.append(by_move.step(moves.pop(0)))
            assert (step.text, step.done, step.success) == (
                singles[-1].text,
                singles[-1].done,
                singles[-1].success,
            )
            assert step.reward == pytest.approx(sum(single.reward for single in singles))
            assert str(step.reward) == f"{step.reward:.1f}"
        cut_short[step.success] += bool(moves)
    assert min(cut_short[True], cut_short[False]) >= 5


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_the_expert_takes_a_shortest_solution_within_the_bounds(options, split):
    env, options = Sokoban(**options), {"size": 6, "boxes": 2, "min_moves": 5, "max_moves": 21} | options
    for seed in range(40):
        steps, moves = expert_game(env, seed, split)
        assert steps[-1].success
        assert len(steps) - 1 <= env.max_turns
        assert (
            options["min_moves"] <= len(moves) == shortest_solution(steps[0].anchor) <= options["max_moves"]
        )
        assert sum(step.reward for step in steps) == pytest.approx(10 + options["boxes"] - len(moves) / 10)


def test_the_expert_recovers_from_a_detour():
    env = Sokoban(moves_per_turn=100)
    for seed in range(100):
        env.reset(seed, "train")
        step = env.step(" ".join(random.Random(seed).choices(list(OFFSETS), k=4)))
        if not step.done:
            assert len(env.expert_action().split()) == shortest_solution(step.anchor)
            assert env.step(env.expert_action()).success


@pytest.mark.parametrize("size", [5, 6, 9])
def test_a_board_is_a_walled_room_with_inner_walls(size):
    border = {(row, column) for row in range(size) for column in range(size) if {row, column} & {0, size - 1}}
    for seed in range(30):
        step = Sokoban(size=size).reset(seed, "train")
        assert step.text == f"Board:\n{numbered(step.anchor)}"
        assert [len(line) for line in step.anchor.splitlines()] == [2 * size - 1] * size
        assert cells(step.anchor, "#") > border
        assert [len(cells(step.anchor, symbols)) for symbols in ("B", "T+", "*")] == [2, 2, 0]


@pytest.mark.parametrize("action", ["UP Left", "up,left", " up,  left\n"])
def test_case_and_separators_do_not_matter(action):
    env = Sokoban()
    env.reset(0, "train")
    expected = env.step("up left")
    env.restart()
    assert expected.valid
    assert env.step(action) == expected


@pytest.mark.parametrize("action", ["", ",", "u", "upleft", "down jump", "down up down up", "²"])
def test_an_invalid_action_changes_nothing(action):
    env = Sokoban()
    for seed in range(5):
        before, after = env.reset(seed, "train"), env.step(action)
        assert (after.valid, after.done, after.reward, after.anchor) == (False, False, -0.1, before.anchor)


def test_turns_and_rules_follow_moves_per_turn():
    default, choice = Sokoban(), Sokoban(**Sokoban.choice_options)
    assert (default.max_turns, choice.max_turns, Sokoban(moves_per_turn=4).max_turns) == (7, 21, 6)
    assert "1 to 3 moves" in default.rules
    assert "one move" in choice.rules
    assert choice.reset(0, "test") == default.reset(0, "test")
    assert not choice.step("up down").valid


@pytest.mark.parametrize("options", [SETTINGS[0], SETTINGS[3]], ids=str)
def test_the_splits_share_no_room_with_its_targets(options):
    env = Sokoban(**options)

    def rooms(split):
        boards = (env.reset(seed, split).anchor for seed in range(2000))
        return {(cells(board, "#"), cells(board, "T*+")) for board in boards}

    train, test = rooms("train"), rooms("test")
    assert min(len(train), len(test)) > 50
    assert not train & test


def test_a_restart_keeps_the_level_and_instances_do_not_share_play():
    env, other = Sokoban(), Sokoban()
    other.reset(3, "train")
    steps, moves = expert_game(env, 3)
    assert other.step(" ".join(moves[:3])) == steps[1]
    assert env.restart() == steps[0]
    assert env.step(env.expert_action()) == steps[1]


def test_global_random_state_is_neither_read_nor_changed():
    def play(global_seed, seeds):
        random.seed(global_seed)
        np.random.seed(global_seed)
        draw_level.cache_clear()
        games = {seed: expert_game(Sokoban(), seed) for seed in seeds}
        assert random.random() == random.Random(global_seed).random()
        assert np.random.random() == np.random.RandomState(global_seed).random()
        return games

    seeds = [0, 1, -1, 2**70]
    assert play(1, seeds) == play(2, seeds[::-1])


def test_the_test_set_is_fixed():
    assert Sokoban().reset(0, "test").anchor.splitlines() == [
        "# # # # # #",
        "# # . . . #",
        "# . . . T #",
        "# . B B T #",
        "# # . . P #",
        "# # # # # #",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 4}, "size must"),
        ({"size": 10}, "size must"),
        ({"boxes": 0}, "boxes must"),
        ({"boxes": 8}, "boxes must"),
        ({"min_moves": 0}, "min_moves must"),
        ({"min_moves": 22}, "min_moves must"),
        ({"moves_per_turn": 0}, "moves_per_turn must"),
        ({"size": 9, "boxes": 3}, "the solver holds"),
        ({"min_moves": 1, "max_moves": 1}, "too rare"),
        ({"size": 8, "boxes": 3, "min_moves": 300, "max_moves": 400}, "too rare"),
        ({"min_moves": 10**30, "max_moves": 10**30}, "too rare"),
    ],
    ids=str,
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        Sokoban(**options)


@pytest.mark.parametrize(
    ("options", "box_counts"),
    [
        ({}, [1, 3]),
        ({"boxes": 1}, [2]),
        ({"size": 9}, [1]),
        ({"boxes": 1, "min_moves": 1, "max_moves": 1}, []),
    ],
    ids=str,
)
def test_variants_are_the_playable_box_counts(options, box_counts):
    variants = Sokoban(**options).variants
    assert variants == tuple({"boxes": count} for count in box_counts)
    for variant in variants:
        assert expert_game(Sokoban(**options | variant), 0, "test")[0][-1].success


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_thousand_levels_take_under_ten_seconds(split):
    env = Sokoban()  # compiles the search
    draw_level.cache_clear()
    started = time.perf_counter()
    boards = {env.reset(seed, split).anchor for seed in range(1000)}
    assert time.perf_counter() - started < 10
    assert len(boards) > 950
