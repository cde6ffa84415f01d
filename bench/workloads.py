"""The four workloads, as an environment and a chat format for the product's own trial loop.

Text here is a stand-in: each character above U+FFFF is one token, and all other text is none. So the token
counts are exactly the stated ones, and any sampled reply reads as a valid action or reflection.
"""

import random
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, TypeAlias, cast

from mage_fast import Split, Step
from mage_fast.algorithms.mage import MAGE
from mage_fast.algorithms.reinforcement import assign_credit, credit_of
from mage_fast.base.tokens import Tokens
from mage_fast.envs.host.instances import LocalInstance
from mage_fast.envs.host.loading import EnvSpec
from mage_fast.records import CreditedRow, Reply, Request, Task, Trial
from mage_fast.rollout.memory import memory_named
from mage_fast.rollout.pieces import PieceFormat, Pieces
from mage_fast.rollout.schedule import Schedule
from mage_fast.settings.config import Config
from mage_fast.settings.defaults import Draft, follow_env, follow_method, follow_model
from mage_fast.settings.facts import EnvFacts, ModelFacts
from mage_fast.settings.resolved import Settings, part_of
from mage_kernels.backend import Backend

RULES_TOKENS, GROUP_SIZE = 240, 8
_FIRST_CHARACTER = 0x10000
_PROMPT_VOCABULARY = 250  # which every model has
_Trial: TypeAlias = Generator[Request, Reply, Trial]  # which never waits for a worker


@dataclass(frozen=True)
class Workload:
    name: str
    groups: int
    task: int  # this, and the last three numbers, count tokens
    episodes: int
    turns: int
    observation: int
    reply: int
    reflection: int
    keeps_replies: bool = True

    def settings(self, **overrides: Any) -> Settings:
        given: dict[str, Any] = {
            "actions": "text",
            "memory": "both",
            "keep_reasoning": self.keeps_replies,
            "groups": self.groups,
            "episodes": self.episodes,
            "max_turns": self.turns,
            "max_reply_tokens": self.reply,
            "max_context_tokens": 8192,
            "reward_scale": 1.0,
            "lr": 1e-6,
            "weight_decay": 0.01,
            "entropy_coef": 0.001,
            "warmup_iterations": 0,
            "decay_iterations": 0,
            "micro_batch_tokens": 4096,
            "env_workers": 0,
            "env_timeout": 1.0,
        }
        draft = Draft(Config(**given | overrides))
        follow_method(draft, MAGE)
        follow_env(draft, MAGE, EnvFacts())
        follow_model(draft, MAGE, EnvFacts(), ModelFacts(is_tiny=False, width=0, has_chat_template=True))
        return part_of(Settings, vars(draft.config))

    def credited(self, trials: Sequence[Trial], backend: Backend = "reference") -> list[CreditedRow]:
        credit = credit_of(MAGE, self.settings().algorithm.credit, backend)
        return assign_credit(trials, lambda _: credit, MAGE.advantages)

    def trials(self) -> Iterator[_Trial]:
        env, settings = (
            EnvSpec(new_instance=lambda: LocalInstance(lambda: _Env(self))),
            self.settings().rollout,
        )
        schedule = Schedule(env, _CHAT, memory_named(settings.memory), settings)
        for group in range(self.groups):
            for seed in range(group * GROUP_SIZE, (group + 1) * GROUP_SIZE):
                yield self._with_lengths(cast(_Trial, schedule.trial(Task(group, "train"), group, seed)))

    def made_up_rows(self) -> list[CreditedRow]:
        """The rows of an iteration, with random replies in place of a model's."""
        numbers = count()

        def answer(requests: list[Request]) -> list[Reply]:
            replies = [random_tokens(request.max_tokens, str(next(numbers))) for request in requests]
            return [Reply(ids, (-5.0,) * len(ids), None, False) for ids in replies]

        return self.credited(self.play_in_step(answer))

    def play_in_step(self, answer: Callable[[list[Request]], list[Reply]]) -> list[Trial]:
        """All trials ask at once, and here they all end at once too."""
        trials, results = list(self.trials()), []
        requests = [next(trial) for trial in trials]
        while requests:
            replies, requests = answer(requests), []
            for trial, reply in zip(trials, replies, strict=True):
                try:
                    requests.append(trial.send(reply))
                except StopIteration as end:
                    results.append(end.value)
        return results

    def briefly(self) -> "Workload":
        """The same kinds of step, for warming up."""
        return replace(self, episodes=min(self.episodes, 2), turns=1, reply=2, reflection=2)

    def _with_lengths(self, trial: _Trial) -> _Trial:
        """The product has one limit for replies and reflections."""
        try:
            request = next(trial)
            while True:
                reflects = request.row % (self.turns + 1) == self.turns
                request = trial.send(
                    (yield replace(request, max_tokens=self.reflection) if reflects else request)
                )
        except StopIteration as end:
            return end.value


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("episodes", 1, 32, 3, 3, 24, 16, 32),
        Workload("thinking", 1, 32, 2, 1, 24, 256, 128),
        Workload("single", 2, 64, 1, 1, 0, 64, 0),
        Workload("paper", 1, 32, 2, 2, 24, 512, 512, keeps_replies=False),
    )
}


def random_tokens(length: int, seed: str) -> Tokens:
    return tuple(random.Random(seed).choices(range(_PROMPT_VOCABULARY), k=length))


def _as_text(ids: Tokens) -> str:
    return "".join(chr(_FIRST_CHARACTER + token) for token in ids)


class _Codec:
    def encode(self, text: str) -> Tokens:
        return tuple(ord(letter) - _FIRST_CHARACTER for letter in text if ord(letter) >= _FIRST_CHARACTER)

    def decode(self, ids: Tokens) -> str:
        return f"<action>{_as_text(ids[:1])}</action><remark>{_as_text(ids)}</remark>"


# No stop token, so that every reply runs to its length.
_CHAT = PieceFormat(_Codec(), Pieces(), (), is_plain=False)  # type: ignore[arg-type]


class _Env:
    rules = _as_text(random_tokens(RULES_TOKENS, "rules"))

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def reset(self, seed: int, split: Split) -> Step:
        self._history = str(seed)
        return replace(self.restart(), task=_as_text(random_tokens(self._workload.task, f"task {seed}")))

    def restart(self) -> Step:
        self._turn = 0
        return self._observe(0.0)

    def step(self, action: str) -> Step:
        self._turn += 1
        self._history += action
        reward = random.Random(self._history).random()
        return Step("", reward, done=True) if self._turn == self._workload.turns else self._observe(reward)

    def _observe(self, reward: float) -> Step:
        text = _as_text(random_tokens(self._workload.observation, self._history))
        return Step(text, reward, anchor=str(self._turn))
