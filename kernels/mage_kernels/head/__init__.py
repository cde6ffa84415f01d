"""The output head fused with the loss, so that no more than one chunk of logits ever exists."""

from torch import Tensor

from mage_kernels.backend import Backend
from mage_kernels.head.fused import FusedLogprobs, FusedLoss
from mage_kernels.head.records import Head, HeadLoss, Objective, Targets
from mage_kernels.head.reference import reference_head_loss, reference_token_logprobs

__all__ = ["Head", "HeadLoss", "Objective", "Targets", "head_loss", "token_logprobs"]


def head_loss(
    hidden: Tensor, head: Head, targets: Targets, objective: Objective, backend: Backend
) -> HeadLoss:
    """The loss summed over the entries. Three GEMMs make it and its gradients; nothing is recomputed."""
    targets.check(hidden, head)
    if backend == "reference":
        return reference_head_loss(hidden, head, targets, objective)
    return HeadLoss(
        *FusedLoss.apply(hidden, head.weight, head.bias, head.transform, targets, objective, backend)
    )


def token_logprobs(hidden: Tensor, head: Head, targets: Targets, backend: Backend) -> Tensor:
    """Each entry's log-prob, differentiable. The backward pass recomputes the logits."""
    targets.check(hidden, head)
    if backend == "reference":
        return reference_token_logprobs(hidden, head, targets)
    return FusedLogprobs.apply(hidden, head.weight, head.bias, head.transform, targets, backend)
