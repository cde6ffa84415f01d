"""What a trial asks of the sampler, and what it gets back."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

from mage_fast.tokens import Tokens
from mage_fast.waiting import Result, Wait


class StopReason(StrEnum):
    STOP = "stop"  # a stop token, or a complete choice
    LENGTH = "length"  # the reply limit
    CONTEXT = "context"  # the context limit


class Choices:
    """A trie of token sequences, none a prefix of another."""

    def __init__(self, options: Sequence[Tokens]) -> None:
        rests: dict[int, list[Tokens]] = {}
        for option in options:
            if option:
                rests.setdefault(option[0], []).append(option[1:])
        self.allowed: Tokens = tuple(sorted(rests))  # empty once an option is complete
        self.after = {token: Choices(rest) for token, rest in rests.items()}
        self.longest = max(map(len, options))


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Tokens
    trial_seed: int
    row: int  # its number in the trial; with the seed, it decides every draw
    max_tokens: int
    choices: Choices | None = None  # None for free text
    is_reflection: bool = False  # for whoever answers in the model's place


@dataclass(frozen=True, slots=True)
class Reply:
    ids: Tokens  # with the stop token, if one was sampled
    logprobs: tuple[float, ...]
    allowed: tuple[Tokens, ...] | None  # for a choice: what each token was drawn from
    complete: bool  # False if it was cut at `max_tokens`

    def sampled_positions(self) -> Sequence[int]:
        """A token with one option is context: it is neither sampled nor trained."""
        if self.allowed is None:
            return range(len(self.ids))
        return [position for position, allowed in enumerate(self.allowed) if len(allowed) > 1]


Asking: TypeAlias = Generator[Request | Wait, Any, Result]  # is sent a Reply, or None after a wait


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
