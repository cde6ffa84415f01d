"""One advantage per row: its score against its group's, and its return against its anchor's."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from mage_fast.credit.returns import returns_and_scores, trial_total
from mage_fast.settings.config import Config
from mage_fast.trials.records import Row, Trial
from mage_kernels.backend import Backend
from mage_kernels.group_normalise import group_normalise


@dataclass(frozen=True, slots=True)
class CreditedRow:
    row: Row
    group: int
    penalty: float
    discounted_return: float
    advantage: float


def assign_credit(trials: Sequence[Trial], config: Config, backend: Backend) -> list[CreditedRow]:
    """All the trials' rows, in order. Where a group has one opponent, each opponent has its own baseline."""
    rows, groups, returns, scores = [], [], [], []
    for trial in trials:
        for row, (value, score) in zip(trial.rows, returns_and_scores(trial.episodes, config), strict=True):
            rows.append(row)
            groups.append(trial.group)
            returns.append(value)
            scores.append(score)
    penalties = [penalty(row, config) for row in rows]

    if config.algo == "rloo":
        advantages = _leave_one_out(trials, config, backend)
    else:
        net_scores = [score - cost for score, cost in zip(scores, penalties, strict=True)]
        advantages = centred(net_scores, groups, config.divide_by_std, backend)
    if config.algo not in ("grpo", "rloo"):
        # The kind is in the key so that no environment's anchor can collide with the reflections'.
        anchors = [
            (group, row.kind, row.anchor, row.episode if config.anchors == "episode" else None)
            for group, row in zip(groups, rows, strict=True)
        ]
        advantages += centred(returns, anchors, config.divide_by_std, backend)
    return list(map(CreditedRow, rows, groups, penalties, returns, advantages.tolist()))


def centred(values: Sequence[float], keys: Sequence[Hashable], divide: bool, backend: Backend) -> Tensor:
    """Each value less the mean of those with its key."""
    numbers: dict[Hashable, int] = {}
    numbered = [numbers.setdefault(key, len(numbers)) for key in keys]
    device = "cuda" if backend == "cuda" else "cpu"  # on a GPU, torch's own grouped sums do not repeat
    return group_normalise(
        torch.tensor(values, dtype=torch.float64, device=device),
        torch.tensor(numbered, dtype=torch.int64, device=device),
        divide,
        backend,
    )


def _leave_one_out(trials: Sequence[Trial], config: Config, backend: Backend) -> Tensor:
    """A row's total less its penalty, against the mean of the same over the group's other trials."""
    costs = [[penalty(row, config) for row in trial.rows] for trial in trials]
    mean_costs = [fmean(each or [0.0]) for each in costs]
    totals = [trial_total(t.episodes, config) - cost for t, cost in zip(trials, mean_costs, strict=True)]
    groups = [trial.group for trial in trials]
    sizes, margins = Counter(groups), centred(totals, groups, False, backend).tolist()
    advantages = []
    for group, margin, mean_cost, row_costs in zip(groups, margins, mean_costs, costs, strict=True):
        # x - mean of the others = (x - mean of all) * n / (n - 1)
        lead = margin * sizes[group] / max(sizes[group] - 1, 1)
        advantages += [lead + (mean_cost - cost) for cost in row_costs]
    return torch.tensor(advantages, dtype=torch.float64)


def penalty(row: Row, config: Config) -> float:
    free_tokens = config.max_reply_tokens / 2
    overlength = min(max(len(row.reply.ids) / free_tokens - 1, 0.0), 1.0)
    return config.invalid_penalty * (not row.valid) + config.length_penalty * overlength
