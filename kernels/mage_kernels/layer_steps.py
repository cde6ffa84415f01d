"""The steps of a layer between its matrix products, on a CPU, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels import native
from mage_kernels.backend import Backend

_ROWS_PER_SUM = 128  # fixed, so that the weight's gradient does not depend on the threads


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, backend: Backend) -> Tensor:
    """Over the last dimension."""
    if backend == "reference":
        return F.rms_norm(x, weight.shape, weight, epsilon)
    return _RmsNorm.apply(_as_matrix(x), weight, epsilon).view(x.shape)


def gate_silu(gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
    if backend == "reference":
        return F.silu(gate) * up
    if gate.shape != up.shape:
        raise ValueError(f"expected the same shape, got {tuple(gate.shape)} and {tuple(up.shape)}")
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
