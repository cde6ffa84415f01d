"""The fused head's row kernel: one program reads a row of logits twice, and leaves its gradient there."""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from mage_kernels.gpu.blocks import LOWEST, MASKED, check_floats, soft_cap, through_soft_cap
from mage_kernels.head import records
from mage_kernels.head.records import Objective
from mage_kernels.logits import LogitTransform

ROW_ALIGNMENT = 16  # rows padded to this are read in whole vectors, whatever the vocabulary's size
_DUAL_CLIP, _KL_LIMIT = tl.constexpr(records.DUAL_CLIP), tl.constexpr(records.KL_LIMIT)
_LOG_RATIO_LIMIT = tl.constexpr(records.LOG_RATIO_LIMIT)
_ENTRY_BLOCK = tl.constexpr(32)


def aligned_parts(columns: int) -> list[slice]:
    """cuBLAS keeps its fast kernels for aligned sizes. The last few columns go apart, uncopied."""
    bounds = sorted({0, columns - columns % ROW_ALIGNMENT, columns})
    return [slice(*pair) for pair in pairwise(bounds)]


def head_rows(
    logits: Tensor,  # [rows, columns] float32, cut from rows that are padded to ROW_ALIGNMENT
    transform: LogitTransform,
    entry_start: Tensor,
    column: Tensor,
    objective: Objective | None,
    results: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """As `mage_kernels.head.fused.head_rows`. A row's gradient is in `dtype`, from where the row starts."""
    gradient = logits.view(dtype)[:, : logits.shape[1]]
    check_floats(gradient)
    rows, columns = logits.shape
    pitch = logits.stride(0)
    stored = logits.untyped_storage().nbytes() // logits.element_size() - int(logits.storage_offset())
    if logits.stride(1) != 1 or pitch != columns + -columns % ROW_ALIGNMENT or stored < rows * pitch:
        raise ValueError(f"rows of logits must be padded to a multiple of {ROW_ALIGNMENT}")
    terms = [None] * 4 if objective is None else objective.terms(len(column))
    _head_rows[(rows,)](
        logits,
        gradient,
        pitch,
        gradient.stride(0),
        columns,
        *map(float, transform),
        entry_start,
        column.contiguous(),
        *terms,
        *map(float, (*objective.ratio_bounds, objective.kl_coef) if objective else (0, 0, 0)),
        results,
        len(column),
        torch.empty_like(results[0]),
        CAPPED=transform.softcap > 0,
        BLOCK=4096 if columns > 1024 else 256,  # the small one is for choice mode
        num_warps=8,
    )
    return gradient


@triton.jit
def _tempered(logit, scale, softcap, temperature, CAPPED: tl.constexpr):
    return tl.where(logit == MASKED, MASKED, soft_cap(logit * scale, softcap, CAPPED) / temperature)


@triton.jit
def _load_logits(row, at, pitch, columns):
    return tl.where(at < columns, tl.load(row + at, at < pitch, other=0.0).to(tl.float32), MASKED)


@triton.jit
def _at_most(x, limit):
    """Unlike tl.minimum it keeps a NaN, which must reach the check that skips the step."""
    return tl.where(x > limit, limit, x)


@triton.jit(do_not_specialize=["columns", "entries"])
def _head_rows(
    logits, gradients, pitch, gradient_pitch, columns, scale, softcap, temperature,
    entry_start, targets, advantages, entropy_coefs, old_logps, ref_logps, clip_low, clip_high, kl_coef,
    results, entries, slopes,
    CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = logits + tl.program_id(0).to(tl.int64) * pitch
    first, last = tl.load(entry_start + tl.program_id(0)), tl.load(entry_start + tl.program_id(0) + 1)

    largest, weight_sum, weighted_sum = tl.full([], LOWEST, tl.float32), 0.0, 0.0
    for start in range(0, pitch, BLOCK):
        logit = _load_logits(row, start + tl.arange(0, BLOCK), pitch, columns)
        z = _tempered(logit, scale, softcap, temperature, CAPPED)
        new_largest = tl.maximum(largest, tl.max(z))
        drop, weight = largest - new_largest, tl.exp(z - new_largest)
        weighted_sum = (weighted_sum + drop * weight_sum) * tl.exp(drop)
        weighted_sum += tl.sum(weight * tl.where(z == MASKED, 0.0, z - new_largest))
        largest, weight_sum = new_largest, weight_sum * tl.exp(drop) + tl.sum(weight)
    log_sum = tl.log(weight_sum)
    entropy = log_sum - weighted_sum / weight_sum

    total_slope, total_entropy_coef = 0.0, 0.0
    for block_start in range(first, last, _ENTRY_BLOCK):
        entry = block_start + tl.arange(0, _ENTRY_BLOCK)
        own = entry < last
        target_logit = tl.load(row + tl.load(targets + entry, own, other=0)).to(tl.float32)
        target_z = _tempered(target_logit, scale, softcap, temperature, CAPPED)
        logp = _at_most(tl.where(own, (target_z - largest) - log_sum, 0.0), 0.0)
        tl.store(results + entry, logp, own)
        tl.store(results + entries + entry, entropy + tl.zeros_like(logp), own)
        if advantages is not None:
            advantage = tl.load(advantages + entry, own, other=0.0)
            entropy_coef = tl.load(entropy_coefs + entry, own, other=0.0)
            loss, slope = -advantage * logp, -advantage
            if old_logps is not None:
                ratio = tl.exp(_at_most(logp - tl.load(old_logps + entry, own, other=0.0), _LOG_RATIO_LIMIT))
                bounded = _at_most(ratio, tl.where(advantage >= 0, clip_high, _DUAL_CLIP))
                bounded = tl.where((advantage < 0) & (bounded < clip_low), clip_low, bounded)
                loss = -advantage * bounded
                slope = tl.where(bounded == ratio, loss, 0 * loss)
            if ref_logps is not None:
                d = _at_most(tl.load(ref_logps + entry, own, other=0.0) - logp, _LOG_RATIO_LIMIT)
                # Early in a run d is tiny, and exp(d) - d - 1 would be all rounding.
                series = d * d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d / 120)))
                kl = _at_most(tl.where(d * d < 0.01, series, tl.exp(d) - d - 1), _KL_LIMIT)
                tl.store(results + 2 * entries + entry, kl, own)
                loss += kl_coef * kl
                slope += tl.where(kl == _KL_LIMIT, 0.0, -kl_coef * (kl + d))
            tl.store(results + 3 * entries + entry, loss - entropy_coef * entropy, own)
            tl.store(slopes + entry, slope, own)
            total_slope += tl.sum(slope)
            total_entropy_coef += tl.sum(entropy_coef)

    if advantages is not None:
        tl.debug_barrier()  # other threads read the slopes, and overwrite the targets' logits
        for start in range(0, pitch, BLOCK):
            at = start + tl.arange(0, BLOCK)
            z = _tempered(_load_logits(row, at, pitch, columns), scale, softcap, temperature, CAPPED)
            masked = z == MASKED
            z = tl.where(masked, largest, z)
            all_logp = (z - largest) - log_sum
            gradient = tl.exp(all_logp) * (total_entropy_coef * (all_logp + entropy) - total_slope)
            # Added before rounding: at a likely target the two parts nearly cancel.
            for one in range(first, last):
                gradient += tl.where(at == tl.load(targets + one).to(tl.int32), tl.load(slopes + one), 0.0)
            gradient = through_soft_cap(gradient * (scale / temperature), z * temperature, softcap, CAPPED)
            tl.debug_barrier()  # other threads have read the logits that this overwrites
            into = gradients + tl.program_id(0).to(tl.int64) * gradient_pitch + at
            tl.store(into, tl.where(masked, 0.0, gradient).to(gradients.dtype.element_ty), at < pitch)
