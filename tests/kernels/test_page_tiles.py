"""The tiles of a step: what each token sees through them, and how many bytes of the cache they read."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_kernels.gpu.page_tiles import Tiles
from mage_kernels.paged_attention import PageTables
from plain_tiles import distances_by_tiles

PAGE_BYTES = 2 * 8 * 128 * 2  # in one layer of Qwen3-4B


def branches(parts):
    """Each path takes some pages from the one before it, and then has its own."""
    paths, used = [[]], 0
    for kept, own in parts:
        paths.append([*paths[-1][:kept], *range(used, used := used + own)])
    return paths[1:]


def bytes_read(paths, tile_tokens):
    tiles = Tiles.of(PageTables.build(paths, [1] * len(paths)), tile_tokens).tiles
    return PAGE_BYTES * (tiles[:, 5] - tiles[:, 4]).sum().item()


@settings(max_examples=200)
@given(
    sequences=st.lists(
        st.tuples(
            st.sampled_from([0, 64, 70, 200]), st.sampled_from([0, 1, 5, 90]), st.sampled_from([1, 1, 2, 9])
        ),
        max_size=12,
    ),
    tile_tokens=st.sampled_from([1, 2, 9, 16]),
)
def test_each_token_sees_its_own_past_once(sequences, tile_tokens):
    paths = [path or [0] for path in branches([(0, 150), *(each[:2] for each in sequences)])]
    counts = [1, *(min(each[2], len(path)) for each, path in zip(sequences, paths[1:], strict=True))]
    tables, size = PageTables.build(paths, counts), sum(counts)
    pasts = [
        path[: len(path) - later] for path, n in zip(paths, counts, strict=True) for later in range(n)[::-1]
    ]
    expected = np.full((size, tables.highest_page + 1), -1)
    for row, past in zip(expected, pasts, strict=True):
        row[past] = range(len(past))[::-1]
    plan = Tiles.of(tables, tile_tokens, padded_to=size)
    assert (len(plan.tiles), len(plan.tokens)) == (size + size // 2, size)
    assert (plan.tiles[:, 1] - plan.tiles[:, 0]).max() <= tile_tokens
    assert (distances_by_tiles(plan, tables.pages.numpy(), expected.shape[1]) == expected).all()


def test_tables_that_meet_again_share_only_their_prefix():
    first, second = [*range(200)], [*range(70), 200, *range(71, 200)]
    assert bytes_read([first, second], 2) == PAGE_BYTES * (70 + 2 * 130)


@pytest.mark.parametrize(("tile_tokens", "readings"), [(16, 1), (8, 1), (4, 2), (1, 8)])
@pytest.mark.parametrize("system_prompt", [0, 300])
def test_a_groups_prefix_is_read_once_for_each_team(tile_tokens, readings, system_prompt):
    group = [(system_prompt, 2048 - system_prompt + 256), *[(2048, 256)] * 7]
    paths = branches([(0, 2048 + 256), *group[1:], *group * 15])
    assert bytes_read(paths, tile_tokens) == PAGE_BYTES * 16 * (readings * 2048 + 8 * 256)


def test_a_straggler_does_not_cost_the_next_group_its_prefix():
    paths = branches([(0, 500), (100, 1001), *[(1100, 1)] * 7])
    assert bytes_read(paths, 16) == PAGE_BYTES * (500 + 1100 + 8)
