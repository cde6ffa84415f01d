"""A Llama-style layer for inference, in two kernel calls. Its reference is transformers' own layer."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from mage_kernels import native
from mage_kernels.packed_linear import PackedWeight


class Norm(NamedTuple):
    weight: Tensor | None = None  # None: this step is left out
    epsilon: float = 0.0

    def argument(self, width: int) -> tuple[int, float]:
        return native.vector(self.weight, torch.float32, width), self.epsilon


class Projection:
    """Linear layers that read the same input, as one."""

    def __init__(self, *layers: nn.Linear) -> None:
        self._layers = layers
        self._packed = PackedWeight(self._join())
        self.inputs, self.outputs = self._packed.inputs, self._packed.outputs

    def refresh(self) -> None:
        self._packed.repack(self._join())

    def argument(self) -> tuple[int, int, int]:
        return (
            self._packed.panels.data_ptr(),
            native.vector(self._bias, torch.float32, self.outputs),
            self.outputs,
        )

    def _join(self) -> Tensor:
        biases = [layer.bias.detach() for layer in self._layers if layer.bias is not None]
        self._bias = torch.cat(biases) if biases else None
        return torch.cat([layer.weight.detach() for layer in self._layers])


class BeforeAttention(NamedTuple):
    norm: Norm
    into_heads: Projection  # queries, keys, values
    query_norm: Norm
    key_norm: Norm
    query_heads: int
    key_heads: int

    def __call__(self, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """[tokens, width] and two of [tokens, dim] -> query, key and value, each [tokens, heads, dim]."""
        (tokens, dim), width = cos.shape, self.into_heads.inputs
        counts = self.query_heads, self.key_heads, self.key_heads
        _check_shapes((residual, (tokens, width)), (sin, (tokens, dim)))
        if dim % 2 or sum(counts) * dim != self.into_heads.outputs:
            raise ValueError(f"{self.into_heads.outputs} outputs are not {counts} rotary heads of {dim}")
        heads = residual.new_empty(tokens, sum(counts), dim)
        native.module().before_attention(
            native.rows(residual),
            self.norm.argument(width),
            self.into_heads.argument(),
            self.query_heads,
            self.key_heads,
            self.query_norm.argument(dim),
            self.key_norm.argument(dim),
            *map(native.rows, (cos, sin, heads)),
        )
        return tuple(heads.split_with_sizes(counts, 1))


class AfterAttention(NamedTuple):
    from_heads: Projection
    norm: Norm
    into_mlp: Projection  # gates, then what they multiply
    from_mlp: Projection

    def __call__(self, attended: Tensor, residual: Tensor) -> None:
        """Adds to `residual` in place."""
        from_heads, norm, into_mlp, from_mlp = self
        tokens, width = residual.shape
        _check_shapes((attended, (tokens, from_heads.inputs)))
        fits = from_heads.outputs == into_mlp.inputs == from_mlp.outputs == width
        if not fits or into_mlp.outputs != 2 * from_mlp.inputs:
            raise ValueError(f"these projections do not make a gated layer of width {width}")
        native.module().after_attention(
            native.rows(attended),
            from_heads.argument(),
            norm.argument(width),
            into_mlp.argument(),
            from_mlp.argument(),
            native.rows(residual),
        )


def _check_shapes(*pairs: tuple[Tensor, tuple[int, int]]) -> None:
    for tensor, shape in pairs:
        if tensor.shape != shape:
            raise ValueError(f"expected shape {shape}, got {tuple(tensor.shape)}")
