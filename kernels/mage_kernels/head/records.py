"""What goes into the head, and what comes out.

A row is one hidden state. An entry is one sampled token; a row may have several, even of one token,
since trials that share a context have different advantages and clipping is not linear.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mage_kernels.logits import LogitTransform, widened

DUAL_CLIP = 3.0  # bounds the ratio of a token with a negative advantage
KL_LIMIT = 10.0
LOG_RATIO_LIMIT = 20.0  # beyond every bound on the ratio, so it changes nothing but keeps exp finite


class Head(NamedTuple):
    """The product takes the type of the hidden states. The weights, and their gradients, may be wider."""

    weight: Tensor  # [columns, hidden]
    bias: Tensor | None
    transform: LogitTransform

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden @ self.weight.to(hidden.dtype).T
        return logits if self.bias is None else (logits + self.bias).to(hidden.dtype)

    def wide_logits(self, hidden: Tensor) -> Tensor:
        """In fp32, as the kernels make them."""
        return self._replace(weight=self.weight.to(hidden.dtype)).logits(widened(hidden))


@dataclass(frozen=True)
class Targets:
    row: Tensor  # [entries] int64, ascending
    column: Tensor  # [entries] int64
    allowed: Tensor | None = None  # [rows, columns] bool: the softmax is over these alone

    def check(self, hidden: Tensor, head: Head) -> None:
        rows, columns = len(hidden), len(head.weight)
        if self.row.dim() != 1 or self.row.shape != self.column.shape:
            raise ValueError("targets need one row and one column for each entry")
        if ((self.row < 0) | (self.row >= rows)).any() or (self.row.diff() < 0).any():
            raise ValueError(f"the targets' rows must ascend within [0, {rows})")
        if ((self.column < 0) | (self.column >= columns)).any():
            raise ValueError(f"a target is outside the head's {columns} columns")
        if self.allowed is not None:
            if self.allowed.shape != (rows, columns) or self.allowed.dtype != torch.bool:
                raise ValueError(f"`allowed` must be a {rows} x {columns} mask")
            if not self.allowed[self.row, self.column].all() or not self.allowed.any(1).all():
                raise ValueError("each row must allow a column, and each target must be allowed")


@dataclass(frozen=True)
class Objective:
    """Per entry: clipped loss - entropy_coef * entropy + kl_coef * KL. Tensors are [entries] float32."""

    advantage: Tensor
    entropy_coef: Tensor
    old_logp: Tensor | None = None  # None: -advantage * logp stands in for the clipped loss
    ref_logp: Tensor | None = None  # None: no KL
    kl_coef: float = 0.0
    ratio_bounds: tuple[float, float] = (0.8, 1.2)  # where the importance ratio is clipped

    def is_clipped(self, logp: Tensor) -> Tensor:
        """The entries whose advantage gives no gradient, as their ratio is out of bounds."""
        if self.old_logp is None:
            return torch.zeros_like(logp, dtype=torch.bool)
        ratio, (low, high) = (logp - self.old_logp).exp(), self.ratio_bounds
        is_outside = torch.where(self.advantage > 0, ratio > high, (ratio < low) | (ratio > DUAL_CLIP))
        return is_outside & (self.advantage != 0)

    def terms(self, entries: int) -> list[Tensor | None]:
        """The four tensors as a kernel reads them."""
        given = (self.advantage, self.entropy_coef, self.old_logp, self.ref_logp)
        if any(
            term is not None and (term.shape, term.dtype) != ((entries,), torch.float32) for term in given
        ):
            raise ValueError(f"each tensor of the objective must hold {entries} float32 values")
        return [None if term is None else term.contiguous() for term in given]


class HeadLoss(NamedTuple):
    loss: Tensor  # the sum over entries; the only differentiable field
    logp: Tensor  # [entries]
    entropy: Tensor
    kl: Tensor
