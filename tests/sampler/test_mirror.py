"""The copy of the page tables that a GPU keeps."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_inputs import random_heads
from mage_fast.sampler import mirror
from mage_fast.sampler.mirror import TableMirror
from mage_fast.sampler.pages import empty_table
from mage_kernels.attention import Scoring
from mage_kernels.paged_attention import paged_attention

CACHE = SimpleNamespace(max_context=40, capacity=1000, device=torch.device("cpu"))
changes = st.dictionaries(
    st.integers(0, 4), st.tuples(st.integers(0, 30), st.integers(1, 10)), min_size=1, max_size=3
)


def table_of(pages):
    table = empty_table()
    table.extend(pages)
    return table


@settings(max_examples=100)
@given(steps=st.lists(changes, min_size=1, max_size=12))
def test_it_follows_tables_that_are_cut_extended_and_left_out(steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mirror, "MAX_STEP_TABLES", 3)
        copy, tables, used = TableMirror(CACHE), [empty_table() for _ in range(5)], 0
    for step in steps:
        for number, (kept, added) in step.items():
            del tables[number][kept:]
            tables[number].extend(range(used, used := used + added))
        laid = copy.update([tables[number] for number in step], [1] * len(step))
        for table, start in zip(laid.tables, laid.starts, strict=True):
            assert laid.pages[start : start + len(table)].tolist() == table.tolist()


def test_only_what_has_changed_is_copied():
    copy, tables = TableMirror(CACHE), [table_of(range(30)), table_of(range(20))]
    pages = copy.update(tables, [1, 1]).pages.fill_(-1)
    tables[0].append(30)
    del tables[1][10:]
    tables[1].extend([31, 32])
    copy.update(tables, [1, 2])
    assert pages[pages >= 0].tolist() == [30, 31, 32]


@given(pairs=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2), st.integers(0, 2)), max_size=8))
def test_a_common_prefix_is_found_whatever_it_was_before(pairs):
    table = empty_table()
    for shared, own, others in pairs:
        del table[:]
        table.extend([*range(shared), *range(10, 10 + own)])
        assert table.shared_with(table_of([*range(shared), *range(20, 20 + others)])) == shared


def test_a_common_prefix_is_found_in_a_few_comparisons_and_then_confirmed_in_two():
    class Counted(list):
        def __getitem__(self, at):
            reads.append(at)
            return super().__getitem__(at)

    reads, table, other = [], table_of(range(2**15 - 1)), Counted([*range(20_000), *[-1] * 20_000])
    assert (table.shared_with(other), len(reads)) == (20_000, 1 + 15)
    assert (table.shared_with(other), reads[16:]) == (20_000, [20_000, 19_999])


def test_a_table_cannot_run_into_the_next_row():
    with pytest.raises(ValueError, match="sequences of 40 tokens"):
        TableMirror(CACHE).update([table_of(range(41))], [1])


def test_kernels_that_need_the_tables_end_to_end_refuse_it(backend):
    tables = TableMirror(CACHE).update([table_of([0]), table_of([1])], [1, 1])
    with pytest.raises(ValueError, match="gaps"):
        paged_attention(*random_heads(2, 1000, (1, 1, 8, 8)), tables, Scoring(1.0), backend)
