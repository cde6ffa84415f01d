import json
from dataclasses import replace
from itertools import groupby
from statistics import stdev

import pytest

from mage_fast.algorithms.registry import method_named
from mage_fast.algorithms.reinforcement import assign_credit, credit_of
from mage_fast.records import Episode, Task, Trial
from mage_fast.settings.resolved import CreditSettings
from places import DATA
from resolving import part, row_with

# Recorded from the functions of the MAGE and LaMer authors.
CASES = [json.loads(line) for line in (DATA / "credit.jsonl").read_text().splitlines()]


def row(reward=0.0, kind="play", anchor="s", penalty=0.0):
    return row_with(kind=kind, anchor=anchor, reward=reward, penalty=penalty)


def episode(*rows, overflowed=False):
    return Episode(rows, sum(row.reward for row in rows), False, not overflowed, overflowed)


def trial(*episodes, group=0):
    return Trial(group, Task(0, "train"), episodes)


def credit(*trials, backend="native", algo="mage", **given):
    method = method_named(algo)
    rules = credit_of(method, part(CreditSettings, algo=algo, **{"reward_scale": 1.0} | given), backend)
    return assign_credit(trials, lambda _: rules, method.advantages)


@pytest.mark.parametrize(
    "case", CASES, ids=lambda c: f"{c['algo']}-{c['episode_gamma']}-{c['divide_by_std']}"
)
def test_returns_and_advantages_match_the_authors(case, backend):
    trials = []
    for recorded in case["trials"]:
        by_episode = groupby(recorded["rows"], key=lambda r: r["episode"])
        episodes = [
            episode(*(row(r["reward"], r["kind"], r["anchor"], r["penalty"]) for r in rows))
            for _, rows in by_episode
        ]
        trials.append(trial(*episodes, group=recorded["group"]))
    expected = [r for recorded in case["trials"] for r in recorded["rows"]]

    actual = credit(
        *trials, backend=backend, **{key: value for key, value in case.items() if key != "trials"}
    )
    assert [r.discounted_return for r in actual] == pytest.approx([r["return"] for r in expected], abs=1e-6)
    assert [r.advantage for r in actual] == pytest.approx([r["advantage"] for r in expected], abs=1e-5)


def test_undiscounted_mage_returns_the_final_episodes_reward():
    played = trial(episode(row(1), row(2)), episode(row(-7)), episode(row(4)))
    assert credit(played, step_gamma=1.0, episode_gamma=1.0, reward_scale=5.0)[0].discounted_return == 20


def test_an_easy_opponent_does_not_lift_its_group():
    hard = [trial(episode(row(reward))) for reward in (-2, -1)]
    easy = [trial(episode(row(reward)), group=1) for reward in (1, 2)]
    assert [r.advantage for r in credit(hard[0], *easy, hard[1])] == [-1, -1, 1, 1]


def test_the_reward_scale_leaves_penalties_alone():
    rows = credit(trial(episode(row(penalty=0.5))), trial(episode(row())), reward_scale=5.0)
    assert [r.advantage for r in rows] == [-0.25, 0.25]


@pytest.mark.parametrize(("first", "expected"), [(-2, -2), (2, 2 - 0.6 * 2)])
@pytest.mark.parametrize("cut_rows", [(), (row(kind="reflect"),), (row(),)])
def test_an_overflow_can_lose_but_never_gains(first, expected, cut_rows):
    rows = credit(trial(episode(row(first)), episode(*cut_rows, overflowed=True)))
    assert rows[0].discounted_return == pytest.approx(expected)
    assert [r.discounted_return for r in rows[1:]] == [min(-first, 0)] * len(cut_rows)


@pytest.mark.parametrize(("rewards", "expected"), [((-1,), -1 - 0.6 - 0.36), ((2,), 0), ((3, -1), 0)])
def test_under_lamer_an_overflow_keeps_no_gain_and_escapes_no_loss(rewards, expected):
    cut = trial(episode(*map(row, rewards), overflowed=True))
    assert credit(cut, algo="lamer", step_gamma=1.0)[0].discounted_return == pytest.approx(expected)


def advantages_of(*trials, **settings):
    return [credited.advantage for credited in credit(*trials, **settings)]


# One group. Totals 3, 1 and -1; state "a" comes up in all three, and "b" in two.
ATTEMPTS = (
    trial(episode(row(1, anchor="a"), row(2, anchor="b"))),
    trial(episode(row(0, anchor="a"), row(1, anchor="b"))),
    trial(episode(row(-1, anchor="a"))),
)


def test_gigpo_adds_the_anchors_term_to_the_groups(backend):
    by_group = [3 - 1.4, 3 - 1.4, 1 - 1.4, 1 - 1.4, -1 - 1.4]  # the mean is over the five rows
    by_anchor = [2 - 0.5, 2 - 1.5, 0.5 - 0.5, 1 - 1.5, -1 - 0.5]
    assert advantages_of(*ATTEMPTS, algo="gigpo", step_gamma=0.5, backend=backend) == pytest.approx(
        [a + b for a, b in zip(by_group, by_anchor, strict=True)]
    )


def test_grpo_is_the_groups_term_over_its_deviation(backend):
    scores = [3, 3, 1, 1, -1]
    expected = [(score - 1.4) / (stdev(scores) + 1e-6) for score in scores]
    assert advantages_of(*ATTEMPTS, algo="grpo", backend=backend) == pytest.approx(expected)
    assert advantages_of(*ATTEMPTS, algo="grpo", divide_by_std=False)[0] == pytest.approx(1.6)


def test_rloo_leaves_out_a_trial_not_a_row(backend):
    other_group = [trial(episode(row(value)), group=1) for value in (100, 104)]
    assert advantages_of(*ATTEMPTS, *other_group, algo="rloo", backend=backend) == pytest.approx(
        [3 - 0, 3 - 0, 1 - 1, 1 - 1, -1 - 2, -4, 4]
    )


def test_rloo_charges_a_penalty_to_its_own_row():
    clumsy, clean = trial(episode(row(penalty=0.5), row(2))), trial(episode(row(2)))
    assert advantages_of(clumsy, clean, algo="rloo") == pytest.approx([-0.5, 0, 0.25])


@pytest.mark.parametrize("algo", ["gigpo", "grpo", "rloo"])
def test_equal_trials_give_a_baseline_exactly_nothing(algo, backend):
    same = [trial(episode(row(0.35, penalty=0.5, anchor="a"), row(0.1, penalty=0.5, anchor="b")))] * 7
    assert set(advantages_of(*same, algo=algo, backend=backend)) == {0}


def test_a_baseline_given_several_episodes_passes_no_credit_between_them():
    played = trial(episode(row(1)), episode(row(10)))
    assert [r.discounted_return for r in credit(played, algo="gigpo", episodes=2)] == [1, 10]
    assert [r.discounted_return for r in credit(played, algo="lamer", episode_gamma=0.0)] == [1, 10]
    assert [r.discounted_return for r in credit(played, algo="lamer")] == [7, 10]


def test_anchors_are_pooled_across_episodes_or_kept_apart():
    twins = [trial(episode(row(0)), episode(replace(row(4), episode=1)))] * 2
    settings = {"algo": "lamer", "episode_gamma": 0.0}
    assert advantages_of(*twins, **settings) == [-4, 4, -4, 4]
    assert advantages_of(*twins, **settings, anchors="episode") == [-2, 2, -2, 2]
