"""Paged attention with split keys.

A tile's lanes are the (token, head) pairs of one sequence that share a key head, so each page is read once
for them all. When there are too few tiles to fill the GPU, each one's keys are split among several
programs, and a second kernel merges their results.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mage_kernels.attention import Scoring
from mage_kernels.gpu.blocks import (
    LOWEST,
    MASKED,
    NO_WINDOW,
    attention_constants,
    check_floats,
    fold_in_block,
    load_rows,
    needs_small_blocks,
    product,
    soft_cap,
    store_rows,
)
from mage_kernels.native import with_contiguous_rows
from mage_kernels.paged_attention import PageTables
from mage_kernels.transfer import upload

_BUSY_PROGRAMS = 512  # about four for each of an H100's multiprocessors
_MAX_SPLITS = 16
_WRITE_BLOCK = 1024


def triton_paged_attention(
    query: Tensor, key_pages: Tensor, value_pages: Tensor, tables: PageTables, scoring: Scoring
) -> Tensor:
    if not (key_pages.is_contiguous() and value_pages.is_contiguous()):
        raise ValueError("the cache's pages must be contiguous")
    constants = attention_constants(query, key_pages, value_pages, scoring.softcap)
    tokens, heads, _ = query.shape
    small, only_decodes = needs_small_blocks(key_pages, value_pages), tokens == len(tables.query_counts)
    lanes = 16 if small or only_decodes else 64
    tiles = _tiles(tables, constants["GROUP"], lanes)
    splits = min(triton.cdiv(_BUSY_PROGRAMS, len(tiles) * constants["KEY_HEADS"]), _MAX_SPLITS)

    partial = query.new_empty(tokens, heads, splits, value_pages.shape[2], dtype=torch.float32)
    log_sum_exp = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend[len(tiles), constants["KEY_HEADS"], splits](
        query.contiguous(),
        key_pages,
        value_pages,
        tables.query_start,
        tables.page_start,
        tables.pages,
        tiles,
        float(scoring.scale),
        float(scoring.softcap),
        min(scoring.window or NO_WINDOW, NO_WINDOW),
        partial,
        log_sum_exp,
        **constants,
        LANES=lanes,
        KEYS=16 if small else 32,
        num_warps=4,
        num_stages=2,
    )
    out = query.new_empty(tokens, heads, value_pages.shape[2])
    widths = constants["VALUE_DIM"], constants["VALUE_WIDTH"]
    _merge[(tokens * heads,)](partial, log_sum_exp, splits, out, *widths, _MAX_SPLITS)
    return out


def triton_write_pages(
    key: Tensor, value: Tensor, key_pages: Tensor, value_pages: Tensor, pages: Tensor
) -> None:
    """In one launch, where torch takes two."""
    check_floats(key, value, key_pages, value_pages)
    for new, pool in ((key, key_pages), (value, value_pages)):
        if new.shape != (len(pages), *pool.shape[1:]) or not pool.is_contiguous():
            raise ValueError(f"{tuple(new.shape)} cannot fill {len(pages)} pages of {tuple(pool.shape)}")
    key, value = (with_contiguous_rows(each.flatten(1)) for each in (key, value))
    widths = key.shape[1], value.shape[1]
    _write_pages[len(pages), triton.cdiv(max(widths), _WRITE_BLOCK)](
        *(key, value, key.stride(0), value.stride(0), key_pages, value_pages, pages.contiguous()),
        *(*widths, _WRITE_BLOCK),
    )


@triton.jit(do_not_specialize_on_alignment=["pages"])
def _write_pages(
    keys, values, key_stride, value_stride, key_pages, value_pages, pages,
    KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(pages + token).to(tl.int64)
    tl.store(key_pages + page * KEYS + at, tl.load(keys + token * key_stride + at, at < KEYS), at < KEYS)
    value = tl.load(values + token * value_stride + at, at < VALUES)
    tl.store(value_pages + page * VALUES + at, value, at < VALUES)


def _tiles(tables: PageTables, group: int, lanes: int) -> Tensor:
    """[tiles, 2]: each one's sequence, and its first lane there."""
    if (group, lanes) not in tables.plans:
        counts = enumerate(tables.query_counts)
        tiles = [(sequence, lane) for sequence, count in counts for lane in range(0, count * group, lanes)]
        tables.plans[group, lanes] = upload(np.array(tiles, dtype=np.int32), tables.pages.device)
    return tables.plans[group, lanes]


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries, keys, values, query_start, page_start, pages, tiles, scale, softcap, window,
    partials, log_sum_exps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAPPED: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    key_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    sequence, first_lane = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    first_token, first_page = tl.load(query_start + sequence), tl.load(page_start + sequence)
    new_tokens = tl.load(query_start + sequence + 1) - first_token
    cached = (tl.load(page_start + sequence + 1) - first_page).to(tl.int32) - new_tokens

    lane = first_lane + tl.arange(0, LANES)
    position, present = cached + lane // GROUP, lane < new_tokens * GROUP
    rows = ((first_token + lane // GROUP).to(tl.int64) * KEY_HEADS + key_head) * GROUP + lane % GROUP
    query = load_rows(queries, rows, present, KEY_DIM, KEY_WIDTH)

    begin = tl.maximum(cached + first_lane // GROUP + 1 - window, 0)
    end = cached + tl.minimum((first_lane + LANES - 1) // GROUP + 1, new_tokens)
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(begin + share, end)

    largest, weight_sum = tl.full([LANES], LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    total = tl.zeros([LANES, VALUE_WIDTH], tl.float32)
    for start in range(begin, end, KEYS):
        at = start + tl.arange(0, KEYS)
        key_rows = tl.load(pages + first_page + at, at < end, other=0).to(tl.int64) * KEY_HEADS + key_head
        key = load_rows(keys, key_rows, at < end, KEY_DIM, KEY_WIDTH)
        value = load_rows(values, key_rows, at < end, VALUE_DIM, VALUE_WIDTH)
        distance = position[:, None] - at[None, :]
        seen = (at < end)[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(seen, soft_cap(product(query, tl.trans(key)) * scale, softcap, CAPPED), MASKED)
        largest, weight_sum, total = fold_in_block(scores, value, largest, weight_sum, total)

    # A split that saw no key keeps the lowest maximum, and so gets no weight in the merge.
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    store_rows(partials, rows * splits + split, present, total / weight_sum[:, None], VALUE_DIM, VALUE_WIDTH)
    tl.store(log_sum_exps + rows * splits + split, largest + tl.log(weight_sum), present)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials, log_sum_exps, splits, outs, DIM: tl.constexpr, WIDTH: tl.constexpr, MAX_SPLITS: tl.constexpr
):  # fmt: skip
    row, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SPLITS), tl.arange(0, WIDTH)
    log_sum_exp = tl.load(log_sum_exps + row * splits + split, split < splits, other=MASKED)
    weight = tl.exp(log_sum_exp - tl.max(log_sum_exp))
    partial = load_rows(partials, row * splits + split, split < splits, DIM, WIDTH)
    out = tl.sum(partial * weight[:, None], 0) / tl.sum(weight)
    tl.store(outs + row * DIM + dims, out.to(outs.dtype.element_ty), dims < DIM)
