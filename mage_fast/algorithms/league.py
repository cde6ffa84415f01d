"""Frozen copies of the policy, as opponents. Which ones there are follows from the iteration alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from mage_fast.model.device import memory_for
from mage_fast.model.policy import Policy
from mage_fast.records import SNAPSHOT, Sampling
from mage_fast.rollout.opponents import Opponent
from mage_fast.rollout.schedule import Schedule
from mage_fast.sampler.batching import Sampler
from mage_fast.settings.resolved import AlgorithmSettings


class League:
    """The snapshots wait in the host's memory, and take turns in one twin of the policy."""

    def __init__(
        self, policy: Policy, twin: Policy, sampler: Sampler, schedule: Schedule, settings: AlgorithmSettings
    ) -> None:
        """`sampler` is the twin's."""
        self._policy, self._twin, self._sampler, self._schedule = policy, twin, sampler, schedule
        self._every, self._sampling = settings.league_every, Sampling(settings.update.temperature)
        with memory_for("the league's snapshots", "lower --league"):
            self._slots = [
                {
                    name: torch.zeros(weight.shape, dtype=weight.dtype)
                    for name, weight in policy.trained_weights(f"league.{slot}").items()
                }
                for slot in range(settings.league)
            ]

    def tensors(self) -> dict[str, Tensor]:
        return {name: weight for slot in self._slots for name, weight in slot.items()}

    def members(self, iteration: int) -> dict[str, Opponent]:
        """Those that this iteration may meet."""
        taken = range(self._every, iteration, self._every)[-len(self._slots) :]
        return {
            f"{SNAPSHOT}{after}": Opponent(self._schedule, self._sampling, partial(self._playing_as, after))
            for after in taken
        }

    def iteration_ended(self, iteration: int) -> None:
        if iteration % self._every == 0:
            for kept, weight in self._paired(iteration, self._policy):
                kept.copy_(weight)

    @contextmanager
    def _playing_as(self, iteration: int) -> Iterator[Sampler]:
        for kept, weight in self._paired(iteration, self._twin):
            weight.copy_(kept)
        self._sampler.weights_changed()
        with self._sampler.borrowed() as sampler:
            yield sampler

    def _paired(self, iteration: int, model: Policy) -> Iterator[tuple[Tensor, Tensor]]:
        """The snapshot's weights with the model's. A new snapshot takes the oldest one's slot."""
        slot = (iteration // self._every - 1) % len(self._slots)
        live = model.trained_weights(f"league.{slot}")
        return ((kept, live[name]) for name, kept in self._slots[slot].items())
