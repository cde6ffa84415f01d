"""The race of mage_kernels/sampling.py: one program reads a row of logits once, for its softmax too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mage_kernels.gpu.blocks import LOWEST, MASKED, check_floats, soft_cap
from mage_kernels.logits import LogitTransform


def triton_sample(
    logits: Tensor, keys: Tensor, transform: LogitTransform, column_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_floats(logits)
    count, columns = logits.shape
    tokens, logp = logits.new_empty(count, dtype=torch.int64), logits.new_empty(count, dtype=torch.float32)
    _sample[(count,)](
        *(logits, logits.stride(0), columns, *map(float, transform), keys, column_ids, tokens, logp),
        CAPPED=transform.softcap > 0,
        BLOCK=2048 if columns > 1024 else 256,  # the small one is for choice mode
        num_warps=8,
    )
    return tokens, logp


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _wait(token, key):
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    bits = _scramble(_scramble(token.to(tl.uint32) ^ low) + high) >> 1
    u = (bits.to(tl.float32) + 0.5) / 2147483648.0
    rest = ((0x7FFFFFFF - bits).to(tl.float32) + 0.5) / 2147483648.0  # 1 - u, which never rounds to 0
    # The short waits decide the race, and the logarithm of a number near 1 would blur them.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u / 6)))))
    return tl.where(u < 0.06, series, -tl.log(tl.minimum(rest, 0.95)))


@triton.jit(do_not_specialize=["stride", "columns"])
def _sample(
    logits, stride, columns, scale, softcap, temperature, keys, column_ids, tokens, logps,
    CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    key = tl.load(keys + row)
    # Each lane keeps its own softmax and its own best column, so the loop needs no reduction.
    largest, weight_sum = tl.full([BLOCK], LOWEST, tl.float32), tl.zeros([BLOCK], tl.float32)
    best, best_z = tl.full([BLOCK], MASKED, tl.float32), tl.full([BLOCK], MASKED, tl.float32)
    best_token = tl.zeros([BLOCK], tl.int32)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + row * stride + at, at < columns, other=0.0).to(tl.float32)
        z = soft_cap(logit * scale, softcap, CAPPED) / temperature
        z = tl.where((at < columns) & (logit != MASKED), z, MASKED)
        token = at
        if column_ids is not None:
            token = tl.load(column_ids + at, at < columns, other=0).to(tl.int32)
        score = z - tl.log(_wait(token, key))
        wins = score > best
        best, best_z, best_token = (
            tl.where(wins, score, best),
            tl.where(wins, z, best_z),
            tl.where(wins, token, best_token),
        )
        new_largest = tl.where(z > largest, z, largest)
        largest, weight_sum = (
            new_largest,
            weight_sum * tl.exp(largest - new_largest) + tl.exp(z - new_largest),
        )
    top = tl.max(largest)
    is_winner = tl.arange(0, BLOCK) == tl.argmax(best, 0)
    tl.store(tokens + row, tl.sum(tl.where(is_winner, best_token, 0)).to(tl.int64))
    log_sum = tl.log(tl.sum(weight_sum * tl.exp(largest - top)))  # keeps a NaN
    tl.store(logps + row, (tl.sum(tl.where(is_winner, best_z, 0.0)) - top) - log_sum)
