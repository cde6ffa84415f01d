"""From a head's raw logits to log-probs: the one definition that sampling and the loss share."""

from typing import NamedTuple

import torch
from torch import Tensor


class LogitTransform(NamedTuple):
    """z = soft_cap(scale * logit) / temperature. A logit of -inf stays masked."""

    scale: float = 1.0
    softcap: float = 0.0
    temperature: float = 1.0


def widened(values: Tensor) -> Tensor:
    """At least fp32, in which every softmax is taken."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def soft_cap(values: Tensor, cap: float) -> Tensor:
    """A cap of 0 means none."""
    return cap * torch.tanh(values / cap) if cap else values


def log_softmax(logits: Tensor, transform: LogitTransform) -> Tensor:
    z = soft_cap(widened(logits) * transform.scale, transform.softcap) / transform.temperature
    return z.masked_fill(logits == -torch.inf, -torch.inf).log_softmax(-1)
