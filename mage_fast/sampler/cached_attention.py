"""The attention of one forward pass of the sampler, which goes through the cache's layers in order."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from mage_kernels.attention import Scoring
from mage_kernels.backend import Backend
from mage_kernels.paged_attention import PageTables, paged_attention, write_pages


@dataclass(frozen=True)
class CachedAttention:
    layers: Iterator[tuple[Tensor, Tensor]]  # the key pages and value pages of those that are left
    pages: Tensor  # of the new tokens
    tables: PageTables
    backend: Backend

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        key_pages, value_pages = next(self.layers)
        write_pages(key, value, key_pages, value_pages, self.pages, self.backend)
        return paged_attention(query, key_pages, value_pages, self.tables, scoring, self.backend)
