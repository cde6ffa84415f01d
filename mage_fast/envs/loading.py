"""From `--env` and its options to a source of environments."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mage_fast.envs.checks import check_env, check_step
from mage_fast.envs.finding import env_factory
from mage_fast.envs.population import whole_shares
from mage_fast.envs.protocol import Env, Split, Step
from mage_fast.errors import UsageError, first_line


@dataclass(frozen=True)
class Task:
    seed: int
    split: Split
    opponent: str | None = None  # None, like the seat, in a game for one
    seat: int | None = None

    def start(self, env: Any) -> Step:
        if self.opponent is None:
            return check_step(env.reset(self.seed, self.split))
        return check_step(env.reset(self.seed, self.split, opponent=self.opponent, seat=self.seat))


@dataclass(frozen=True)
class EnvSpec:
    """An environment's factory, with its optional attributes filled in."""

    make: Callable[[], Env]
    max_turns: int
    reward_scale: float
    timeout_reward: float
    cases: int  # `seed % cases` picks among this many tasks, which are then dealt evenly
    population: dict[str, float]
    held_out: tuple[str, ...]
    ceilings: Callable[[dict[str, float], int], dict[str, float]] | None
    choice_options: dict[str, object] = field(default_factory=dict)
    variants: dict[str, "EnvSpec"] = field(default_factory=dict)  # for evaluation, by their options

    def any_task(self, seed: int = 0) -> Task:
        if not self.population:
            return Task(seed, "train")
        return Task(seed, "train", list(self.population)[seed // 2 % len(self.population)], seed % 2)

    def offers_legal_actions(self) -> bool:
        return self.any_task().start(self.make()).legal_actions is not None

    def sample_text(self, episodes: int = 40) -> Iterator[str]:
        """What the environment says under random play."""
        rng, env = random.Random(0), self.make()
        yield env.rules
        for seed in range(episodes):
            step = self.any_task(seed).start(env)
            for _ in range(self.max_turns):
                yield from (step.text, step.hint, step.task, *(step.legal_actions or ()))
                if step.done or not step.legal_actions:
                    break
                step = check_step(env.step(rng.choice(step.legal_actions)))
            if hasattr(env, "expert_note"):
                yield str(env.expert_note())


def load_env(name: str, options: Mapping[str, object]) -> EnvSpec:
    return _specify(name, options, with_variants=True)


def _specify(name: str, options: Mapping[str, object], with_variants: bool) -> EnvSpec:
    make = env_factory(name, options)
    try:
        env = make()
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot create environment {name}: {first_line(error)}") from error
    check_env(env, name)
    population = dict(getattr(env, "population", {}))
    whole_shares(population)  # refuses a bad weight before a model is loaded
    variants = {
        ", ".join(f"{key}={value}" for key, value in changes.items()): {**options, **changes}
        for changes in (getattr(env, "variants", ()) if with_variants else ())
    }
    return EnvSpec(
        make,
        max_turns=getattr(env, "max_turns", 10),
        reward_scale=getattr(env, "reward_scale", 1.0),
        timeout_reward=getattr(env, "timeout_reward", 0.0),
        cases=getattr(env, "cases", 1),
        population=population,
        held_out=tuple(getattr(env, "held_out", ())),
        ceilings=getattr(env, "ceilings", None),
        choice_options=dict(getattr(env, "choice_options", {})),
        variants={label: _specify(name, changed, False) for label, changed in variants.items()},
    )
