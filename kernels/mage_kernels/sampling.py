"""Draws one token per row as a pure function of the row's key.

The rule is an exponential race: token t waits -log(1 - u) / p(t), with u a hash of (key, t), and the
shortest wait wins. Rounding in the logits changes the winner only in a near tie, whereas inverting
the cumulative distribution would move every boundary in the tail.
"""

import torch
from torch import Tensor

from mage_kernels import cuda, native
from mage_kernels.backend import Backend
from mage_kernels.logits import LogitTransform, log_softmax, widened

_LOW_32 = 0xFFFFFFFF


def sample(
    logits: Tensor,  # [rows, columns]; may be overwritten
    keys: Tensor,  # [rows] int64, well mixed
    transform: LogitTransform,
    backend: Backend,
    column_ids: Tensor | None = None,  # [columns]: each column's token, if not its index
    allowed: Tensor | None = None,  # [rows, columns] bool
) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-prob, which is NaN if the allowed logits hold a NaN."""
    count, columns = logits.shape
    if columns == 0:
        raise ValueError("there is no token to sample from")
    if allowed is not None and backend != "cuda":
        logits.masked_fill_(~allowed, -torch.inf)
    if backend == "reference":
        return reference_sample(logits, keys, transform, column_ids)
    logits = native.with_contiguous_rows(logits)
    if backend == "triton":
        from mage_kernels.gpu.sampling import triton_sample

        native.check_vector(keys, torch.int64, count)
        native.check_vector(column_ids, torch.int64, columns)
        return triton_sample(logits, keys, transform, column_ids)
    tokens, logp = logits.new_empty(count, dtype=torch.int64), logits.new_empty(count, dtype=torch.float32)
    if backend == "cuda":
        native.check_vector(keys, torch.int64, count)
        native.check_vector(column_ids, torch.int64, columns)
        native.check_vector(allowed, torch.bool, count * columns)
        layout = cuda.FLOAT_CODES[logits.dtype], logits.stride(0), count, columns
        cuda.launch("sample_rows", logits, *layout, *transform, keys, column_ids, allowed, tokens, logp)
        return tokens, logp
    logits = widened(logits)
    native.module().sample_rows(
        native.rows(logits),
        transform,
        native.vector(keys, torch.int64, count),
        native.vector(column_ids, torch.int64, columns),
        tokens.data_ptr(),
        logp.data_ptr(),
    )
    return tokens, logp


def reference_sample(
    logits: Tensor, keys: Tensor, transform: LogitTransform, column_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    ids = torch.arange(logits.shape[1], device=logits.device) if column_ids is None else column_ids
    low, high = keys[:, None] & _LOW_32, (keys[:, None] >> 32) & _LOW_32
    bits = _scramble((_scramble(ids ^ low) + high) & _LOW_32) >> 1
    wait = -torch.log1p(-(bits.double() + 0.5) / 2**31)
    logp = log_softmax(logits, transform)
    winner = (logp - wait.log()).argmax(-1)
    return ids[winner], logp.gather(1, winner[:, None])[:, 0]


def keep_likeliest(logits: Tensor, transform: LogitTransform, top_k: int, top_p: float) -> Tensor:
    """Masks all but the top k (0 keeps all), then all but the fewest that hold `top_p` of what is left."""
    top, columns = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p < 1:
        p = log_softmax(top, transform).exp()
        top = top.masked_fill(p.cumsum(-1) - p >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(1, columns, top)


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32
    return x ^ (x >> 16)
