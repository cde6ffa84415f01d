"""Pieces that the kernels share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MASKED = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-1e30)  # a running maximum starts here: from -inf, a masked block would give NaN
NO_WINDOW = 2**31 - 1


def check_floats(first: Tensor, *others: Tensor) -> None:
    for tensor in (first, *others):
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"Triton kernels need float32, float16 or bfloat16, got {tensor.dtype}")
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise TypeError(f"got {first.dtype} on {first.device} with {tensor.dtype} on {tensor.device}")


def attention_constants(query: Tensor, key: Tensor, value: Tensor, softcap: float) -> dict[str, int]:
    check_floats(query, key, value)
    return {
        "KEY_HEADS": key.shape[1],
        "GROUP": query.shape[1] // key.shape[1],
        "KEY_DIM": key.shape[2],
        "VALUE_DIM": value.shape[2],
        "KEY_WIDTH": padded_width(key.shape[2]),
        "VALUE_WIDTH": padded_width(value.shape[2]),
        "CAPPED": softcap > 0,
    }


def padded_width(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # tl.dot's smallest side


@triton.jit
def soft_cap(x, cap, CAPPED: tl.constexpr):
    if CAPPED:
        x = x / cap
        square = x * x
        # Near 0 the sigmoid form cancels, and a large cap would magnify its error.
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        x = cap * tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)
    return x


@triton.jit
def through_soft_cap(gradient, capped, cap, CAPPED: tl.constexpr):
    if CAPPED:
        gradient *= 1 - (capped / cap) * (capped / cap)
    return gradient


@triton.jit
def load_rows(tensor, rows, present, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Rows of a contiguous [any, DIM] tensor, as [rows, WIDTH] with zeros for padding. `rows` is int64."""
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(tensor + rows[:, None] * DIM + dims, present[:, None] & (dims < DIM), other=0.0)


@triton.jit
def store_rows(tensor, rows, present, block, DIM: tl.constexpr, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)[None, :]
    block = block.to(tensor.dtype.element_ty)
    tl.store(tensor + rows[:, None] * DIM + dims, block, present[:, None] & (dims < DIM))


@triton.jit
def product(a, b, total=None):
    """fp32 inputs get full precision: TF32 would put the trainer 1e-3 away from the sampler."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def fold_in_block(scores, values, largest, weight_sum, total):
    """One step of the running softmax."""
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    shrink = tl.exp(largest - new_largest)
    weights = tl.exp(scores - new_largest[:, None])
    total = product(weights, values, total * shrink[:, None])
    return new_largest, weight_sum * shrink + tl.sum(weights, 1), total
