"""With a model as the opponent, each seat is shown what the player would be shown in its place."""

import random
from dataclasses import replace
from itertools import product

import pytest

from mage_fast import doctor
from mage_fast.envs.host.finding import env_factory
from mage_fast.envs.host.loading import load_env
from mage_fast.envs.kuhn import KuhnPoker
from mage_fast.envs.kuhn_rules import BET_CHANCE, DEALS, mixed_strategy
from places import ROOT

GAMES = ["kuhn", "tictactoe", "openspiel:connect_four", "openspiel:leduc_poker", "openspiel:pig(winscore=8)"]


def views(env, seed, seat, rng):
    """Of the player and of the opponent, under random moves."""
    seen, step = ([], []), env.reset(seed, "train", opponent="model", seat=seat)
    while not step.done:
        seen[step.for_opponent].append(replace(step, for_opponent=False))
        step = env.step(rng.choice(step.legal_actions) if rng.random() < 0.9 else "nonsense")
    return [*seen[0], step], [*seen[1], env.last_step_for_opponent()]


@pytest.mark.parametrize("name", GAMES)
def test_the_seats_are_alike(name):
    for seed in range(30):
        swapped = DEALS.index(DEALS[seed % 6][::-1]) if name == "kuhn" else seed
        first, second = views(env_factory(name, {})(), seed, 0, random.Random(seed))
        assert views(env_factory(name, {})(), swapped, 1, random.Random(seed)) == (second, first)
        assert first[-1].reward == -second[-1].reward


@pytest.mark.parametrize(("name", "bot"), [("kuhn", "aggressive"), ("tictactoe", "list-402681357")])
def test_a_model_that_moves_as_a_bot_cannot_be_told_from_it(name, bot):
    def bots_move(step):
        if name == "kuhn":
            return "PASS" if step.anchor in ("J:b", "J:pb") else "BET"
        return min(step.legal_actions, key="402681357".index)

    def seen(opponent, seed, seat):
        env, rng, steps = env_factory(name, {})(), random.Random(seed), []
        step = env.reset(seed, "train", opponent=opponent, seat=seat)
        while not step.done:
            steps += [step] * (not step.for_opponent)
            step = env.step(bots_move(step) if step.for_opponent else rng.choice(step.legal_actions))
        return [*steps, step]

    for seed, seat in product(range(24), (0, 1)):
        assert seen("model", seed, seat) == seen(bot, seed, seat)


def test_the_mixed_family_is_wide_and_holds_no_equilibrium():
    strategies = [mixed_strategy(seed) for seed in range(1000)]
    assert len(set(map(str, strategies))) > 900
    for line, card in (("p", 0), ("b", 1)):  # the second player's equilibrium is unique, and these are in it
        assert all(each[line][card] != BET_CHANCE["nash"][line][card] for each in strategies)
    game = KuhnPoker("mixed")
    assert (game.held_out, game.ceilings(game.population, 3)) == (("nash",), {})


@pytest.mark.parametrize("name", ["kuhn", f"{ROOT}/examples/nim.py:Nim"])
def test_the_doctor_tries_the_other_seat(name, capsys):
    doctor.main(["--env", name])
    assert "other seat     ok" in capsys.readouterr().out


class AlwaysNash(KuhnPoker):
    def __init__(self):
        super().__init__()
        self.population, self.held_out = {}, ()

    def reset(self, seed, split):
        return super().reset(seed, split)


class Reworded(KuhnPoker):
    max_turns = 3


def test_a_subclass_that_plays_otherwise_is_left_as_it_was():
    changed, reworded = (load_env(f"{__file__}:{name}", {}) for name in ("AlwaysNash", "Reworded"))
    assert (changed.seats_models, changed.population, reworded.seats_models) == (False, {}, True)
