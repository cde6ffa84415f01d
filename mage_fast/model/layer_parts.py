"""The parts of a Llama-style layer, by what they do. Families differ in their names, and in a few steps."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mage_fast.model.lora import base_of

# By name, since a short probe cannot show what another family does only at far positions or large values.
FUSED_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Phi3", "Granite")
_LAYERS = {f"{family}DecoderLayer" for family in FUSED_FAMILIES}
_GELU = "gelu_pytorch_tanh"


def is_llama_style(layer: Any) -> bool:
    return type(layer).__name__ in _LAYERS and _activation(layer) in ("silu", _GELU)


@dataclass(frozen=True)
class RmsNorm:
    module: Any

    @property
    def weight(self) -> Tensor:
        return 1 + self.module.weight if _is_gemmas(self.module) else self.module.weight

    @property
    def epsilon(self) -> float:
        return self.module.eps if _is_gemmas(self.module) else self.module.variance_epsilon


@dataclass(frozen=True)
class LayerParts:
    linears: tuple[tuple[Any, ...], ...]  # into the heads, from them, into the MLP, and from it
    norms_before: tuple[RmsNorm, RmsNorm]  # attention, and the MLP
    norms_after: tuple[RmsNorm, RmsNorm] | tuple[None, None]
    head_norms: tuple[RmsNorm, RmsNorm] | None  # of the queries and the keys
    width: int
    heads: tuple[int, int, int]  # of the queries, the keys and the values
    dim: int
    turns_part_of_a_head: bool
    is_gelu: bool
    multiplier: float  # of all that is added to the residual stream

    @classmethod
    def of(cls, layer: Any) -> "LayerParts":
        attention, mlp, is_phi = layer.self_attn, layer.mlp, hasattr(layer.self_attn, "qkv_proj")
        into_heads = (
            (attention.qkv_proj,) if is_phi else (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        into_mlp = (mlp.gate_up_proj,) if is_phi else (mlp.gate_proj, mlp.up_proj)
        first, second = RmsNorm(layer.input_layernorm), RmsNorm(layer.post_attention_layernorm)
        before, after = (first, second), None
        if _is_gemmas(layer):
            before = first, RmsNorm(layer.pre_feedforward_layernorm)
            after = second, RmsNorm(layer.post_feedforward_layernorm)
        width, queries = base_of(attention.o_proj).weight.shape
        heads = queries // attention.head_dim
        shared = heads // attention.num_key_value_groups
        return cls(
            (into_heads, (attention.o_proj,), into_mlp, (mlp.down_proj,)),
            before,
            after or (None, None),
            (RmsNorm(attention.q_norm), RmsNorm(attention.k_norm)) if hasattr(attention, "q_norm") else None,
            width,
            (heads, shared, shared),
            attention.head_dim,
            is_phi,
            _activation(layer) == _GELU,
            getattr(layer, "residual_multiplier", 1.0),
        )


def _is_gemmas(module: Any) -> bool:
    return type(module).__name__.startswith("Gemma")


def _activation(layer: Any) -> str:
    return layer.mlp.config.hidden_activation if _is_gemmas(layer) else layer.mlp.config.hidden_act
