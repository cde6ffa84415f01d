"""Text environments with Gymnasium's `reset(seed=)` and `step(action)`, and GEM's among them."""

import inspect
import logging
import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mage_fast.base.errors import UsageError, needs_extra, one_line, unknown_name
from mage_fast.base.seeds import derive_seed
from mage_fast.base.user_code import find_callable
from mage_fast.envs.protocol import Split, Step
from mage_fast.envs.splits import split_of
from mage_fast.settings.config import REVISION
from mage_fast.settings.options import typed_options

_SEED_RANGE = 2**31  # every common generator accepts these
_MAX_DRAWS = 200  # one draw in five is a test task
_GEM_MAX_TURNS = 100  # no GEM game allows more
# These draw from sets, so each process would make its own task from a seed.
_NEED_HASH_SEED = ("rg:isomorphic_strings", "rg:polynomial_multiplication", "rg:ransom_note")
_importing = threading.RLock()  # a user's file must run once, and one thread at a time may swap generators


class _OwnRandomness:
    """A private state for the process-wide generators of `random` and `numpy.random`."""

    def __init__(self, seed: int) -> None:
        self._states = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        python, numpy = self._states
        self._states = random.getstate(), np.random.get_state()
        random.setstate(python)
        np.random.set_state(numpy)


class Gym:
    caveat = "Training and test tasks have different seeds, but may be alike."
    revision = REVISION
    thread_safe = False
    _text_is_task = False  # whether the first observation is all there is to a task

    def __init__(self, source: str, /, **options: object) -> None:
        self._name = f"gym:{source}"
        self._randomness: AbstractContextManager[None] = _OwnRandomness(0)
        with _importing, self._randomness:
            make = find_callable(source, "environment", "class")
            typed = typed_options(make, options, self.revision)
        self._create(partial(make, **typed))
        self.thread_safe = self._attribute("thread_safe", False)
        self.rules = self._attribute("rules", "Do the task below.")
        limit = getattr(getattr(self._env, "spec", None), "max_episode_steps", None)
        if limit := self._attribute("max_turns", limit):
            self.max_turns = limit

    def reset(self, seed: int, split: Split) -> Step:
        for draw in range(_MAX_DRAWS):
            self._seed = derive_seed(seed, split, draw) % _SEED_RANGE
            if self._text_is_task or split_of(self._seed) == split:
                self._first, info = self._start()
                if not self._text_is_task or split_of(derive_seed(self._first)) == split:
                    return self._opening(self._first, info)
        raise UsageError(f"{self._name} has too few different tasks: none is for the {split} split")

    def restart(self) -> Step:
        observation, info = self._start()
        if observation != self._first:
            raise UsageError(
                f"{self._name} must start the same task from the same seed, "
                f"but gave {self._first!r:.80} and then {observation!r:.80}"
            )
        return self._opening(observation, info)

    def step(self, action: str) -> Step:
        with self._randomness:
            result = self._env.step(action)
        parts = ("observation", "reward", "terminated", "truncated", "info")
        observation, reward, terminated, truncated, info = self._unpack("step", result, parts)
        try:
            reward = float(reward)
        except (TypeError, ValueError):
            raise UsageError(f"{self._name} must pay a number, got {reward!r:.80}") from None
        return replace(
            _shown(observation, info),
            reward=reward,
            done=bool(terminated or truncated),
            success=bool(info.get("is_success", terminated and not truncated and reward > 0)),
        )

    def close(self) -> None:
        if hasattr(self._env, "close"):
            with self._randomness:
                self._env.close()

    def _attribute(self, name: str, default: object) -> Any:
        """Gymnasium's wrappers do not pass attributes on. Each keeps what it wraps as `env`."""
        layers = [self._env]
        while self.revision > 1 and (inner := getattr(layers[-1], "env", None)) not in (None, *layers):
            layers.append(inner)
        return next((getattr(layer, name) for layer in layers if hasattr(layer, name)), default)

    def _create(self, make: Callable[[], Any]) -> None:
        self._randomness = _OwnRandomness(0)  # what a constructor draws must be the same in every trial
        with _importing, self._randomness:
            self._env = make()
        try:
            inspect.signature(self._env.reset).bind(seed=0)
            inspect.signature(self._env.step).bind("action")
        except (AttributeError, TypeError):
            raise UsageError(f"{self._name} needs methods reset(self, seed) and step(self, action)") from None

    def _start(self) -> tuple[str, Mapping[str, Any]]:
        # Threads cannot each have the process-wide generators, and a task must be the same without threads.
        self._randomness = nullcontext() if self.thread_safe else _OwnRandomness(self._seed)
        with self._randomness:
            result = self._env.reset(seed=self._seed)
        return self._unpack("reset", result, ("observation", "info"))

    def _opening(self, observation: str, info: Mapping[str, Any]) -> Step:
        return _shown(observation, info)

    def _unpack(self, method: str, result: Any, parts: tuple[str, ...]) -> Any:
        if not (isinstance(result, tuple) and len(result) == len(parts) and isinstance(result[-1], Mapping)):
            raise UsageError(f"{self._name}: {method} must return ({', '.join(parts)}), got {result!r:.80}")
        if not isinstance(result[0], str):
            raise UsageError(f"{self._name}: an observation must be text, got {result[0]!r:.80}")
        return result


def _shown(observation: str, info: Mapping[str, Any]) -> Step:
    """`suffix` is GEM's name for text that holds for one turn, such as a board."""
    hint, legal = info.get("suffix", ""), info.get("legal_actions")
    return Step(
        observation,
        anchor=f"{observation}\n{hint}" if hint else None,
        legal_actions=tuple(legal) if isinstance(legal, list) else legal,
        hint=hint,
    )


class Gem(Gym):
    rules = "Do the task below. Where it asks for \\boxed{answer}, your move is the answer alone."
    reward_scale = 10.0  # a win pays about 1, and the penalties suit 10

    def __init__(self, id: str, /, **options: object) -> None:
        self._name = f"gem:{id}"
        with _OwnRandomness(0):
            env_class, settings = _find_in_gem(id)
        parameters = inspect.signature(env_class).parameters
        known = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
        for key in options:  # GEM would ignore a misspelt one
            if key not in known:
                raise unknown_name("environment option", key, known)
        settings = settings | typed_options(env_class, options, self.revision)
        try:
            self._create(partial(env_class, **settings))
        except AssertionError as error:  # how Reasoning Gym refuses a setting
            raise UsageError(f"cannot create environment {self._name}: {one_line(error)}") from error
        except LookupError as error:
            if "nltk" not in str(error):
                raise
            raise UsageError(f"{self._name} needs a word list: run python -m nltk.downloader words") from None
        if id.startswith("rg:"):
            self._text_is_task, self.caveat, self.max_turns = True, "", 1
        else:  # with a setting left open, each task has its own limit, and the game applies it
            self.max_turns = _GEM_MAX_TURNS if None in settings.values() else self._env.max_turns
            if self.revision > 1:  # as for a move that the game cannot read
                from gem.utils.constants import LanguageGameReward

                self.no_action_reward = LanguageGameReward.format_error_reward

    def step(self, action: str) -> Step:
        from gem.utils.constants import TERMINAL_STATE, LanguageGameReward

        step = super().step(action if "\\boxed{" in action else f"\\boxed{{{action}}}")
        # GEM has no flag for a win, and pays for a near miss. Its games all announce one in the same way.
        won = step.reward >= 1 if self._text_is_task else step.text.startswith("Congratulations")
        valid = step.reward != LanguageGameReward.format_error_reward
        return replace(step, text=step.text.replace(TERMINAL_STATE, ""), success=won, valid=valid)

    def _start(self) -> tuple[str, Mapping[str, Any]]:
        if self._text_is_task:
            self._env.idx = 0  # GEM counts resets, and changes its questions after `size` of them
        return super()._start()

    def _opening(self, observation: str, info: Mapping[str, Any]) -> Step:
        """The first observation is the instructions, which need not be repeated in every episode."""
        return replace(_shown("Begin.", info), task=observation.strip())


def _find_in_gem(id: str) -> tuple[Any, dict[str, Any]]:
    """The class that is registered under this name, and its settings."""
    with needs_extra(f"gem:{id}", "gem"), _logging_kept():
        from gem.envs.registration import ENV_REGISTRY

    if id not in ENV_REGISTRY:
        raise unknown_name("GEM environment", id, ENV_REGISTRY)
    if not id.startswith(("game:", "rg:")):
        raise UsageError(f"gem:{id} would load its data set again for every trial: use a game: or rg: one")
    if id in _NEED_HASH_SEED and not os.environ.get("PYTHONHASHSEED", "").isdigit():
        raise UsageError(f"gem:{id} draws other tasks in each process: run export PYTHONHASHSEED=0")
    return find_callable(ENV_REGISTRY[id].entry_point, "environment", "class"), ENV_REGISTRY[id].kwargs


@contextmanager
def _logging_kept() -> Iterator[None]:
    """Importing GEM turns on every library's INFO messages, unless the root logger has a handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
