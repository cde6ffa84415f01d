"""A Llama-style layer for the sampler on a CPU, in nine kernel calls where the stock one makes fifty."""

from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.attention import Attend
from mage_fast.model.fused_steps import agrees, is_llama_style
from mage_kernels.attention import Scoring
from mage_kernels.layer_steps import gate_silu_, rms_norm_, rotate_
from mage_kernels.packed_linear import PackedWeight


class _Projection:
    """Linear layers that read the same input, as one."""

    def __init__(self, *layers: nn.Linear) -> None:
        self._layers = layers
        self._packed = PackedWeight(self._join())

    def refresh(self) -> None:
        self._packed.repack(self._join())

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return self._packed.linear(x, self._bias, onto)

    def _join(self) -> Tensor:
        biases = [layer.bias.detach() for layer in self._layers if layer.bias is not None]
        self._bias = torch.cat(biases) if biases else None
        return torch.cat([layer.weight.detach() for layer in self._layers])


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, scoring: Scoring) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._scoring, self._dim = scoring, attention.head_dim
        self._heads = [
            part.out_features // self._dim for part in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        self._norms = _scale_and_epsilon(layer.input_layernorm, layer.post_attention_layernorm)
        self._head_norms = (
            _scale_and_epsilon(attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else []
        )
        self._projections = (
            _Projection(attention.q_proj, attention.k_proj, attention.v_proj),
            _Projection(attention.o_proj),
            _Projection(mlp.gate_proj, mlp.up_proj),
            _Projection(mlp.down_proj),
        )

    def refresh(self) -> None:
        for projection in self._projections:
            projection.refresh()

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: Any
    ) -> Tensor:
        """Adds to `hidden`, [1, tokens, width], in place."""
        into_heads, from_heads, into_mlp, from_mlp = self._projections
        residual, (cos, sin) = hidden[0], position_embeddings
        tokens, normed = residual.shape[0], torch.empty_like(hidden)

        heads = into_heads(rms_norm_(normed, hidden, *self._norms[0])[0]).view(tokens, -1, self._dim)
        query, key, value = heads.split_with_sizes(self._heads, 1)
        for part, norm in zip((query, key), self._head_norms, strict=False):
            rms_norm_(part, part, *norm)
        rotate_(heads[:, : -self._heads[2]], cos[0], sin[0])
        from_heads(attend(query, key, value, self._scoring).reshape(tokens, -1), onto=residual)

        gate, up = into_mlp(rms_norm_(normed, hidden, *self._norms[1])[0]).chunk(2, 1)
        from_mlp(gate_silu_(gate, gate, up), onto=residual)
        return hidden


@torch.no_grad()
def fuse(layer: Any) -> FusedLayer | None:
    """None unless the layer is of a known kind, and both versions agree on a random input."""
    if not is_llama_style(layer):
        return None
    scorings = []

    def mix(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scorings.append(scoring)
        return query + (key - 2 * value).repeat_interleave(query.shape[1] // key.shape[1], 1)

    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(1, 3, layer.self_attn.q_proj.in_features, generator=generator) / 100
    angles = tuple(torch.randn(2, 1, 3, layer.self_attn.head_dim, generator=generator))
    expected = layer(hidden, position_embeddings=angles, attend=mix)
    fused = FusedLayer(layer, scorings[0])
    return fused if agrees(layer, fused(hidden, position_embeddings=angles, attend=mix), expected) else None


def _scale_and_epsilon(*norms: Any) -> list[tuple[Tensor, float]]:
    return [(norm.weight.detach(), norm.variance_epsilon) for norm in norms]
