"""Our attention, registered with transformers. Each forward pass brings the function that attends."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from mage_kernels.attention import Scoring

ATTENTION_NAME = "mage_fast"

# (query, key, value, scoring) -> result, all [tokens, heads, dim]. Called once per layer, in order.
Attend = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]

_HARMLESS_KEYWORDS = {"position_ids", "cache_position", "use_cache", "return_dict", "is_causal"}


class UnsupportedModelError(Exception):
    """The model does something that a token tree cannot reproduce."""


def run_decoder(
    decoder: nn.Module, tokens: Tensor, positions: Tensor, attend: Attend, dtype: torch.dtype = torch.float32
) -> Tensor:
    """[tokens] -> [tokens, hidden]. Products take `dtype`; norms, rope and the residual stream stay fp32."""

    def attend_in_dtype(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return attend(query.to(dtype), key.to(dtype), value.to(dtype), scoring)

    narrow = dtype != torch.float32
    # No cache of cast weights: each is used once in a pass, and a CUDA graph cannot hold one.
    with torch.autocast(tokens.device.type, dtype, cache_enabled=False) if narrow else nullcontext():
        output = decoder(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            attend=attend_in_dtype if narrow else attend,
        )
    return output[0][0]


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,  # ignored: sampler and trainer must compute the same function
    **others: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise UnsupportedModelError("its layers do not pass keyword arguments on to attention")
    if attention_mask is not None:
        raise UnsupportedModelError("it builds an attention mask of its own")
    if others.get("is_causal") is False or getattr(module, "is_causal", True) is False:
        raise UnsupportedModelError("its attention is not causal")
    for name, given in others.items():
        if given is not None and name not in _HARMLESS_KEYWORDS and not name.startswith("output_"):
            raise UnsupportedModelError(f"its attention takes `{name}`, which ours does not implement")
    scoring = Scoring(
        query.shape[-1] ** -0.5 if scaling is None else scaling, softcap or 0.0, sliding_window or 0
    )
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend(query, key, value, scoring)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention)
