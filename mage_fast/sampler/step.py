"""The inputs of one forward pass of the sampler."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mage_fast.sampler.pages import PageTable
from mage_kernels.paged_attention import PageTables
from mage_kernels.transfer import upload


class Step(NamedTuple):
    inputs: Tensor  # [3, new tokens]: each one's id, position and page
    tables: PageTables

    @classmethod
    def of(
        cls, tokens: Sequence[int], tables: Sequence[PageTable], counts: Sequence[int], device: torch.device
    ) -> "Step":
        """The tokens fill the last `counts` pages of each table."""
        positions: list[int] = []
        pages: list[int] = []
        for table, count in zip(tables, counts, strict=True):
            positions += range(len(table) - count, len(table))
            pages += table[-count:]
        return cls(upload([tokens, positions, pages], device), PageTables.build(tables, counts, device))
