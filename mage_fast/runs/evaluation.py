"""Plays the fixed test tasks: as trained, against what was held out, and with the memory withheld."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from mage_fast.envs.failures import MostTrialsFailed
from mage_fast.envs.loading import EnvSpec
from mage_fast.runs.agent import Agent
from mage_fast.runs.display import Display
from mage_fast.runs.summary import diversity, paired_gain, summarise_with_intervals
from mage_fast.sampler.requests import Sampling
from mage_fast.settings.config import FORMAT
from mage_fast.trials.play import Withheld
from mage_fast.trials.records import Trial
from mage_fast.trials.tasks import evaluation_tasks

_MAIN = "evaluation"
_DIVERSITY_SAMPLES = 8  # of each task
Part: TypeAlias = dict[str, Any]


def evaluate(agent: Agent, display: Display) -> dict[str, Any]:
    """Returns the content of eval.json."""
    agent = replace(agent, config=replace(agent.config, episodes=agent.config.eval_episodes))
    env, failed_before = agent.env, agent.failures.count

    def line(player: Agent, name: str, population: dict[str, float]) -> Part:
        return _describe(player, _play(player, display, name, population), population)

    def surviving(parts: Mapping[str, Callable[[], Part]]) -> dict[str, Part]:
        """One part that mostly fails does not cost the others."""
        results = {}
        for name, play in parts.items():
            try:
                results[name] = play()
            except MostTrialsFailed as failure:
                display.warn_once(
                    f"the evaluation lacks its part for {name}, as {failure}\n{failure.trace}".rstrip()
                )
        return results

    with display.progress():
        trials = _play(agent, display, _MAIN, env.population)
        by_opponent = {name: [t for t in trials if t.task.opponent == name] for name in env.population}
        held_out = {name: (agent, f"{_MAIN} against {name}", {name: 1.0}) for name in env.held_out}
        variants = {
            name: (_moved_to(variant, agent), f"{_MAIN} with {name}", variant.population)
            for name, variant in env.variants.items()
        }
        controls = {str(kind): partial(_control, agent, display, trials, kind) for kind in _withheld(agent)}
        return {
            "format": FORMAT,
            **_describe(agent, trials, env.population),
            "by_opponent": {
                name: _describe(agent, some, {name: 1.0}) for name, some in by_opponent.items() if some
            },
            "held_out": surviving({name: partial(line, *part) for name, part in held_out.items()}),
            "variants": surviving({name: partial(line, *part) for name, part in variants.items()}),
            "without": surviving(controls),
            "diversity": surviving({"diversity": partial(_diversity, agent, display)}).get("diversity"),
            "failed_trials": agent.failures.count - failed_before,
            "caveat": env.caveat,
        }


def _moved_to(variant: EnvSpec, agent: Agent) -> Agent:
    """A run that kept its environment's turn limit gets the variant's."""
    turns = variant.max_turns if agent.config.max_turns == agent.env.max_turns else agent.config.max_turns
    return replace(agent, env=variant, config=replace(agent.config, max_turns=turns))


def _play(
    agent: Agent, display: Display, name: str, population: dict[str, float], withheld: Withheld = None
) -> list[Trial]:
    tasks = evaluation_tasks(agent.env, population, agent.config.eval_trials)
    on_trial_end = display.phase(f"{name} without {withheld}" if withheld else name, len(tasks))
    return agent.play([[task] for task in tasks], name, _sampling(agent), on_trial_end, withheld)


def _describe(agent: Agent, trials: Sequence[Trial], population: dict[str, float]) -> dict[str, Any]:
    episodes = agent.config.episodes
    by_seat = {seat: [trial for trial in trials if trial.task.seat == seat] for seat in (0, 1)}
    return {
        **summarise_with_intervals(trials, episodes),
        "by_seat": {
            str(seat): summarise_with_intervals(some, episodes) for seat, some in by_seat.items() if some
        },
        "ceilings": agent.ceilings(population),
    }


def _withheld(agent: Agent) -> tuple[Withheld, ...]:
    if agent.config.memory == "none" or agent.config.episodes == 1:
        return ()
    return ("memory", "notes") if agent.config.reflects else ("memory",)


def _control(agent: Agent, display: Display, trials: Sequence[Trial], withheld: Withheld) -> Part:
    """The same tasks and seeds again, so that a trial and its control part only where memory begins."""
    played = _play(agent, display, _MAIN, agent.env.population, withheld)
    return _describe(agent, played, agent.env.population) | paired_gain(trials, played)


def _diversity(agent: Agent, display: Display) -> dict[str, Any]:
    count = max(agent.config.eval_trials // _DIVERSITY_SAMPLES, 1)
    groups = [
        [task] * _DIVERSITY_SAMPLES for task in evaluation_tasks(agent.env, agent.env.population, count)
    ]
    first_attempts = replace(agent, config=replace(agent.config, episodes=1))
    on_trial_end = display.phase("diversity", count * _DIVERSITY_SAMPLES)
    return diversity(first_attempts.play(groups, "diversity", _sampling(agent), on_trial_end))


def _sampling(agent: Agent) -> Sampling:
    return Sampling(agent.config.eval_temperature, agent.config.eval_top_p, agent.config.eval_top_k)
