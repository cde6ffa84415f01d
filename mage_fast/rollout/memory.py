"""What a later episode is shown of the earlier ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mage_fast.base.user_code import Hook, load_hook
from mage_fast.records import Episode


@dataclass(frozen=True)
class Memory:
    keeps_turns: bool = False  # a finished episode stays in the context, token for token
    summary: Callable[[Episode], str] | None = None  # or else this text stands for it
    reflects: bool = False  # the model writes itself a note, which follows the episode's outcome

    @property
    def is_empty(self) -> bool:
        return not self.keeps_turns and self.summary is None and not self.reflects


NO_MEMORY = Memory()
BUILT_IN = {
    "history": Memory(keeps_turns=True),
    "reflection": Memory(reflects=True),
    "both": Memory(keeps_turns=True, reflects=True),
    "none": NO_MEMORY,
}


def memory_named(name: str) -> Memory:
    """`name` is what `--memory` takes."""
    return BUILT_IN.get(name) or Memory(summary=partial(_users_summary, load_hook("--memory", name)))


def _users_summary(hook: Hook, episode: Episode) -> str:
    if not isinstance(text := hook(episode), str):
        raise hook.error(f"must return a string, got {text!r:.80}")
    return text
