"""All the tensors that an algorithm's later iterations depend on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from mage_fast.model.policy import Policy
from mage_fast.update.learner import Learner


@dataclass(frozen=True)
class State:
    """The keys start the tensors' names in a checkpoint."""

    learners: Mapping[str, Learner]
    models: Mapping[str, Policy] = field(default_factory=dict)  # that no learner trains

    def tensors(self, stored: Collection[str] = ()) -> dict[str, Tensor]:
        """The live ones, to save or to load into. `stored` names those that are about to be loaded."""
        parts = [
            *(learner.tensors(prefix, stored) for prefix, learner in self.learners.items()),
            *(model.trained_weights(prefix) for prefix, model in self.models.items()),
        ]
        return {name: tensor for part in parts for name, tensor in part.items()}

    def loaded(self) -> None:
        for learner in self.learners.values():
            learner.publish()
