"""Plays the fixed test tasks: against the training population, and against each held-out opponent."""

from collections.abc import Sequence
from typing import Any

from mage_fast.runs.agent import Agent
from mage_fast.runs.display import Display
from mage_fast.runs.summary import summarise_with_intervals
from mage_fast.sampler.requests import Sampling
from mage_fast.settings.config import FORMAT
from mage_fast.trials.records import Trial
from mage_fast.trials.tasks import evaluation_tasks


def evaluate(agent: Agent, display: Display) -> dict[str, Any]:
    """Returns the content of eval.json."""
    config, env = agent.config, agent.env
    sampling = Sampling(config.eval_temperature, config.eval_top_p, config.eval_top_k)

    def play(name: str, population: dict[str, float]) -> list[Trial]:
        tasks = evaluation_tasks(env, population, config.eval_trials)
        return agent.play(tasks, 1, name, sampling, display.phase(name, len(tasks)))

    def describe(trials: Sequence[Trial], population: dict[str, float]) -> dict[str, Any]:
        by_seat = {seat: [trial for trial in trials if trial.task.seat == seat] for seat in (0, 1)}
        # The ceilings are for the last episode, which a trial that stops at a win may never play.
        ceilings = None if config.stop_on_success else env.ceilings
        return {
            **summarise_with_intervals(trials, config.episodes),
            "by_seat": {
                str(seat): summarise_with_intervals(some, config.episodes)
                for seat, some in by_seat.items()
                if some
            },
            "ceilings": ceilings(population, config.episodes) if ceilings else {},
        }

    with display.progress():
        trials = play("evaluation", env.population)
        held_out = {name: play(f"evaluation against {name}", {name: 1.0}) for name in env.held_out}
    by_opponent = {
        name: [trial for trial in trials if trial.task.opponent == name] for name in env.population
    }
    return {
        "format": FORMAT,
        **describe(trials, env.population),
        "by_opponent": {name: describe(some, {name: 1.0}) for name, some in by_opponent.items() if some},
        "held_out": {name: describe(some, {name: 1.0}) for name, some in held_out.items()},
    }
