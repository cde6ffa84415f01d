"""The steps of a layer between its matrix products, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels import native
from mage_kernels.backend import Backend
from mage_kernels.logits import widened

_ROWS_PER_SUM = 128  # fixed, so that the weight's gradient does not depend on the threads


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, backend: Backend) -> Tensor:
    """Over the last dimension. C++ or the reference."""
    if backend == "reference":
        return F.rms_norm(x, weight.shape, weight, epsilon)
    return _RmsNorm.apply(_as_matrix(x), weight, epsilon).view(x.shape)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    epsilon: float,
    dtype: torch.dtype,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """[tokens, width]: the sum, and its RMS norm in `dtype`. Triton or the reference."""
    if residual.shape[1:] != weight.shape or (update is not None and update.shape != residual.shape):
        raise ValueError(f"a norm of {len(weight)} needs a residual and an update of that width")
    if backend == "reference":
        summed = residual if update is None else residual + update
        return summed, F.rms_norm(summed, weight.shape, weight, epsilon).to(dtype)
    from mage_kernels.gpu.layer_steps import AddNorm

    return AddNorm.apply(residual, update, weight.contiguous(), float(epsilon), dtype)


def norm_rotate(
    query: Tensor,  # [tokens, heads, dim]
    key: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,  # a weight for each of those, and the epsilon
    cos: Tensor,  # [tokens, dim]
    sin: Tensor,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Each head's RMS norm, and then its rotary position. Triton or the reference."""
    *weights, epsilon = norms or (None, None, 0.0)
    tokens, _, dim = query.shape
    if dim % 2 or {cos.shape, sin.shape, key.shape[::2]} != {(tokens, dim)}:
        raise ValueError(f"queries of {tuple(query.shape)} need keys and angles to match, and an even size")
    if any(weight is not None and weight.shape != (dim,) for weight in weights):
        raise ValueError(f"the norms must be over a head's {dim} numbers")
    if backend == "triton":
        from mage_kernels.gpu.layer_steps import NormRotate

        return NormRotate.apply(query, key, *weights, float(epsilon), cos, sin)

    def turned(heads: Tensor, weight: Tensor | None) -> Tensor:
        x = widened(heads) if weight is None else F.rms_norm(widened(heads), (dim,), weight, epsilon)
        first, second = x.chunk(2, -1)
        return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(heads.dtype)

    return turned(query, weights[0]), turned(key, weights[1])


def gate_silu(gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
    if backend == "reference":
        return F.silu(gate) * up
    if gate.shape != up.shape:
        raise ValueError(f"expected the same shape, got {tuple(gate.shape)} and {tuple(up.shape)}")
    if backend == "triton":
        from mage_kernels.gpu.layer_steps import GateSilu

        return GateSilu.apply(_as_matrix(gate), _as_matrix(up)).view(gate.shape)
    return _GateSilu.apply(_as_matrix(gate), _as_matrix(up)).view(gate.shape)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon, out = epsilon, x.new_empty(x.shape)
        scale = native.vector(weight, torch.float32, x.shape[1])
        native.module().rms_norm(native.rows(x[:, None]), len(x), scale, epsilon, native.rows(out[:, None]))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = x.new_empty(x.shape), x.new_zeros(len(x) // _ROWS_PER_SUM + 1, len(weight))
        gradients = native.with_contiguous_rows(grad_out), grad_x, grad_weight
        native.module().rms_norm_backward(
            native.rows(x), weight.data_ptr(), ctx.epsilon, *map(native.rows, gradients)
        )
        return grad_x, grad_weight.sum(0), None


class _GateSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out = gate.new_empty(gate.shape)
        native.module().gate_silu(*map(native.rows, (gate, up, out)))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        matrices = gate, up, native.with_contiguous_rows(grad_out), grad_gate, grad_up
        native.module().gate_silu_backward(*map(native.rows, matrices))
        return grad_gate, grad_up


def _as_matrix(x: Tensor) -> Tensor:
    return native.with_contiguous_rows(x.reshape(-1, x.shape[-1]))
