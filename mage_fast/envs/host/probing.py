"""What can be learned of an environment by playing it without a model."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from mage_fast.base.terminal import say_aside
from mage_fast.base.waiting import Waiting, run_alone
from mage_fast.envs.host.failures import EnvFailure, EnvTimeout, FailureLog, Watch
from mage_fast.envs.host.instances import Instance, reset, with_rules
from mage_fast.envs.host.loading import EnvSpec
from mage_fast.envs.protocol import Step
from mage_fast.records import Task

_TRIES = 4  # a few tasks may be broken
_EPISODES = 64
_SLOW_EPISODES, _SLOW_TURNS = 4, 10  # for an environment that asks for workers


def _any_task(env: EnvSpec, seed: int) -> Task:
    if not env.population:
        return Task(seed, "train")
    return Task(seed, "train", list(env.population)[seed // 2 % len(env.population)], seed % 2)


def first_step(env: EnvSpec) -> Step:
    """Of any task that starts, with the rules in its `task`."""

    def start(seed: int, instance: Instance) -> Waiting[Step]:
        return (yield from with_rules((yield from reset(_any_task(env, seed), instance)), instance))

    for seed in range(_TRIES - 1):
        try:
            return run_alone(env.using(partial(start, seed)))
        except EnvTimeout as failure:
            say_aside(f"warning: {failure}, so another task is tried")
        except EnvFailure:
            pass
    return run_alone(env.using(partial(start, _TRIES - 1)))


def first_steps(env: EnvSpec) -> list[Step]:
    """Of each environment of a mixture, or of the one."""
    steps = []
    for name, part in env.parts.items():
        try:
            steps.append(first_step(part))
        except EnvFailure as failure:
            raise EnvFailure(f"in {name}, {failure}", failure.trace) from None
    return steps or [first_step(env)]


def knowing(env: EnvSpec, firsts: Sequence[Step]) -> EnvSpec:
    """With what its `first_steps` tell."""
    parts = {
        name: knowing(part, [first]) for (name, part), first in zip(env.parts.items(), firsts, strict=False)
    }
    return replace(env, parts=parts, lists_actions=all(first.legal_actions is not None for first in firsts))


def sample_text(env: EnvSpec, failures: FailureLog) -> Iterator[str]:
    """What it says under random play, whatever the number of workers. Trials will show any failure."""
    if env.parts:
        yield from (text for part in env.singly() for text in sample_text(part, failures))
        return
    episodes, watch = _SLOW_EPISODES if env.default_workers else _EPISODES, Watch(failures)
    texts: list[list[str]] = [[] for _ in range(episodes)]
    env.run(watch.over(env.using(partial(_listen, env, seed, texts[seed])), seed) for seed in range(episodes))
    for heard in texts:
        yield from heard


def _listen(env: EnvSpec, seed: int, heard: list[str], instance: Instance) -> Waiting[None]:
    rng = random.Random(seed)
    step = yield from reset(_any_task(env, seed), instance)
    heard.append((yield from instance.call("rules")))
    for _ in range(min(env.max_turns, _SLOW_TURNS) if env.default_workers else env.max_turns):
        heard += (step.text, step.hint, step.task, *(step.legal_actions or ()))
        if step.done or not step.legal_actions:
            break
        step = yield from instance.call("step", rng.choice(step.legal_actions))
    if env.has_expert_notes:
        heard.append((yield from instance.call("expert_note")))
