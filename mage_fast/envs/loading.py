"""From `--env` and its options to a source of environments."""

import importlib
import inspect
import random
import runpy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from mage_fast.envs.checks import check_env, check_step
from mage_fast.envs.population import whole_shares
from mage_fast.envs.protocol import Env, Split, Step
from mage_fast.errors import UsageError, first_line, unknown_name
from mage_fast.settings.values import convert

BUILT_IN = {
    "kuhn": "mage_fast.envs.kuhn:KuhnPoker",
    "tictactoe": "mage_fast.envs.tictactoe:TicTacToe",
    "sokoban": "mage_fast.envs.sokoban:Sokoban",
    "minesweeper": "mage_fast.envs.minesweeper:MineSweeper",
}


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
    return _specify(name, _find_class(name), options, with_variants=True)


def _specify(name: str, env_class: Any, options: Mapping[str, object], with_variants: bool) -> EnvSpec:
    make = partial(env_class, **_typed_options(env_class, options))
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
        variants={label: _specify(name, env_class, changed, False) for label, changed in variants.items()},
    )


def _find_class(name: str) -> Any:
    source, colon, class_name = BUILT_IN.get(name, name).rpartition(":")
    if not colon or not source:
        raise unknown_name("environment", name, [*BUILT_IN, "module:Class", "file.py:Class"])
    if source.endswith(".py") and not Path(source).is_file():
        raise UsageError(f"environment {name}: there is no file {source}")
    if not source.endswith(".py") and not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"environment {name}: {source} is neither a module's name nor a .py file")
    try:
        names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except (ImportError, SyntaxError) as error:
        raise UsageError(f"cannot import environment {name}: {first_line(error)}") from error
    if not callable(names.get(class_name)):
        raise UsageError(f"environment {name}: {source} has no class {class_name!r}")
    return names[class_name]


def _typed_options(env_class: Any, options: Mapping[str, object]) -> dict[str, object]:
    """Gives each option the type of its parameter's annotation, or else of its default."""
    parameters = inspect.signature(env_class).parameters
    scalars = {kind.__name__: kind for kind in (bool, int, float, str)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    typed = dict(options)
    for key, value in options.items():
        if key not in parameters:
            if takes_any:
                continue
            raise unknown_name("environment option", key, parameters)
        annotation = parameters[key].annotation
        written = annotation.__name__ if annotation in scalars.values() else str(annotation)
        kind = scalars.get(written.removesuffix(" | None"), type(parameters[key].default))
        if kind in scalars.values():
            typed[key] = convert(value, kind, f"environment option {key}")
    return typed
