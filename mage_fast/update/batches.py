"""From rows to micro-batches: token trees, with one loss entry for each sampled token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mage_fast.base import ranks
from mage_fast.base.tokens import Prompt, Tokens, covering
from mage_fast.model.choices import ChoiceColumns
from mage_fast.model.policy import Predictions, TokenTree
from mage_fast.records import CreditedRow
from mage_fast.update.tree import split_evenly, split_into_trees
from mage_kernels.head import Targets
from mage_kernels.tree_layout import TreeLayout


class _Entry(NamedTuple):
    node: int
    allowed: Tokens  # empty for the whole vocabulary
    token: int
    advantage: float
    old_logp: float
    is_prose: bool = False
    is_sampled: bool = True
    place: int = 0


@dataclass(frozen=True)
class Entries:
    """What the loss needs for each entry of one `Predictions`."""

    advantage: Tensor
    old_logp: Tensor
    is_prose: Tensor  # in a reflection, or in the reasoning before a choice
    is_sampled: Tensor  # false only for the entries that warm-up adds
    place: Tensor  # among all sampled tokens of the rows that were given


@dataclass(frozen=True)
class MicroBatch:
    tree: TokenTree
    entries: Sequence[Entries]


def row_of_each_token(rows: Sequence[CreditedRow]) -> Tensor:
    """[sampled tokens]: the row's place in `rows`."""
    counts = [len(credited.row.sampled_positions()) for credited in rows]
    return torch.repeat_interleave(torch.tensor(counts, dtype=torch.int64))


def less_tree_baseline(rows: Sequence[CreditedRow], weights: Tensor) -> Tensor:
    """Each sampled token's weight, less what the others that were drawn after the same tokens have.

    Their sum is divided by the count with its own, so a few others count for less than many do.
    """
    nodes: dict[Prompt | tuple[None, int, int], int] = {}  # a prompt, or a node and the token after it
    found = []
    for row in (credited.row for credited in rows):
        path = [nodes.setdefault(row.prompt_ids, len(nodes))]
        for token in row.reply_ids[:-1]:
            path.append(nodes.setdefault((None, path[-1], token), len(nodes)))
        found += [path[at] for at in row.sampled_positions()]
    context = torch.tensor(found)
    return weights - (context.bincount(weights)[context] - weights) / context.bincount()[context]


def micro_batches(
    rows: Sequence[CreditedRow],
    budget: int,
    device: torch.device,
    warm_up: bool = False,
    token_weights: Sequence[float] | None = None,  # for each sampled token, in place of its row's advantage
) -> Iterator[MicroBatch]:
    """This rank's share of them, which does not depend on the budget. A reply is never split."""
    trained: list[tuple[CreditedRow, Sequence[int], int]] = []
    first_place = 0
    for credited in rows:
        if positions := credited.row.sampled_positions():
            trained.append((credited, positions, first_place))
            first_place += len(positions)
    # The last sampled token is only a target, and nothing after it matters.
    by_input = covering([each.row.prompt_ids + each.row.reply_ids[: at[-1]] for each, at, _ in trained])
    own = split_evenly(by_input, ranks.count())[ranks.rank()] if ranks.count() > 1 else by_input

    for subtree in split_into_trees(own, budget):
        free: list[_Entry] = []
        chosen: list[_Entry] = []
        for sequence, path in subtree.paths.items():
            for credited, positions, first_place in (trained[number] for number in by_input[sequence]):
                for entry in _entries(credited, positions, first_place, path, token_weights):
                    (chosen if entry.allowed else free).append(entry)
        parts = [
            _head_inputs(entries, device)
            for entries in (free, _even_out(chosen) if warm_up else chosen)
            if entries
        ]
        tokens = torch.tensor(subtree.tokens, device=device)
        tree = TokenTree(tokens, TreeLayout.from_depths(subtree.depths, device), [part[0] for part in parts])
        yield MicroBatch(tree, [part[1] for part in parts])


def _entries(
    credited: CreditedRow,
    positions: Sequence[int],
    first_place: int,
    path: list[int],
    token_weights: Sequence[float] | None,
) -> Iterator[_Entry]:
    row = credited.row
    for place, at in enumerate(positions, first_place):
        node, allowed = path[len(row.prompt_ids) - 1 + at], row.allowed_ids[at] if row.allowed_ids else ()
        advantage = credited.advantage if token_weights is None else token_weights[place]
        is_prose = row.kind == "reflect" if row.allowed_ids is None else not allowed
        yield _Entry(node, allowed, row.reply_ids[at], advantage, row.logprobs[at], is_prose, True, place)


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
    softmaxes: dict[tuple[int, Tokens], int] = {}
    numbers = [softmaxes.setdefault(key, len(softmaxes)) for key in zip(node, allowed, strict=True)]
    softmax, token, *rest = (torch.tensor(column, device=device) for column in (numbers, *columns))
    nodes = torch.tensor([node for node, _ in softmaxes], device=device)
    if not allowed[0]:
        return Predictions(nodes, Targets(softmax, token)), Entries(*rest)
    choices = ChoiceColumns.of([allowed for _, allowed in softmaxes], device)
    targets = Targets(softmax, torch.searchsorted(choices.tokens, token), choices.allowed)
    return Predictions(nodes, targets, choices.tokens), Entries(*rest)
