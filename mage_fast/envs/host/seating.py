"""Plays the other seat of a game that leaves it open, so that the player meets a game for one."""

import random
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, Protocol

from mage_fast.base.seeds import derive_seed
from mage_fast.envs.host.failures import EnvFailure
from mage_fast.envs.host.instances import Instance
from mage_fast.envs.protocol import MODEL, Step

RANDOM = "random"  # the opponent of a class that brings none
_MOST_OPENINGS = 20
_MOST_MOVES = 10_000  # of the opponent's, in a row


class Rival(Protocol):
    """Is shown only the steps that are for the opponent."""

    def begin(self, rules: str) -> None: ...

    def act(self, step: Step) -> Generator[Any, Any, str | None]:
        """None if it has no move to give."""

    def finish(self, step: Step | None) -> None:
        """The episode has ended with this step. None precedes each restart, in case a limit ended it."""


class TwoSeats:
    """An `Instance`. It seats the rival if the task's opponent has that name, and else changes nothing."""

    def __init__(self, instance: Instance, name: str, rival: Rival | None = None) -> None:
        self._instance, self._name, self._rival = instance, name, rival
        self._is_seated = False

    def call(self, method: str, *arguments: object, **keywords: object) -> Generator[Any, Any, Any]:
        if method == "reset" and keywords.get("opponent") == self._name:
            self._is_seated, keywords["opponent"] = True, MODEL
            self._rng = random.Random(derive_seed(repr(arguments), "opponent"))
            if self._rival:  # before the reset, which may put the player's own secrets into the rules
                self._rival.begin((yield from self._instance.call("rules")))
        if self._rival and method == "restart":
            self._rival.finish(None)
        result = yield from self._instance.call(method, *arguments, **keywords)
        if not (self._is_seated and isinstance(result, Step)):
            return result
        step = yield from self._up_to_the_players_turn(result)
        for _ in range(_MOST_OPENINGS):  # the opponent may fold before the player has had a turn
            if method == "step" or not step.done:
                break
            again = yield from self._up_to_the_players_turn((yield from self._instance.call("restart")))
            step = replace(again, task=again.task or step.task)
        return step

    def release(self) -> None:
        self._instance.release()

    def _up_to_the_players_turn(self, step: Step) -> Generator[Any, Any, Step]:
        for _ in range(_MOST_MOVES):
            if not step.for_opponent:
                if step.done and self._rival:
                    self._rival.finish((yield from self._instance.call("last_step_for_opponent")))
                return step
            if step.done:
                raise EnvFailure(
                    "an episode must end with a Step for the player, and this one is for_opponent"
                )
            action = (yield from self._rival.act(step)) if self._rival else None
            if action is None and not step.legal_actions:
                raise EnvFailure(
                    "the opponent gave no move, and its Step has no legal_actions to draw one from"
                )
            action = self._rng.choice(step.legal_actions or ()) if action is None else action
            step = yield from self._instance.call("step", action)
        raise EnvFailure(f"the environment gave the opponent {_MOST_MOVES:,} turns in a row")


def against_random(new_instance: Callable[[], Instance]) -> Instance:
    return TwoSeats(new_instance(), RANDOM)
