"""The steps of a layer between its matrix products, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels import native
from mage_kernels.backend import Backend
from mage_kernels.logits import widened
from mage_kernels.product import LEAST_WIDTH

_ROWS_PER_SUM = 128  # fixed, so that the weight's gradient does not depend on the threads


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, backend: Backend) -> Tensor:
    """Over the last dimension, and in the type of `x`."""
    if backend == "reference":
        return F.rms_norm(widened(x), weight.shape, weight, epsilon).to(x.dtype)
    if backend == "triton":
        return add_norm(_as_matrix(x), None, weight, epsilon, x.dtype, backend)[1].view(x.shape)
    return _RmsNorm.apply(_as_matrix(x), weight, epsilon).view(x.shape)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    epsilon: float,
    dtype: torch.dtype,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """[tokens, width]: the sum, and its RMS norm in `dtype`."""
    if residual.shape[1:] != weight.shape or (update is not None and update.shape != residual.shape):
        raise ValueError(f"a norm of {len(weight)} needs a residual and an update of that width")
    if backend != "triton":
        summed = residual if update is None else residual + update
        return summed, rms_norm(summed, weight, epsilon, backend).to(dtype)
    from mage_kernels.gpu.layer_steps import AddNorm

    return AddNorm.apply(residual, update, weight.contiguous(), float(epsilon), dtype)


def norm_rotate(
    query: Tensor,  # [tokens, heads, dim]
    key: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,  # a weight for each of those, and the epsilon
    cos: Tensor,  # [tokens, turned]: a head's later numbers stay as they are
    sin: Tensor,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Each head's RMS norm, and then its rotary position."""
    *weights, epsilon = norms or (None, None, 0.0)
    (tokens, _, dim), turned = query.shape, cos.shape[-1]
    if (
        turned % 2
        or turned > dim
        or {cos.shape, sin.shape} != {(tokens, turned)}
        or key.shape[::2] != (tokens, dim)
    ):
        raise ValueError(f"queries of {tuple(query.shape)} need keys to match, and an even number of angles")
    if any(weight is not None and weight.shape != (dim,) for weight in weights):
        raise ValueError(f"the norms must be over a head's {dim} numbers")
    if backend == "triton" and turned == dim:
        from mage_kernels.gpu.layer_steps import NormRotate

        return NormRotate.apply(query, key, *weights, float(epsilon), cos, sin)
    if norms is not None:
        query, key = rms_norm(query, norms[0], norms[2], backend), rms_norm(key, norms[1], norms[2], backend)
    if backend == "native" and query[0].numel() >= LEAST_WIDTH:
        return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)
    if turned == dim:
        return _rotated(query, cos, sin), _rotated(key, cos, sin)
    heads = norm_rotate(query[..., :turned], key[..., :turned], None, cos, sin, backend)
    return torch.cat([heads[0], query[..., turned:]], 2), torch.cat([heads[1], key[..., turned:]], 2)


def gated(gate: Tensor, up: Tensor, is_gelu: bool, backend: Backend) -> Tensor:
    """`up` times the gate's SiLU, or its GELU in the tanh form."""
    if backend == "reference":
        return (F.gelu(gate, approximate="tanh") if is_gelu else F.silu(gate)) * up
    if gate.shape != up.shape:
        raise ValueError(f"expected the same shape, got {tuple(gate.shape)} and {tuple(up.shape)}")
    if backend == "triton":
        from mage_kernels.gpu.layer_steps import Gated

        return Gated.apply(_as_matrix(gate), _as_matrix(up), is_gelu).view(gate.shape)
    return _Gated.apply(_as_matrix(gate), _as_matrix(up), is_gelu).view(gate.shape)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = (x := widened(heads)).chunk(2, -1)
    return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(heads.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon, out = epsilon, native.empty(*x.shape)
        scale = native.vector(weight, torch.float32, x.shape[1])
        native.module().rms_norm(native.rows(x[:, None]), len(x), scale, epsilon, native.rows(out[:, None]))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = native.empty(*x.shape), x.new_zeros(len(x) // _ROWS_PER_SUM + 1, len(weight))
        gradients = native.with_contiguous_rows(grad_out), grad_x, grad_weight
        native.module().rms_norm_backward(
            native.rows(x), weight.data_ptr(), ctx.epsilon, *map(native.rows, gradients)
        )
        return grad_x, grad_weight.sum(0), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        out, given = native.empty(*heads.shape), list(map(native.with_contiguous_rows, (heads, cos, sin)))
        native.module().rotate(*map(native.rows, (*given, out)))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _Rotate.apply(grad_out, cos, -sin.roll(sin.shape[1] // 2, 1)), None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu, out = is_gelu, native.empty(*gate.shape)
        native.module().gated(native.rows(gate), native.rows(up), is_gelu, native.rows(out))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = native.empty(*gate.shape), native.empty(*gate.shape)
        grads = native.with_contiguous_rows(grad_out), grad_gate, grad_up
        native.module().gated_backward(
            native.rows(gate), native.rows(up), ctx.is_gelu, *map(native.rows, grads)
        )
        return grad_gate, grad_up, None


def _as_matrix(x: Tensor) -> Tensor:
    return native.with_contiguous_rows(x.reshape(-1, x.shape[-1]))
