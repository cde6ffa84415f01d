"""All the tensors that an algorithm's later iterations depend on."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import Tensor

from mage_fast.model.device import memory_for
from mage_fast.model.offload import paging_out, to_host
from mage_fast.model.policy import Policy
from mage_fast.update.learner import Learner


@dataclass(frozen=True)
class State:
    """The keys start the tensors' names in a checkpoint."""

    learners: Mapping[str, Learner]
    models: Mapping[str, Policy] = field(default_factory=dict)  # that no learner trains
    snapshots: Mapping[str, Tensor] = field(default_factory=dict)  # they change only after a whole update

    def tensors(self, stored: Collection[str] = ()) -> dict[str, Tensor]:
        """This rank's live ones, to save or to load into. `stored` names those about to be loaded."""
        parts = [
            *(learner.tensors(prefix, stored) for prefix, learner in self.learners.items()),
            *(model.trained_weights(prefix) for prefix, model in self.models.items()),
            self.snapshots,
        ]
        return {name: tensor for part in parts for name, tensor in part.items()}

    def loaded(self) -> None:
        for learner in self.learners.values():
            learner.optimiser.loaded()

    @property
    def steps_taken(self) -> int:
        return sum(learner.optimiser.steps_taken for learner in self.learners.values())

    @contextmanager
    def restored_after(self, *failures: type[Exception]) -> Iterator[None]:
        """Undoes the optimiser steps that came before a failure, from a copy in the host's memory."""
        live = replace(self, snapshots={}).tensors
        with memory_for("a copy of the weights, in case --loss fails", "set --updates-per-iteration 1"):
            before = {name: to_host(each, copy=True) for name, each in paging_out(live().items())}
        try:
            yield
        except failures:
            for name, tensor in paging_out(live().items()):
                if name in before:
                    tensor.copy_(before[name])
                else:  # AdamW had not stepped it, and starts from 0
                    tensor.zero_()
            self.loaded()
            raise
