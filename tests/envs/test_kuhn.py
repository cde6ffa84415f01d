from collections import Counter
from fractions import Fraction
from itertools import product
from statistics import fmean

import pytest

from mage_fast.envs.host.loading import load_env
from mage_fast.envs.host.tasks import evaluation_tasks, training_tasks
from mage_fast.envs.kuhn import KuhnPoker
from mage_fast.envs.kuhn_ceilings import best_chips
from mage_fast.envs.kuhn_rules import BET_CHANCE, CARDS, DEALS, chips_won, is_over

BOTS = ("conservative", "aggressive", "intermediate")
LINES = ["pp", "bp", "bb", "pbp", "pbb"]


@pytest.fixture
def pyspiel():
    return pytest.importorskip("pyspiel")


def play_hand(env, first_step, actions):
    steps = [first_step]
    while not steps[-1].done:
        steps.append(env.step(actions[len(steps) - 1]))
    return steps


def test_payoffs_match_openspiel(pyspiel):
    for deal, line in product(DEALS, LINES):
        state = pyspiel.load_game("kuhn_poker").new_initial_state()
        for card in deal:
            state.apply_action(card)
        for played, move in enumerate(line, start=1):
            state.apply_action("pb".index(move))
            assert state.is_terminal() == is_over(line[:played])
        assert state.returns() == [chips_won(line, 0, *deal), chips_won(line, 1, *deal[::-1])]


def test_every_hand_against_the_bots_matches_openspiel(pyspiel):
    # By card: the move with no bet pending, then the move facing one.
    strategies = {"conservative": "pp pp bb", "aggressive": "bp bb bb", "intermediate": "pp bp bb"}
    env = KuhnPoker()
    for bot, seat, case, actions in product(BOTS, (0, 1), range(6), product(("PASS", "BET"), repeat=2)):
        state, ours = pyspiel.load_game("kuhn_poker").new_initial_state(), iter(actions)
        for card in DEALS[case][:: -1 if seat else 1]:
            state.apply_action(card)
        while not state.is_terminal():
            theirs = strategies[bot].split()[DEALS[case][1]][1 in state.history()[2:]]
            state.apply_action(int(next(ours) == "BET" if state.current_player() == seat else theirs == "b"))
        end = play_hand(env, env.reset(case, "train", bot, seat), actions)[-1]
        assert (end.reward, end.success) == (state.returns()[seat], state.returns()[seat] > 0)


def test_nash_is_an_equilibrium_worth_minus_one_eighteenth(pyspiel):
    game, chances = pyspiel.load_game("kuhn_poker"), BET_CHANCE["nash"]
    bets = {f"{card}{line}": float(chances[line][card]) for line in chances for card in range(3)}
    policy = pyspiel.TabularPolicy({state: [(0, 1 - bet), (1, bet)] for state, bet in bets.items()})
    assert pyspiel.exploitability(game, policy) == pytest.approx(0, abs=1e-12)
    assert pyspiel.expected_returns(game.new_initial_state(), policy, -1, True)[0] == pytest.approx(-1 / 18)


def test_nash_samples_its_moves():
    env = KuhnPoker()
    holds_jack = range(DEALS.index((1, 0)), 18_000, 6)
    assert fmean("bet" in env.reset(seed, "train", "nash", 1).text for seed in holds_jack) == pytest.approx(
        1 / 6, abs=0.02
    )


@pytest.mark.parametrize(
    ("redeal", "episodes", "chips"),
    [(False, 1, "1/9"), (True, 1, "1/9"), (False, 3, "7/18"), (True, 3, "157/648")],
)
def test_exact_ceilings(redeal, episodes, chips):
    assert best_chips(tuple((bot, 1) for bot in BOTS), redeal, episodes) == Fraction(chips)


def test_nothing_beats_nash_unless_the_cards_stay():
    assert best_chips((("nash", 1),), True, 3) == best_chips((("nash", 1),), False, 1) == 0
    assert best_chips((("nash", 1),), False, 3) > 0


def test_always_betting_loses_a_ninth_while_winning_most_often():
    spec = load_env("kuhn", {})
    env = KuhnPoker()
    ends = [
        play_hand(env, env.reset(task.seed, task.split, task.opponent, task.seat), ["BET"])[-1]
        for task in evaluation_tasks(spec, spec.population, 36)
    ]
    assert fmean(end.reward for end in ends) == pytest.approx(-1 / 9)
    assert fmean(end.success for end in ends) == pytest.approx(7 / 12)


def test_the_player_sees_only_its_card_the_moves_and_a_showdown():
    env, views = KuhnPoker(), {}
    for bot, seat, seed, actions in product(
        BET_CHANCE, (0, 1), range(60), product(("PASS", "BET"), repeat=2)
    ):
        steps = play_hand(env, env.reset(seed, "train", bot, seat), actions)
        card, other = DEALS[seed % 6]
        shown = CARDS[other] if env._line in ("pp", "bb", "pbb") else None
        assert views.setdefault((card, seat, env._line, shown), steps) == steps
        assert (CARDS[other] in " ".join(step.text for step in steps).replace(".", "").split()) == bool(shown)
        assert bot not in env.rules


@pytest.mark.parametrize(("redeal", "cards_seen"), [(False, 1), (True, 3)])
def test_a_restart_keeps_the_deal_unless_redealt(redeal, cards_seen):
    env = KuhnPoker(redeal=redeal)
    assert (
        len({env.reset(5, "train", "aggressive", 0).text, *(env.restart().text for _ in range(40))})
        == cards_seen
    )


def test_an_invalid_action_changes_nothing():
    env = KuhnPoker()
    before, after = env.reset(0, "train", "aggressive", 1), env.step("RAISE")
    assert (after.valid, after.done, after.reward, after.anchor) == (False, False, 0, before.anchor)
    assert env.step(" bet ").done


def test_tasks_cycle_evenly_through_the_36_cases():
    spec = load_env("kuhn", {})
    training = training_tasks(spec, 3, 1, 18) + training_tasks(spec, 3, 2, 18)
    for tasks, each in ((training, 1), (evaluation_tasks(spec, spec.population, 2016), 56)):
        cases = Counter((task.opponent, task.seat, task.seed % 6) for task in tasks)
        assert list(cases.values()) == [each] * 36


def test_opponents_come_in_their_weights():
    spec = load_env("kuhn", {"opponents": "conservative:0.3, aggressive:0.3, intermediate:0.4"})
    seen = Counter(task.opponent for task in training_tasks(spec, 0, 1, 120))
    assert seen == {"conservative": 36, "aggressive": 36, "intermediate": 48}
