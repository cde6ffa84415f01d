"""The steps of a layer between its matrix products, each in one pass over memory and computed in fp32.

A norm's backward pass leaves partial sums of its weight's gradient, for torch to add: so no atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels.gpu.blocks import check_floats
from mage_kernels.native import with_contiguous_rows

_ROWS_PER_SUM = 8
_GATE_BLOCK = 1024
# SiLU is x * sigmoid(x), and GELU's tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR, _CUBIC = tl.constexpr(1.5957691216), tl.constexpr(0.044715 * 1.5957691216)


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        residual, update = residual.contiguous(), None if update is None else update.contiguous()
        summed = residual.view_as(residual) if update is None else torch.empty_like(residual)
        normed = torch.empty_like(residual, dtype=dtype)
        check_floats(normed)
        _add_norm[(len(residual),)](
            residual, update, weight, epsilon, summed, normed, **_row_constants(weight)
        )
        ctx.save_for_backward(summed, weight)
        ctx.epsilon, ctx.update_dtype = epsilon, None if update is None else update.dtype
        return summed, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_summed: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        summed, weight = ctx.saved_tensors
        parts = triton.cdiv(len(summed), _ROWS_PER_SUM)
        grad_residual = torch.empty_like(summed)
        grad_update = None if ctx.update_dtype is None else torch.empty_like(summed, dtype=ctx.update_dtype)
        grad_weights = weight.new_empty(parts, len(weight)) if ctx.needs_input_grad[2] else None
        _add_norm_backward[(parts,)](
            *(summed, weight, ctx.epsilon, len(summed), grad_summed.contiguous(), grad_normed.contiguous()),
            *(grad_residual, grad_update, grad_weights),
            ROWS=_ROWS_PER_SUM,
            **_row_constants(weight),
        )
        return grad_residual, grad_update, _total(grad_weights), None, None


class NormRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        query_weight: Tensor | None,
        key_weight: Tensor | None,
        epsilon: float,
        cos: Tensor,
        sin: Tensor,
    ) -> tuple[Tensor, Tensor]:
        check_floats(query, key)
        query, key = (each if each[0].is_contiguous() else each.contiguous() for each in (query, key))
        cos, sin = cos.contiguous(), sin.contiguous()
        outs = query.new_empty(query.shape), key.new_empty(key.shape)
        ctx.epsilon, ctx.strides = epsilon, (query.stride(0), key.stride(0))
        _norm_rotate[(len(query),)](
            *(query, key, *ctx.strides, query_weight, key_weight, epsilon, cos, sin, *outs),
            **_head_constants(query, key),
        )
        normed = (None, None) if query_weight is None else (query, key)  # a rotation needs no input back
        ctx.save_for_backward(*normed, query_weight, key_weight, cos, sin)
        return outs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, query_weight, key_weight, cos, sin = ctx.saved_tensors
        grads = [each.new_empty(each.shape) for each in grad_outs]
        grad_weights = [cos.new_empty(cos.shape) if wanted else None for wanted in ctx.needs_input_grad[2:4]]
        _norm_rotate_backward[(len(cos),)](
            *(query, key, *ctx.strides, query_weight, key_weight, ctx.epsilon, cos, sin),
            *(*(each.contiguous() for each in grad_outs), *grads, *grad_weights),
            **_head_constants(*grads),
        )
        return *grads, *map(_total, grad_weights), None, None, None


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        check_floats(gate, up)
        gate, up, out = with_contiguous_rows(gate), with_contiguous_rows(up), gate.new_empty(gate.shape)
        ctx.save_for_backward(gate, up)
        ctx.grid, ctx.sizes = (
            (len(gate), triton.cdiv(gate.shape[1], _GATE_BLOCK)),
            (gate.shape[1], _GATE_BLOCK, is_gelu),
        )
        _gate[ctx.grid](gate, up, gate.stride(0), up.stride(0), out, *ctx.sizes)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grads = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        _gate_backward[ctx.grid](
            gate, up, gate.stride(0), up.stride(0), grad_out.contiguous(), *grads, *ctx.sizes
        )
        return *grads, None


def _total(partial_sums: Tensor | None) -> Tensor | None:
    return None if partial_sums is None else partial_sums.sum(0)


def _row_constants(weight: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(len(weight))
    return {"WIDTH": len(weight), "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def _head_constants(query: Tensor, key: Tensor) -> dict[str, int]:
    sizes = {"HEADS": query.shape[1], "KEY_HEADS": key.shape[1], "HALF": query.shape[2] // 2}
    blocks = {f"{name}_BLOCK": triton.next_power_of_2(size) for name, size in sizes.items()}
    return sizes | blocks | {"num_warps": 8}


@triton.jit
def _read(pointers, present):
    return tl.load(pointers, present, other=0.0).to(tl.float32)


@triton.jit
def _write(pointers, values, present):
    tl.store(pointers, values.to(pointers.dtype.element_ty), present)


@triton.jit
def _add_norm(residuals, updates, weights, epsilon, sums, normeds, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, present = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = _read(residuals + at, present)
    if updates is not None:
        x += _read(updates + at, present)
        _write(sums + at, x, present)
    factor = 1 / tl.sqrt(tl.sum(x * x) / WIDTH + epsilon)
    _write(normeds + at, x * factor * _read(weights + column, present), present)


@triton.jit(do_not_specialize=["rows"])
def _add_norm_backward(
    sums, weights, epsilon, rows, grad_sums, grad_normeds, grad_residuals, grad_updates, grad_weights,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    part, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight, grad_weight = _read(weights + column, column < WIDTH), tl.zeros([BLOCK], tl.float32)
    for number in range(tl.minimum(ROWS, rows - tl.program_id(0) * ROWS)):
        at, present = (part * ROWS + number) * WIDTH + column, column < WIDTH
        x, grad_normed = _read(sums + at, present), _read(grad_normeds + at, present)
        factor = 1 / tl.sqrt(tl.sum(x * x) / WIDTH + epsilon)
        unit, grad_unit = x * factor, grad_normed * weight
        grad_weight += grad_normed * unit
        grad = factor * (grad_unit - unit * (tl.sum(grad_unit * unit) / WIDTH)) + _read(
            grad_sums + at, present
        )
        _write(grad_residuals + at, grad, present)
        if grad_updates is not None:
            _write(grad_updates + at, grad, present)
    if grad_weights is not None:
        _write(grad_weights + part * WIDTH + column, grad_weight, column < WIDTH)


@triton.jit
def _halves(pointers, present, HALF: tl.constexpr):
    """Dimension d turns with d + HALF."""
    return _read(pointers, present), _read(pointers + HALF, present)


@triton.jit
def _unit_heads(pointers, present, epsilon, HALF: tl.constexpr):
    first, second = _halves(pointers, present, HALF)
    squares = tl.sum(first * first + second * second, 1, keep_dims=True)
    factor = tl.where(present, 1 / tl.sqrt(squares / (2 * HALF) + epsilon), 0.0)
    return first * factor, second * factor, factor


@triton.jit
def _first_halves(HEADS: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr):
    """This program's token, the dimensions of half a head, their places in its heads, and which exist."""
    head, dim = tl.arange(0, BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    return tl.program_id(0).to(tl.int64), dim, head * 2 * HALF + dim, (head < HEADS) & (dim < HALF)


@triton.jit
def _turn(
    xs, stride, weights, epsilon, coses, sines, outs,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    token, dim, at, present = _first_halves(HEADS, BLOCK, HALF, HALF_BLOCK)
    if weights is not None:
        first, second, _ = _unit_heads(xs + token * stride + at, present, epsilon, HALF)
        first_weight, second_weight = _halves(weights + dim, dim < HALF, HALF)
        first, second = first * first_weight, second * second_weight
    else:
        first, second = _halves(xs + token * stride + at, present, HALF)
    first_cos, second_cos = _halves(coses + token * 2 * HALF + dim, dim < HALF, HALF)
    first_sin, second_sin = _halves(sines + token * 2 * HALF + dim, dim < HALF, HALF)
    outs += token * HEADS * 2 * HALF + at
    _write(outs, first * first_cos - second * first_sin, present)
    _write(outs + HALF, second * second_cos + first * second_sin, present)


@triton.jit
def _turn_back(
    xs, stride, weights, epsilon, coses, sines, grad_outs, grads, grad_weights,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    token, dim, at, present = _first_halves(HEADS, BLOCK, HALF, HALF_BLOCK)
    own, by_dim = token * HEADS * 2 * HALF + at, token * 2 * HALF + dim
    first_out, second_out = _halves(grad_outs + own, present, HALF)
    first_cos, second_cos = _halves(coses + by_dim, dim < HALF, HALF)
    first_sin, second_sin = _halves(sines + by_dim, dim < HALF, HALF)
    first, second = (
        first_out * first_cos + second_out * second_sin,
        second_out * second_cos - first_out * first_sin,
    )
    if weights is not None:
        first_unit, second_unit, factor = _unit_heads(xs + token * stride + at, present, epsilon, HALF)
        if grad_weights is not None:
            _write(grad_weights + by_dim, tl.sum(first * first_unit, 0, keep_dims=True), dim < HALF)
            _write(grad_weights + by_dim + HALF, tl.sum(second * second_unit, 0, keep_dims=True), dim < HALF)
        first_weight, second_weight = _halves(weights + dim, dim < HALF, HALF)
        first, second = first * first_weight, second * second_weight
        along = tl.sum(first * first_unit + second * second_unit, 1, keep_dims=True) / (2 * HALF)
        first, second = factor * (first - first_unit * along), factor * (second - second_unit * along)
    _write(grads + own, first, present)
    _write(grads + own + HALF, second, present)


@triton.jit
def _norm_rotate(
    queries, keys, query_stride, key_stride, query_weights, key_weights, epsilon, coses, sines,
    query_outs, key_outs,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, KEY_HEADS_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    _turn(
        queries, query_stride, query_weights, epsilon, coses, sines, query_outs,
        HEADS, HEADS_BLOCK, HALF, HALF_BLOCK,
    )  # fmt: skip
    _turn(
        keys, key_stride, key_weights, epsilon, coses, sines, key_outs,
        KEY_HEADS, KEY_HEADS_BLOCK, HALF, HALF_BLOCK,
    )  # fmt: skip


@triton.jit
def _norm_rotate_backward(
    queries, keys, query_stride, key_stride, query_weights, key_weights, epsilon, coses, sines,
    grad_query_outs, grad_key_outs, grad_queries, grad_keys, grad_query_weights, grad_key_weights,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, KEY_HEADS_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    _turn_back(
        queries, query_stride, query_weights, epsilon, coses, sines,
        grad_query_outs, grad_queries, grad_query_weights, HEADS, HEADS_BLOCK, HALF, HALF_BLOCK,
    )  # fmt: skip
    _turn_back(
        keys, key_stride, key_weights, epsilon, coses, sines,
        grad_key_outs, grad_keys, grad_key_weights, KEY_HEADS, KEY_HEADS_BLOCK, HALF, HALF_BLOCK,
    )  # fmt: skip


@triton.jit
def _gate_inputs(
    gates, ups, gate_stride, up_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    present = column < WIDTH
    gate, up = (
        _read(gates + row * gate_stride + column, present),
        _read(ups + row * up_stride + column, present),
    )
    small = tl.exp(
        -tl.abs(gate * (_LINEAR + _CUBIC * gate * gate) if GELU else gate)
    )  # so that nothing overflows
    return gate, up, tl.where(gate > 0, 1.0, small) / (1 + small), row * WIDTH + column, present


@triton.jit
def _gate(
    gates, ups, gate_stride, up_stride, outs, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr
):
    gate, up, sigmoid, at, present = _gate_inputs(gates, ups, gate_stride, up_stride, WIDTH, BLOCK, GELU)
    _write(outs + at, gate * sigmoid * up, present)


@triton.jit
def _gate_backward(
    gates, ups, gate_stride, up_stride, grad_outs, grad_gates, grad_ups,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr,
):  # fmt: skip
    gate, up, sigmoid, at, present = _gate_inputs(gates, ups, gate_stride, up_stride, WIDTH, BLOCK, GELU)
    pull = gate * (_LINEAR + 3 * _CUBIC * gate * gate) if GELU else gate
    grad = _read(grad_outs + at, present) * sigmoid
    _write(grad_gates + at, grad * up * (1 + pull * (1 - sigmoid)), present)
    _write(grad_ups + at, grad * gate, present)
