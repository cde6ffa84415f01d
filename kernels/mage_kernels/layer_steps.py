"""The steps of a layer between its matrix products, for inference on a CPU. The tests hold their formulas."""

import torch
from torch import Tensor

from mage_kernels import native


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, in_place: bool = False) -> Tensor:
    """x is [tokens, heads, dim], and each head is normalised."""
    out = x if in_place else torch.empty_like(x)
    scale = native.vector(weight, torch.float32, x.shape[2])
    native.module().rms_norm(native.rows(x), x.shape[0], scale, epsilon, native.rows(out))
    return out


def rotate_(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotary positions on x, [tokens, heads, dim], where cos and sin are [tokens, dim]."""
    tokens, _, dim = x.shape
    if dim % 2 or not cos.shape == sin.shape == (tokens, dim):
        raise ValueError(f"cannot rotate {tuple(x.shape)} by {tuple(cos.shape)} and {tuple(sin.shape)}")
    native.module().rotate(native.rows(x), native.rows(cos), native.rows(sin))


def gate_silu_(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, in the place of `gate`. Both are [tokens, width]."""
    if gate.shape != up.shape:
        raise ValueError(f"cannot gate {tuple(up.shape)} by {tuple(gate.shape)}")
    native.module().gate_silu(native.rows(gate), native.rows(up))
    return gate
