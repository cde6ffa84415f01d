"""Plays the fixed test tasks: as trained, against what was held out, and with the memory withheld."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, TypeAlias

from mage_fast.envs.host.failures import MostTrialsFailed
from mage_fast.envs.host.loading import EnvSpec
from mage_fast.envs.host.tasks import evaluation_tasks, validation_tasks
from mage_fast.evaluation.statistics import diversity, paired_gain, summarise
from mage_fast.records import Sampling, Trial
from mage_fast.rollout.groups import Rollout
from mage_fast.rollout.schedule import Withheld
from mage_fast.settings.config import FORMAT
from mage_fast.settings.resolved import EvaluationSettings

_MAIN = "evaluation"
_DIVERSITY_SAMPLES = 8  # of each task
Part: TypeAlias = dict[str, Any]
Phase: TypeAlias = Callable[[str, int], Callable[[], None]]  # (name, trials) -> what to call after each


def evaluate(
    rollout: Rollout, settings: EvaluationSettings, phase: Phase, warn: Callable[[str], None]
) -> dict[str, Any]:
    """Returns the content of eval.json."""
    rollout, test = rollout.with_settings(episodes=settings.eval_episodes), _Test(settings, phase)
    env, failed_before = rollout.schedule.env, rollout.failures.count

    def surviving(parts: Mapping[str, Callable[[], Part]]) -> dict[str, Part]:
        """One part that mostly fails does not cost the others."""
        results = {}
        for name, play in parts.items():
            try:
                results[name] = play()
            except MostTrialsFailed as failure:
                warn(f"the evaluation lacks its part for {name}, as {failure}\n{failure.trace}".rstrip())
        return results

    trials = test.play(rollout, _MAIN, env.population)
    by_opponent = {name: [trial for trial in trials if trial.opponent == name] for name in env.population}
    held_out = {
        name: partial(test.part, rollout, f"{_MAIN} against {name}", {name: 1.0}) for name in env.held_out
    }
    variants = {
        name: partial(test.variant, rollout, variant, f"{_MAIN} with {name}")
        for name, variant in env.variants.items()
    }
    controls = {str(kind): partial(test.control, rollout, trials, kind) for kind in _withheld(rollout)}
    may_vary = settings.eval_temperature > 0 or rollout.schedule.settings.revision < 3
    spread = {"diversity": partial(test.diversity, rollout)} if may_vary else {}
    return {
        "format": FORMAT,
        **_describe(rollout, trials, env.population),
        "by_opponent": {
            name: _describe(rollout, some, {name: 1.0}) for name, some in by_opponent.items() if some
        },
        "held_out": surviving(held_out),
        "variants": surviving(variants),
        "without": surviving(controls),
        "diversity": surviving(spread).get("diversity"),
        "failed_trials": rollout.failures.count - failed_before,
        "caveat": env.caveat,
    }


def validate(rollout: Rollout, settings: EvaluationSettings, phase: Phase) -> Part:
    """A line of evals.jsonl, but for its iteration. Its tasks and draws are the same every time."""
    rollout, env = rollout.with_settings(episodes=settings.eval_episodes), rollout.schedule.env
    groups = [[task] for task in validation_tasks(env, settings.eval_trials)]
    trials = rollout.play(groups, "validation", _sampling(settings), phase("validation", len(groups)))
    return {
        "score": fmean(trial.episodes[-1].reward for trial in trials),
        **_describe(rollout, trials, env.population),
        "failed_trials": len(groups) - len(trials),
    }


def _sampling(settings: EvaluationSettings) -> Sampling:
    return Sampling(settings.eval_temperature, settings.eval_top_p, settings.eval_top_k)


class _Test:
    """The test tasks, and how they are sampled."""

    def __init__(self, settings: EvaluationSettings, phase: Phase) -> None:
        self._settings, self._count, self._phase = settings, settings.eval_trials, phase
        self._sampling = _sampling(settings)

    def play(self, rollout: Rollout, name: str, population: dict[str, float]) -> list[Trial]:
        tasks, withheld = (
            evaluation_tasks(rollout.schedule.env, population, self._count),
            rollout.schedule.withheld,
        )
        on_trial_end = self._phase(f"{name} without {withheld}" if withheld else name, len(tasks))
        return rollout.play([[task] for task in tasks], name, self._sampling, on_trial_end)

    def part(self, rollout: Rollout, name: str, population: dict[str, float]) -> Part:
        return _describe(rollout, self.play(rollout, name, population), population)

    def variant(self, rollout: Rollout, variant: EnvSpec, name: str) -> Part:
        """An evaluation that plays each of its environment's cases once does so with the variant's too."""
        env = rollout.schedule.env
        is_census = self._count == env.cases > 1 and not env.population
        test = _Test(replace(self._settings, eval_trials=variant.cases), self._phase) if is_census else self
        return test.part(_moved_to(variant, rollout), name, variant.population)

    def control(self, rollout: Rollout, trials: Sequence[Trial], withheld: Withheld) -> Part:
        """The same tasks and seeds again, so that a trial and its control part only where memory begins."""
        population = rollout.schedule.env.population
        played = self.play(rollout.with_schedule(withheld=withheld), _MAIN, population)
        return _describe(rollout, played, population) | paired_gain(trials, played)

    def diversity(self, rollout: Rollout) -> Part:
        env, count = rollout.schedule.env, max(self._count // _DIVERSITY_SAMPLES, 1)
        groups = [[task] * _DIVERSITY_SAMPLES for task in evaluation_tasks(env, env.population, count)]
        on_trial_end = self._phase("diversity", count * _DIVERSITY_SAMPLES)
        return diversity(
            rollout.with_settings(episodes=1).play(groups, "diversity", self._sampling, on_trial_end)
        )


def _moved_to(variant: EnvSpec, rollout: Rollout) -> Rollout:
    """A run that kept its environment's turn limit gets the variant's."""
    turns = rollout.schedule.settings.max_turns
    turns = variant.max_turns if turns == rollout.schedule.env.max_turns else turns
    return rollout.with_schedule(env=variant).with_settings(max_turns=turns)


def _describe(rollout: Rollout, trials: Sequence[Trial], population: dict[str, float]) -> Part:
    episodes = rollout.schedule.settings.episodes
    by_seat = {seat: [trial for trial in trials if trial.seat == seat] for seat in (0, 1)}
    return {
        **summarise(trials, episodes),
        "by_seat": {str(seat): summarise(some, episodes) for seat, some in by_seat.items() if some},
        "ceilings": rollout.ceilings(population),
    }


def _withheld(rollout: Rollout) -> tuple[Withheld, ...]:
    memory = rollout.schedule.memory
    if memory.is_empty or rollout.schedule.settings.episodes == 1:
        return ()
    return ("memory", "notes") if memory.reflects else ("memory",)
