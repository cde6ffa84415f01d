"""Divides a step's attention into tiles: some neighbouring tokens, and a range of one page table.

Neighbouring sequences with a common prefix form a team, whose one tile reads that prefix for them all. Each
then has tiles of its own for the rest, so a token's result has one part or two.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from mage_kernels.paged_attention import PageTables
from mage_kernels.transfer import upload

_WORTH_SHARING = 64  # keys


class Tiles(NamedTuple):
    """A row of zeros in either table is idle."""

    # [tiles, 7] int64: first and end token, the lowest of their positions, where the page table starts,
    # first and end key, and which part of the tokens' results this is
    tiles: Tensor
    tokens: Tensor  # [tokens, 2] int64: position, and number of parts

    @classmethod
    def of(cls, tables: PageTables, tile_tokens: int, padded_to: int = 0) -> "Tiles":
        """Padded to a number of tokens, the shapes depend on nothing else."""
        counts, starts = np.array(tables.query_counts, dtype=int), np.array(tables.starts, dtype=int)
        first_token = np.cumsum([0, *tables.query_counts])
        cached = np.array(list(map(len, tables.tables)), dtype=int) - counts
        with_next = tables.shared_with_next or list(starmap(_shared_length, pairwise(tables.tables)))
        teams = np.array(list(_teams(with_next, first_token.tolist(), tile_tokens)), dtype=int)
        first, end, shared = teams.reshape(-1, 3).T
        lowest = np.minimum.reduceat(cached, first)
        of_teams = _table(first_token[first], first_token[end], lowest, starts[first], 0, shared, 1)

        token, sequence = np.arange(first_token[-1]), np.arange(len(counts)).repeat(counts)
        within, skipped = token - first_token[sequence], shared.repeat(end - first)[sequence]
        position, size = cached[sequence] + within, np.minimum(tile_tokens, counts[sequence] - within)
        from_each_token = _table(token, token + size, position, starts[sequence], skipped, position + size, 0)
        tiles = np.vstack([of_teams[shared > 0], from_each_token[within % tile_tokens == 0]])
        return cls(
            _uploaded(tiles, padded_to + padded_to // 2, tables),  # at worst, each two tokens are a team
            _uploaded(_table(position, 1 + (skipped > 0)), padded_to, tables),
        )


def _table(*columns: ArrayLike) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), 1)


def _uploaded(table: np.ndarray, fewest_rows: int, beside: PageTables) -> Tensor:
    idle = np.zeros((max(fewest_rows - len(table), 0), table.shape[1]), dtype=int)
    return upload(np.vstack([table, idle]), beside.pages.device)


def _teams(with_next: Sequence[int], first_token: list[int], tile_tokens: int) -> Iterator[tuple[int, ...]]:
    """First and end sequence, and the keys that they share. A sequence on its own shares none."""
    first, shared, with_next = 0, 0, [*with_next, 0, 0]
    for end in range(1, len(first_token)):
        common, ahead = with_next[end - 1], with_next[end]
        # A newcomer saves one reading of what it has in common. That may cost the members some of what
        # they share, and the newcomer what it could share with the sequence after it.
        lost = (end - first - 1) * max(shared - common, 0) + max(ahead - common, 0)
        if common >= max(_WORTH_SHARING, lost) and first_token[end + 1] - first_token[first] <= tile_tokens:
            shared = min(shared or common, common)
        else:
            yield first, end, shared
            first, shared = end, 0


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return int(np.append(np.not_equal(a[: len(b)], b[: len(a)]), True).argmax())
