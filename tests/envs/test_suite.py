"""The hidden-rule games, against values worked out by hand."""

from itertools import product

import pytest

from mage_fast import doctor
from mage_fast.envs.host.finding import env_factory

# The best third episode without memory, and with it.
VALUES = {
    "bandit": (2, 4),  # two pulls find the 5 half the time; else it and one of 0, 1 and 2 are left
    "lock": (1 / 9, 2 / 3),  # it may take two failures in all: 6 of the 9 codes need no more
    "pennies": (1.75, 3),  # 1/2, 1/2, and then two habits are left, which agree half the time
    "drift": (1 / 4, 1),
    "password": (1 / 8, 1),
}
each_game = pytest.mark.parametrize("name", VALUES)


@each_game
@pytest.mark.parametrize("scale", [1, 0.001])
def test_the_best_values(name, scale):
    found = env_factory(name, {"scale": scale})().ceilings({}, 3)
    assert [found["memoryless"], found["optimal"]] == pytest.approx([scale * each for each in VALUES[name]])


def episodes_of(game, episode):
    """For each secret and sequence of moves: what was said, and the outcome."""
    for seed, moves in product(range(game.cases), product(game.moves, repeat=game.max_turns)):
        steps = [game.reset(seed, "train"), *(game.restart() for _ in range(episode))][-1:]
        while not steps[-1].done:
            steps.append(game.step(moves[len(steps) - 1]))
        seen = moves[: len(steps) - 1], tuple(step.text for step in steps)
        yield seen, (sum(step.reward for step in steps), steps[-1].success)


@each_game
@pytest.mark.parametrize("episode", [0, 1])
def test_an_outcome_tells_nothing_that_the_texts_do_not(name, episode):
    played = set(episodes_of(env_factory(name, {})(), episode))
    assert len(played) == len(dict(played))


def test_the_first_outcome_is_the_same_for_every_password():
    assert {outcome for _, outcome in episodes_of(env_factory("password", {})(), 0)} == {(0, False)}


def test_the_scale_changes_the_reward_alone():
    usual, scaled = (episodes_of(env_factory("bandit", {"scale": each})(), 0) for each in (1, 1000))
    assert [(seen, (1000 * reward, won)) for seen, (reward, won) in usual] == list(scaled)


def test_an_invalid_move_leaves_the_state():
    game = env_factory("lock", {})()
    game.reset(0, "train")
    steps = [game.step(move) for move in ("a", "z", " A")]
    assert [(step.valid, step.reward) for step in steps] == [(True, 0), (False, 0), (True, 1)]


@pytest.mark.slow
def test_the_doctor_passes_one(capsys):
    doctor.main(["--env", "pennies"])
    assert "same seed" in capsys.readouterr().out
