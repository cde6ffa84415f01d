"""A copy of the page tables on the GPU. A step uploads only what has changed in them."""

from collections import OrderedDict
from collections.abc import Sequence

import torch

from mage_fast.sampler.cache import KeyValueCache
from mage_fast.sampler.pages import MAX_STEP_TABLES, PageTable, empty_table
from mage_kernels.paged_attention import PageTables
from mage_kernels.transfer import upload


class TableMirror:
    """Each table has a row, until it has been out of the steps for longest and another needs one."""

    def __init__(self, cache: KeyValueCache) -> None:
        self._cache, self._width = cache, cache.max_context
        self._pages = torch.empty(MAX_STEP_TABLES * self._width, dtype=torch.int32, device=cache.device)
        # By id: where its row starts, and the table itself, so that no other can get that id.
        rows = [(row * self._width, empty_table()) for row in range(MAX_STEP_TABLES)]
        self._rows = OrderedDict((id(table), (start, table)) for start, table in rows)

    def update(self, tables: Sequence[PageTable], counts: Sequence[int]) -> PageTables:
        if len(tables) > len(self._rows) or max(map(len, tables)) > self._width:
            raise ValueError(f"a step takes up to {len(self._rows)} sequences of {self._width} tokens")
        starts, places, pages = list(map(self._start_of, tables)), list[int](), empty_table()
        for table, start in zip(tables, starts, strict=True):
            places += range(start + table.mirrored, start + len(table))
            pages += table[table.mirrored :]
            table.mirrored = len(table)
        self._pages.index_copy_(0, upload(places, self._pages.device), upload(pages, self._pages.device))
        shared = list(map(PageTable.shared_with, tables, tables[1:]))
        return PageTables(tables, counts, self._pages, starts, self._cache.capacity - 1, shared)

    def _start_of(self, table: PageTable) -> int:
        if id(table) not in self._rows:
            _, (start, _) = self._rows.popitem(last=False)
            self._rows[id(table)], table.mirrored = (start, table), 0
        self._rows.move_to_end(id(table))
        return self._rows[id(table)][0]
