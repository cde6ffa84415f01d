"""metrics.jsonl and trials.jsonl: the lines that an iteration adds, and their repair when a run resumes."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from mage_fast.base.nesting import parse_json
from mage_fast.records import CreditedRow, Trial
from mage_fast.store.writing import replacing

DEFAULT_LOG_TOKENS = 2**17  # in an iteration. Each row has its whole context, so a long trial has very many


def append_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.writelines(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def trial_lines(
    iteration: int, trials: Sequence[Trial], rows: Sequence[CreditedRow], wanted: int, is_limited: bool
) -> list[dict[str, Any]]:
    """`rows` are all the trials', in order. The `wanted` trials are spread evenly; below 0 means all.

    Under the limit, it takes the trials that fit whole, or else the first rows of one.
    """
    starts = [0, *accumulate(len(trial.rows) for trial in trials)]
    logged = len(trials) if wanted < 0 else min(wanted, len(trials))
    lines: list[dict[str, Any]] = []
    room = DEFAULT_LOG_TOKENS
    for at in (index * len(trials) // logged for index in range(logged)):
        own = rows[starts[at] : starts[at + 1]]
        sizes = [0, *accumulate(len(each.row.prompt_ids) + len(each.row.reply_ids) for each in own)]
        if not is_limited or sizes[-1] <= room:
            lines.append(_trial_line(iteration, trials[at], own))
            room -= sizes[-1]
        elif not lines:
            kept = max(sum(size <= room for size in sizes[1:]), 1)
            return [_trial_line(iteration, trials[at], own[:kept]) | {"rows_left_out": len(own) - kept}]
    return lines


def cut_back(path: Path, iteration: int, size_then: int) -> str | None:
    """Leaves the whole lines up to `iteration`, as a run writes them. Returns what was amiss, if anything."""
    if not path.exists():
        return "is missing, and will have a gap" if size_then else None
    size, is_as_written, is_damaged = 0, True, False
    for line, tidy in _lines_up_to(path, iteration):
        is_as_written &= line == tidy
        is_damaged |= bool(line.strip()) and not tidy
        size += len(tidy)
    is_short = size < size_then
    if is_as_written:
        os.truncate(path, size)
    else:
        if is_damaged and is_short:  # a killed run's half line is no loss
            with open(path, "rb") as original, replacing(path.with_name(f"{path.name}.damaged")) as copy:
                shutil.copyfileobj(original, copy)
        with replacing(path) as mended:
            mended.writelines(tidy for _, tidy in _lines_up_to(path, iteration))
    if is_short:
        return "has lost lines since the checkpoint, and will have a gap" + (
            f"; {path.name}.damaged has what could not be read" if is_damaged else ""
        )
    return None


def last_iteration(path: Path) -> int | None:
    """Of a log that `cut_back` has mended."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return parse_json(lines[-1])["iteration"] if lines else None


def _lines_up_to(path: Path, iteration: int) -> Iterator[tuple[bytes, bytes]]:
    """Each as it is, and as it should be: empty if it is no record."""
    with open(path, "rb") as file:
        for line in file:
            try:
                if parse_json(line)["iteration"] > iteration:
                    return
            except (ValueError, LookupError, TypeError):
                yield line, b""
            else:
                yield line, line.removeprefix(b"\xef\xbb\xbf").strip() + b"\n"


def _trial_line(iteration: int, trial: Trial, rows: Sequence[CreditedRow]) -> dict[str, Any]:
    return {
        "iteration": iteration,
        "group": trial.group,
        **({} if trial.env is None else {"env": trial.env}),
        "opponent": trial.opponent,
        "seat": trial.seat,
        "overflowed": trial.episodes[-1].overflowed,
        "rows": [_row_line(credited) for credited in rows],
    }


def _row_line(credited: CreditedRow) -> dict[str, Any]:
    row = credited.row
    return {
        "kind": row.kind,
        "episode": row.episode,
        "anchor": row.anchor,
        "by_expert": row.by_expert,
        "prompt_ids": tuple(row.prompt_ids),
        "reply_ids": row.reply_ids,
        "logprobs": None if row.by_expert else row.logprobs,
        "allowed_ids": row.allowed_ids,
        "reply": row.reply,
        "action": row.action,
        "valid": row.valid,
        "stop_reason": row.stop_reason,
        "reward": row.reward,
        "penalty": row.penalty,
        "return": credited.discounted_return,
        "advantage": credited.advantage,
    }
