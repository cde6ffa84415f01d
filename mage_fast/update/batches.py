"""From rows to micro-batches: token trees, with one loss entry for each sampled token."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mage_fast import ranks
from mage_fast.credit.advantages import CreditedRow
from mage_fast.model.choices import ChoiceColumns
from mage_fast.model.policy import Predictions, TokenTree
from mage_fast.tokens import Tokens
from mage_fast.update.tree import Subtree, even_budget, split_into_trees
from mage_kernels.head import Targets
from mage_kernels.tree_layout import TreeLayout


class _Entry(NamedTuple):
    node: int
    allowed: Tokens  # empty for the whole vocabulary
    token: int
    advantage: float
    old_logp: float
    is_reflection: bool = False
    is_sampled: bool = True
    row: int = 0


@dataclass(frozen=True)
class Entries:
    """What the loss needs for each entry of one `Predictions`."""

    advantage: Tensor
    old_logp: Tensor
    is_reflection: Tensor
    is_sampled: Tensor  # false only for the entries that warm-up adds
    row: Tensor  # its place among the rows that were given


@dataclass(frozen=True)
class MicroBatch:
    tree: TokenTree
    entries: Sequence[Entries]
    is_filler: bool = False  # another rank's, run without effect so that all make as many passes


def micro_batches(
    rows: Sequence[CreditedRow], budget: int, device: torch.device, warm_up: bool = False
) -> Iterator[MicroBatch]:
    """This rank's share of them."""
    by_input: dict[Tokens, list[tuple[int, Sequence[int]]]] = defaultdict(list)
    for number, credited in enumerate(rows):
        row = credited.row
        if positions := row.reply.sampled_positions():
            # The last sampled token is only a target, and nothing after it matters.
            by_input[row.prompt + row.reply.ids[: positions[-1]]].append((number, positions))

    for subtree, is_filler in _own_trees(by_input, budget):
        free: list[_Entry] = []
        chosen: list[_Entry] = []
        for sequence, path in subtree.paths.items():
            for number, positions in by_input[sequence]:
                entries = _entries(rows[number], number, positions, path)
                (free if rows[number].row.reply.allowed is None else chosen).extend(entries)
        parts = [
            _head_inputs(entries, device)
            for entries in (free, _even_out(chosen) if warm_up else chosen)
            if entries
        ]
        tokens = torch.tensor(subtree.tokens, device=device)
        tree = TokenTree(tokens, TreeLayout.from_depths(subtree.depths, device), [part[0] for part in parts])
        yield MicroBatch(tree, [part[1] for part in parts], is_filler)


def _own_trees(sequences: Collection[Tokens], budget: int) -> Iterator[tuple[Subtree, bool]]:
    count = ranks.count()
    if count == 1:
        yield from ((tree, False) for tree in split_into_trees(sequences, budget))
        return
    trees = list(split_into_trees(sequences, even_budget(sequences, budget, count)))
    for first in range(0, len(trees), count):
        is_filler = first + ranks.rank() >= len(trees)
        yield trees[first if is_filler else first + ranks.rank()], is_filler


def _entries(
    credited: CreditedRow, number: int, positions: Sequence[int], path: list[int]
) -> Iterator[_Entry]:
    row, reply, is_reflection = credited.row, credited.row.reply, credited.row.kind == "reflect"
    for at in positions:
        node, allowed = path[len(row.prompt) - 1 + at], reply.allowed[at] if reply.allowed else ()
        yield _Entry(
            node, allowed, reply.ids[at], credited.advantage, reply.logprobs[at], is_reflection, True, number
        )


def _even_out(entries: list[_Entry]) -> list[_Entry]:
    """Warm-up weighs each allowed token equally, whichever was sampled."""
    return [
        entry._replace(token=token, advantage=1 / len(entry.allowed), is_sampled=token == entry.token)
        for entry in entries
        for token in entry.allowed
    ]


def _head_inputs(entries: list[_Entry], device: torch.device) -> tuple[Predictions, Entries]:
    """The head runs once for each node and set of allowed tokens, however many entries share them."""
    node, allowed, *columns = zip(*sorted(entries), strict=True)
    head_rows: dict[tuple[int, Tokens], int] = {}
    row_of_entry = [head_rows.setdefault(key, len(head_rows)) for key in zip(node, allowed, strict=True)]
    row, token, *rest = (torch.tensor(column, device=device) for column in (row_of_entry, *columns))
    nodes = torch.tensor([node for node, _ in head_rows], device=device)
    if not allowed[0]:
        return Predictions(nodes, Targets(row, token)), Entries(*rest)
    choices = ChoiceColumns.of([allowed for _, allowed in head_rows], device)
    targets = Targets(row, torch.searchsorted(choices.tokens, token), choices.allowed)
    return Predictions(nodes, targets, choices.tokens), Entries(*rest)
