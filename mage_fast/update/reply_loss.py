"""Losses over the log-probs of whole replies, on the same trees and fused head as the clipped loss.

Such a loss may tie together rows that no micro-batch holds at once. So a first pass without gradients finds
its slope in each reply's log-prob, and the update then follows that tangent, whose gradient is the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from mage_fast import ranks
from mage_fast.credit.advantages import CreditedRow
from mage_fast.model.device import memory_for
from mage_fast.model.policy import Policy
from mage_fast.settings.config import Config
from mage_fast.update.batches import micro_batches


class Tangent(NamedTuple):
    """loss = intercept - the mean over the rows' tokens of advantage * log-prob"""

    rows: Sequence[CreditedRow]
    intercept: float = 0.0


ReplyLoss: TypeAlias = Callable[[Sequence[CreditedRow]], Tangent]


def count_sampled_tokens(rows: Sequence[CreditedRow]) -> int:
    return sum(len(credited.row.reply.sampled_positions()) for credited in rows)


@torch.no_grad()
def reply_logprobs(policy: Policy, rows: Sequence[CreditedRow], config: Config) -> Tensor:
    """[rows] float64, summed on the CPU: a GPU's scattered sums do not repeat."""
    totals = torch.zeros(len(rows), dtype=torch.float64)
    with memory_for("scoring replies", f"lower --micro-batch-tokens (now {config.micro_batch_tokens})"):
        for batch in micro_batches(rows, config.micro_batch_tokens, policy.device):
            if batch.is_filler:  # this policy is whole, so no other rank waits for it
                continue
            logps = policy.logprobs(batch.tree, config.temperature)
            for logp, entries in zip(logps, batch.entries, strict=True):
                totals.index_add_(0, entries.row.cpu(), logp.cpu().double())
    ranks.add_up(totals)
    return totals


def tangent_of(
    loss_of: Callable[[Tensor], Tensor], policy: Policy, rows: Sequence[CreditedRow], config: Config
) -> Tangent:
    """`loss_of` maps the rows' log-probs to a number."""
    if not rows:
        return Tangent(rows)
    logps = reply_logprobs(policy, rows, config).requires_grad_()
    loss = loss_of(logps)
    (slopes,) = torch.autograd.grad(loss, logps)
    weights = (-slopes * count_sampled_tokens(rows)).tolist()
    weighted = [replace(credited, advantage=weight) for credited, weight in zip(rows, weights, strict=True)]
    return Tangent(weighted, (loss - slopes @ logps).item())
