"""Losses over all the tokens of an optimiser step: a user's `--loss`, and StepAgent's.

Such a loss may tie together replies that no micro-batch or rank holds at once. So a first pass without
gradients finds every token's log-prob, and the loss's slope in each. The update then minimises the linear
surrogate with those slopes, which has the same gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from mage_fast.base import ranks
from mage_fast.base.user_code import Hook
from mage_fast.records import CreditedRow
from mage_fast.update.batches import row_of_each_token


class Linearised(NamedTuple):
    """A loss at the current weights."""

    value: float
    slopes: Tensor  # [tokens]: its derivative by each log-prob


StepLoss: TypeAlias = Callable[[Sequence[CreditedRow], Tensor], Linearised]  # of rows and their log-probs


@dataclass(frozen=True)
class LossTokens:
    """What `--loss` is given: the sampled tokens of one optimiser step, reply after reply, on the CPU."""

    logp: Tensor  # [tokens] float32, under the current weights; the only one with a gradient
    old_logp: Tensor  # when they were sampled
    advantage: Tensor
    row: Tensor  # int64: which reply, numbered from 0 without gaps


def linearise(loss_of: Callable[[Tensor], Tensor], logp: Tensor) -> Linearised:
    """`loss_of` maps the log-probs to one number."""
    leaf = logp.clone().requires_grad_()
    loss = loss_of(leaf)
    return Linearised(loss.item(), torch.autograd.grad(loss, leaf)[0])


def users_loss(
    hook: Hook, warn: Callable[[str], None], rows: Sequence[CreditedRow], logp: Tensor
) -> Linearised:
    """Only the leading rank calls the hook, so the ranks agree even on one that is random or keeps state."""
    return ranks.from_leader(lambda: _checked_loss(hook, warn, rows, logp))


def _checked_loss(
    hook: Hook, warn: Callable[[str], None], rows: Sequence[CreditedRow], logp: Tensor
) -> Linearised:
    row, leaf = row_of_each_token(rows), logp.float().requires_grad_()
    old_logp = [each.row.logprobs[at] for each in rows for at in each.row.sampled_positions()]
    advantage = leaf.new_tensor([each.advantage for each in rows])[row]
    losses = hook(LossTokens(leaf, leaf.new_tensor(old_logp), advantage, row.unique(return_inverse=True)[1]))
    if not isinstance(losses, Tensor) or not losses.is_floating_point():
        got = f"one of {losses.dtype}" if isinstance(losses, Tensor) else f"{losses!r:.80}"
        raise hook.error(f"must return a tensor of floats, got {got}")
    if losses.shape != logp.shape:
        raise hook.error(
            f"must return a loss for each token, shape ({len(logp)},), got {tuple(losses.shape)}"
        )
    if not losses.isfinite().all():
        raise hook.error(f"returned NaN or infinity for {(~losses.isfinite()).sum()} of {len(logp)} tokens")
    with hook.blamed():
        slopes = (
            torch.autograd.grad(losses.sum(), leaf, allow_unused=True)[0] if losses.requires_grad else None
        )
    if slopes is None:
        warn(f"{hook.name} gave no token a gradient: its result does not depend on `logp`, or detaches it")
        slopes = torch.zeros_like(leaf)
    if not slopes.isfinite().all():
        raise hook.error("has a gradient that is NaN or infinite, although its values are finite")
    return Linearised(losses.detach().double().mean().item(), slopes.double() / len(logp))


def sum_by_row(logp: Tensor, rows: Sequence[CreditedRow]) -> Tensor:
    """From each token's log-prob to each reply's."""
    return logp.new_zeros(len(rows)).index_add(0, row_of_each_token(rows), logp)
