"""One advantage per row: its score against its group's, plus its return against its anchor's."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from mage_fast.credit.returns import returns_and_scores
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
    """All the trials' rows, in order. A group has one opponent, so each opponent gets its own baseline."""
    rows, groups, returns, scores = [], [], [], []
    for trial in trials:
        for row, (value, score) in zip(trial.rows, returns_and_scores(trial.episodes, config), strict=True):
            rows.append(row)
            groups.append(trial.group)
            returns.append(value)
            scores.append(score)
    penalties = [penalty(row, config) for row in rows]

    def centred(values: list[float], keys: Sequence[Hashable]) -> torch.Tensor:
        numbers: dict[Hashable, int] = {}
        numbered = [numbers.setdefault(key, len(numbers)) for key in keys]
        device = "cuda" if backend == "cuda" else "cpu"  # on a GPU, torch's own grouped sums do not repeat
        return group_normalise(
            torch.tensor(values, dtype=torch.float64, device=device),
            torch.tensor(numbered, dtype=torch.int64, device=device),
            config.divide_by_std,
            backend,
        )

    # The kind is in the key so that no environment's anchor can collide with the reflections'.
    anchors = [(group, row.kind, row.anchor) for group, row in zip(groups, rows, strict=True)]
    net_scores = [score - cost for score, cost in zip(scores, penalties, strict=True)]
    advantages = centred(net_scores, groups) + centred(returns, anchors)
    return list(map(CreditedRow, rows, groups, penalties, returns, advantages.tolist()))


def penalty(row: Row, config: Config) -> float:
    free_tokens = config.max_reply_tokens / 2
    overlength = min(max(len(row.reply.ids) / free_tokens - 1, 0.0), 1.0)
    return config.invalid_penalty * (not row.valid) + config.length_penalty * overlength
