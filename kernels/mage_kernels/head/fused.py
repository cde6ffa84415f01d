"""Per chunk of rows: a GEMM for the logits, our kernel to turn them into their gradient, two GEMMs back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels import native
from mage_kernels.backend import Backend
from mage_kernels.head.records import (
    DUAL_CLIP,
    KL_LIMIT,
    LOG_RATIO_LIMIT,
    Head,
    Objective,
    Targets,
)
from mage_kernels.logits import LogitTransform, widened
from mage_kernels.product import fastest_product, wide_product

# Each chunk streams the weight and its gradient once, which this many rows pay for.
CHUNK_ROWS = {"cpu": 1024, "cuda": 2048}

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of hidden, weight and bias


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        targets: Targets,
        objective: Objective,
        backend: Backend,
    ) -> tuple[Tensor, ...]:
        head = Head(weight, bias, transform)
        results, gradients = _run_chunks(hidden, head, targets, objective, ctx.needs_input_grad[:3], backend)
        logp, entropy, kl, loss = results.unbind()
        ctx.gradients = gradients
        ctx.mark_non_differentiable(logp, entropy, kl)
        return loss.sum(), logp, entropy, kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("the fused loss scales its gradients in place, so it has one backward pass")
        gradients = [None if made is None else made.mul_(grad_loss) for made in ctx.gradients]
        ctx.gradients = None
        return *gradients, None, None, None, None


class FusedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        targets: Targets,
        backend: Backend,
    ) -> Tensor:
        # The targets too, so that autograd refuses a backward pass after one was changed in place.
        ctx.save_for_backward(hidden, weight, bias, targets.row, targets.column, targets.allowed)
        ctx.transform, ctx.backend = transform, backend
        results, _ = _run_chunks(hidden, Head(weight, bias, transform), targets, None, [False] * 3, backend)
        return results[0].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logp: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *parts = ctx.saved_tensors
        linear = Objective(advantage=-grad_logp, entropy_coef=torch.zeros_like(grad_logp))
        head, targets = Head(weight, bias, ctx.transform), Targets(*parts)
        targets.check(hidden, head)  # a change through numpy or `.data` escapes autograd
        with torch.autocast(hidden.device.type, enabled=False):
            _, gradients = _run_chunks(hidden, head, targets, linear, ctx.needs_input_grad[:3], ctx.backend)
        return *gradients, None, None, None


def _run_chunks(
    hidden: Tensor,
    head: Head,
    targets: Targets,
    objective: Objective | None,
    wanted: Sequence[bool],
    backend: Backend,
) -> tuple[Tensor, Gradients]:
    rows, columns, chunk_rows = len(hidden), len(head.weight), CHUNK_ROWS[hidden.device.type]
    weight, results = head.weight.to(hidden.dtype), hidden.new_zeros(4, len(targets.row), dtype=torch.float32)
    row_kernel, pitch, parts = head_rows, columns, [slice(columns)]
    multiply: Callable[..., object] = partial(fastest_product, dtype=hidden.dtype)
    if backend == "triton":
        from mage_kernels.gpu import head as gpu

        row_kernel, multiply = partial(gpu.head_rows, dtype=hidden.dtype), wide_product
        pitch, parts = columns + -columns % gpu.ROW_ALIGNMENT, gpu.aligned_parts(columns)
    else:
        native.check_type(hidden := widened(hidden), torch.float32)
    grad_hidden = results.new_empty(hidden.shape) if wanted[0] else None
    grad_weight = results.new_zeros(weight.shape) if wanted[1] else None
    grad_bias = results.new_zeros(columns) if wanted[2] else None
    entry_start = torch.searchsorted(targets.row.contiguous(), torch.arange(rows + 1, device=hidden.device))
    buffer = results.new_empty(min(rows, chunk_rows), pitch)[:, :columns]
    for first in range(0, rows, chunk_rows):
        chunk = slice(first, min(first + chunk_rows, rows))
        logits = buffer[: chunk.stop - first]
        for part in parts:
            multiply(hidden[chunk], weight[part].T, out=logits[:, part])
        if head.bias is not None:
            logits += head.bias
        if targets.allowed is not None:
            logits.masked_fill_(~targets.allowed[chunk], -torch.inf)
        entries = entry_start[first : chunk.stop + 1]
        gradient = row_kernel(logits, head.transform, entries, targets.column, objective, results)
        for part in parts:
            if grad_hidden is not None:
                multiply(gradient[:, part], weight[part], out=grad_hidden[chunk], accumulate=bool(part.start))
            if grad_weight is not None:
                multiply(gradient[:, part].T, hidden[chunk], out=grad_weight[part], accumulate=True)
        if grad_bias is not None:
            grad_bias += gradient.sum(0, dtype=torch.float32)
    return results, (grad_hidden, grad_weight, grad_bias)


def head_rows(
    logits: Tensor,  # [rows, columns] float32
    transform: LogitTransform,
    entry_start: Tensor,  # [rows + 1]
    column: Tensor,  # [entries]
    objective: Objective | None,
    results: Tensor,  # [4, entries]: logp, entropy, KL and loss
) -> Tensor:
    """Returns the loss's gradient, if there is an objective, in the memory of the logits."""
    entries = len(column)
    terms = [None] * 4 if objective is None else objective.terms(entries)
    low, high, kl_coef = (*objective.ratio_bounds, objective.kl_coef) if objective else (0, 0, 0)
    column = column.contiguous()
    native.module().head_rows(
        native.rows(logits),
        transform,
        native.vector(entry_start, torch.int64, len(logits) + 1),
        native.vector(column, torch.int64, entries),
        *(native.vector(term, torch.float32, entries) for term in terms),
        (low, high, DUAL_CLIP, kl_coef, KL_LIMIT, LOG_RATIO_LIMIT),
        *(native.vector(result, torch.float32, entries) for result in results),
    )
    return logits
