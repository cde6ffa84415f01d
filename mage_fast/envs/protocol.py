"""What an environment is. docs/own-environment.md describes the optional attributes too."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mage_fast.records import Split

__all__ = ["Env", "Split", "Step"]

MODEL = "model"  # what `reset` is told of an opponent whose moves come through `step`


@dataclass(frozen=True, slots=True)
class Step:
    text: str  # what the player sees now; it stays in the context
    reward: float = 0.0
    done: bool = False
    success: bool = False  # whether the episode is won, if it ends here
    valid: bool = True  # whether the action was accepted
    anchor: str | None = None  # the visible state, without history; the text by default
    legal_actions: tuple[str, ...] | None = None  # needed by `--actions choice`
    hint: str = ""  # shown for this turn only
    task: str = ""  # from reset: what holds in every episode, shown once after the rules
    # The user's own numbers, for the metrics. They may be timings, so a repeated step may differ in them.
    info: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    well_formed: bool = False  # of a refused action: it could be read, so it costs no --invalid-penalty
    for_opponent: bool = False  # only the other seat sees it, and the next action is that seat's


class Env(Protocol):
    rules: str

    def reset(self, seed: int, split: Split) -> Step:
        """Draws a task from the seed alone, and starts its first episode."""

    def restart(self) -> Step:
        """Starts the next episode of the same task."""

    def step(self, action: str) -> Step:
        """Plays one turn."""
