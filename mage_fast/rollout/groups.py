"""Plays groups of trials, shared out over the ranks, and sums up how they went."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np
import torch

from mage_fast.base import ranks
from mage_fast.base.seeds import derive_seed
from mage_fast.base.working_folder import users_folder
from mage_fast.envs.host.failures import EnvFailure, FailureLog, Watch
from mage_fast.envs.host.loading import EnvSpec
from mage_fast.records import Asking, Episode, Faults, Returns, Sampling, StopReason, Task, Trial
from mage_fast.rollout.engine import MAX_LIVE_TRIALS, Engine, run_trials
from mage_fast.rollout.opponents import Opponent, TwoEngines
from mage_fast.rollout.schedule import Schedule

_FEW_TURNS = 6
_CAPPED = (
    "only {workers} of {trials} trials are sampled at once, as each needs a worker of its own: raise "
    "--env-workers, or set thread_safe = True in an environment whose instances can run in threads"
)
_NO_MOVE = (
    "an opponent model ran out of turns or context without a valid move, so a legal one was drawn for it: "
    "try --actions choice, or raise --max-reply-tokens or --max-context-tokens"
)
Place: TypeAlias = tuple[int, int, Task]  # a trial's group, its number there, and its task


@dataclass(frozen=True)
class Rollout:
    schedule: Schedule
    engine: Engine
    failures: FailureLog
    opponents: Mapping[str, Opponent] = field(default_factory=dict)  # the models in the population

    @torch.no_grad()  # an environment may run a model of its own
    def play(
        self,
        groups: Sequence[Sequence[Task]],  # a task for each trial
        occasion: int | str,  # the iteration, or the evaluation's name
        sampling: Sampling,
        on_trial_end: Callable[[], None] = lambda: None,
    ) -> list[Trial]:
        """Leaves out the trials whose environment failed."""
        seed, pool = partial(derive_seed, self.schedule.settings.seed, occasion), self.schedule.env.pool
        at_once = pool.capacity if pool else MAX_LIVE_TRIALS

        def play_batches(batches: Sequence[list[Place]]) -> list[list[Trial | EnvFailure]]:
            if at_once < min(count := sum(map(len, batches)), MAX_LIVE_TRIALS):
                self.failures.warn_once("capped", _CAPPED.format(workers=at_once, trials=count))
            watch, played = Watch(self.failures), dict[Place, Trial | EnvFailure]()
            # A cache that is handed back loses its graphs, so that is done last.
            with ExitStack() as borrowed:
                for opponent, places in self._by_model(list(chain.from_iterable(batches))):
                    trials = (
                        watch.over(self._trial(task, group, seed(group, trial)), task)
                        for group, trial, task in places
                    )
                    engine = self.engine
                    if opponent:
                        engine = TwoEngines(
                            engine, borrowed.enter_context(opponent.engine()), opponent.sampling
                        )
                    ended = run_trials(engine, trials, sampling, on_trial_end, at_once)
                    played |= dict(zip(places, ended, strict=True))
            return [[played[place] for place in batch] for batch in batches]

        outcomes = ranks.share_out(self._kept_together(groups), play_batches)
        return self.failures.survivors(list(chain.from_iterable(outcomes)))

    def _by_model(self, places: list[Place]) -> list[tuple[Opponent | None, list[Place]]]:
        """One model is met at a time, so a league of any size needs room for one. Bots go with the first."""
        met = list(
            dict.fromkeys(str(task.opponent) for *_, task in places if task.opponent in self.opponents)
        )
        if not met:
            return [(None, places)]
        turns: dict[str | None, list[Place]] = {name: [] for name in met}
        for place in places:
            turns.get(place[2].opponent, turns[met[0]]).append(place)
        return [(self.opponents[name], turns[name]) for name in met]

    def _trial(self, task: Task, group: int, seed: int) -> Asking[Trial]:
        if task.opponent is None or task.opponent not in self.opponents:
            return self.schedule.trial(task, group, seed)
        on_no_move = partial(self.failures.warn_once, "no move", _NO_MOVE)
        return self.opponents[task.opponent].trial(self.schedule, task, group, seed, on_no_move)

    def _kept_together(self, groups: Sequence[Sequence[Task]]) -> list[list[Place]]:
        """Nobody knows which group will be long, so each is spread over the ranks, trial by trial.

        But in a short game of choices a group's trials mostly repeat each other, which one rank does once.
        """
        places = [[(group, *each) for each in enumerate(tasks)] for group, tasks in enumerate(groups)]
        settings, count = self.schedule.settings, ranks.count()
        is_repetitive = not settings.samples_free_text and not self.schedule.memory.reflects
        is_even = len(groups) % count == 0 or len(groups) >= 4 * count
        if is_repetitive and is_even and settings.max_turns <= _FEW_TURNS and not self.schedule.env.pool:
            return places
        return [[place] for place in chain.from_iterable(places)]

    def joined_by(self, opponents: Mapping[str, Opponent]) -> "Rollout":
        if not opponents:
            return self
        wider = self.with_schedule(env=self.schedule.env.joined_by(opponents))
        return replace(wider, opponents={**self.opponents, **opponents})

    def moved_to(self, env: EnvSpec) -> "Rollout":
        return replace(self, schedule=self.schedule.moved_to(env))

    def with_schedule(self, **changes: Any) -> "Rollout":
        return replace(self, schedule=replace(self.schedule, **changes))

    def with_settings(self, **changes: Any) -> "Rollout":
        return self.with_schedule(settings=replace(self.schedule.settings, **changes))

    def ceilings(self, population: dict[str, float]) -> dict[str, float]:
        """The best values of the last episode. There are none if a trial that wins may never play it."""
        env, settings = self.schedule.env, self.schedule.settings
        if env.ceilings is None or settings.stop_on_success or population.keys() & self.opponents:
            return {}
        with users_folder():
            return {name: float(best) for name, best in env.ceilings(population, settings.episodes).items()}


def by_episode(trials: Sequence[Trial], episodes: int) -> list[list[Episode]]:
    return [[trial.episodes[n] for trial in trials if n < len(trial.episodes)] for n in range(episodes)]


def mean_returns(trials: Sequence[Trial], episodes: int) -> Returns:
    played = by_episode(trials, episodes)
    first_wins = [
        next((n for n, episode in enumerate(t.episodes) if episode.success), episodes) for t in trials
    ]
    return Returns(
        trials=len(trials),
        trials_by_episode=[len(reached) for reached in played],
        return_by_episode=[fmean([e.reward for e in reached]) if reached else None for reached in played],
        success_by_episode=[fmean([first <= n for first in first_wins]) for n in range(episodes)],
    )


def reward_deviation(trials: Sequence[Trial]) -> float:
    """Of all episodes. It is 0 if they are equal but for rounding."""
    rewards = np.array([episode.reward for trial in trials for episode in trial.episodes], dtype=float)
    return 0.0 if np.allclose(rewards, rewards[0], rtol=1e-9, atol=0) else float(rewards.std())


def by_env(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    """Empty but in a mixture."""
    names = sorted({trial.env for trial in trials if trial.env is not None})
    return {name: [trial for trial in trials if trial.env == name] for name in names}


def mean_info(trials: Sequence[Trial]) -> dict[str, float]:
    """Each name's mean is over the steps that gave it."""
    values: dict[str, list[float]] = {}
    for name, value in chain.from_iterable(trial.info for trial in trials):
        values.setdefault(name, []).append(value)
    return {name: fmean(values[name]) for name in sorted(values)}


def count_faults(trials: Sequence[Trial]) -> Faults:
    rows = [row for trial in trials for row in trial.rows if not row.by_expert]
    return Faults(
        invalid_rate=sum(not row.valid for row in rows) / max(len(rows), 1),
        truncated_rate=sum(row.stop_reason is not StopReason.STOP for row in rows) / max(len(rows), 1),
        overflowed_trials=sum(trial.episodes[-1].overflowed for trial in trials),
    )
