"""What a trial leaves behind."""

from dataclasses import dataclass
from typing import Literal

from mage_fast.envs.loading import Task
from mage_fast.sampler.requests import Reply, StopReason
from mage_fast.tokens import Tokens

REFLECTION_ANCHOR = "reflect"


@dataclass(frozen=True, slots=True)
class Row:
    """One model call."""

    kind: Literal["play", "reflect"]
    episode: int  # a reflection has the number of the episode that follows it
    anchor: str
    prompt: Tokens
    reply: Reply
    text: str  # the reply, decoded
    action: str | None  # None in a reflection, and where none could be read
    stop_reason: StopReason
    valid: bool
    reward: float = 0.0
    by_expert: bool = False  # the reply was not sampled, and its log-probs mean nothing


@dataclass(frozen=True, slots=True)
class Episode:
    rows: tuple[Row, ...]  # the reflection before it, if any, then its turns
    reward: float
    success: bool
    finished: bool  # the environment ended it, not a limit
    overflowed: bool  # the context limit ended it, and the trial; it may then have no turns


@dataclass(frozen=True, slots=True)
class Trial:
    group: int
    task: Task
    episodes: tuple[Episode, ...]

    @property
    def rows(self) -> list[Row]:
        return [row for episode in self.episodes for row in episode.rows]
