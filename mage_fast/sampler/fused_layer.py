"""A Llama-style layer for the sampler on a CPU, in three kernel calls where the stock one makes fifty."""

from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.attention import Attend
from mage_fast.model.llama_layer import Probe, is_llama_style
from mage_fast.model.lora import Merged, is_adapted
from mage_kernels.attention import Scoring
from mage_kernels.packed_layer import AfterAttention, BeforeAttention, Norm, Projection


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, scoring: Scoring) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._scoring = scoring
        self._before = BeforeAttention(
            _norm(layer.input_layernorm),
            _projection(attention.q_proj, attention.k_proj, attention.v_proj),
            _norm(attention.q_norm) if hasattr(attention, "q_norm") else Norm(),
            _norm(attention.k_norm) if hasattr(attention, "k_norm") else Norm(),
            attention.q_proj.out_features // attention.head_dim,
            attention.k_proj.out_features // attention.head_dim,
        )
        self._after = AfterAttention(
            _projection(attention.o_proj),
            _norm(layer.post_attention_layernorm),
            _projection(mlp.gate_proj, mlp.up_proj),
            _projection(mlp.down_proj),
        )

    def refresh(self) -> None:
        for part in (*self._before, *self._after):
            if isinstance(part, Projection):
                part.refresh()

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: Any
    ) -> Tensor:
        """Adds to `hidden`, [1, tokens, width], in place."""
        residual, (cos, sin) = hidden[0], position_embeddings
        query, key, value = self._before(residual, cos[0], sin[0])
        self._after(attend(query, key, value, self._scoring).flatten(1), residual)
        return hidden


@torch.no_grad()
def fuse(layer: Any) -> FusedLayer | None:
    """None unless the layer is of a known kind, and both versions agree on a random input."""
    if not is_llama_style(layer):
        return None
    probe = Probe(layer)
    fused = FusedLayer(layer, probe.scoring)
    return fused if probe.is_matched_by(fused) else None


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.variance_epsilon)


def _projection(*layers: Any) -> Projection:
    """peft's layer offers the frozen weight as its own, which would leave the adapter out."""
    plain: list[Any] = [Merged(layer) if is_adapted(layer) else layer for layer in layers]
    return Projection(*plain)
