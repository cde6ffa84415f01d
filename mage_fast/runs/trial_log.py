"""The lines of trials.jsonl."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # these import torch, and a used --out should be refused before that
    from mage_fast.credit.advantages import CreditedRow
    from mage_fast.trials.records import Trial


def trial_lines(
    iteration: int, trials: Sequence["Trial"], rows: Sequence["CreditedRow"], wanted: int
) -> list[dict[str, Any]]:
    """`rows` are all the trials' rows, in order. `wanted` trials are spread evenly; below 0 means all."""
    starts = [0, *accumulate(len(trial.rows) for trial in trials)]
    logged = len(trials) if wanted < 0 else min(wanted, len(trials))
    spread = [index * len(trials) // logged for index in range(logged)]
    return [_trial_json(iteration, trials[i], rows[starts[i] : starts[i + 1]]) for i in spread]


def _trial_json(iteration: int, trial: "Trial", rows: Sequence["CreditedRow"]) -> dict[str, Any]:
    return {
        "iteration": iteration,
        "group": trial.group,
        "opponent": trial.task.opponent,
        "seat": trial.task.seat,
        "overflowed": trial.episodes[-1].overflowed,
        "rows": [_row_json(credited) for credited in rows],
    }


def _row_json(credited: "CreditedRow") -> dict[str, Any]:
    row = credited.row
    return {
        "kind": row.kind,
        "episode": row.episode,
        "anchor": row.anchor,
        "by_expert": row.by_expert,
        "prompt_ids": row.prompt,
        "reply_ids": row.reply.ids,
        "logprobs": None if row.by_expert else row.reply.logprobs,
        "allowed_ids": row.reply.allowed,
        "reply": row.text,
        "action": row.action,
        "valid": row.valid,
        "stop_reason": row.stop_reason,
        "reward": row.reward,
        "penalty": credited.penalty,
        "return": credited.discounted_return,
        "advantage": credited.advantage,
    }
