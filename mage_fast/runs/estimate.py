"""The memory that a run will need, from its settings and the model's shapes. No weights are loaded."""

import math
from typing import Any

import torch

from mage_fast import ranks
from mage_fast.model.lora import adaptable_layers
from mage_fast.model.policy import Policy
from mage_fast.sampler.cache import GIB
from mage_fast.settings.config import Config
from mage_kernels.head.fused import CHUNK_ROWS
from mage_kernels.packed_linear import packing_pays

_FP32 = 4
# Numbers that a Llama-style layer keeps for its backward pass, for each token.
_KEPT_PER_WIDTH, _KEPT_PER_MLP_WIDTH = 10, 4


def memory_estimate(
    policy: Policy, config: Config, device: torch.device, dtype: torch.dtype
) -> dict[str, float]:
    """GiB on each rank, by purpose. `policy` may be on the meta device, and has no adapters."""
    weights = sum(weight.numel() for weight in policy.parameters())
    layers = [layer.weight.shape for layer in adaptable_layers(policy.decoder)]
    trained = sum(config.lora_rank * sum(shape) for shape in layers) if config.lora_rank else weights
    is_copied = dtype != torch.float32 or (
        device.type == "cpu" and config.backend != "reference" and packing_pays()
    )
    products = sum(map(math.prod, layers)) + policy.head.weight.numel()
    # A learner's gradients and two moments. Several ranks shard them, with a twin of the weights.
    count = ranks.count()
    learning = 3 if count == 1 else 4 / count
    students_copies = {"stepagent-implicit": 1, "stepagent-inverse": 1 + learning}.get(config.algo, 0)

    shape: Any = policy.decoder.config
    width = policy.head.in_features
    per_layer = _KEPT_PER_WIDTH * width + _KEPT_PER_MLP_WIDTH * getattr(shape, "intermediate_size", 4 * width)
    depth = shape.num_hidden_layers
    kept = per_layer + depth * width if config.gradient_checkpointing else per_layer * depth
    heads = shape.num_attention_heads
    head_width = getattr(shape, "head_dim", None) or width // heads
    page = width + 2 * depth * head_width * (getattr(shape, "num_key_value_heads", None) or heads)
    keeps_casts = dtype != torch.float32 and not config.gradient_checkpointing
    needs = {
        "weights": _FP32 * (weights + (trained if config.lora_rank else 0)),
        "gradients and optimiser": learning * _FP32 * trained,
        "sampler's copy": dtype.itemsize * products * is_copied,
        "KL reference": _FP32 * weights * bool(config.kl_coef and not config.lora_rank) / count,
        "StepAgent's second model": _FP32 * trained * students_copies,
        "one micro-batch": dtype.itemsize * kept * config.micro_batch_tokens,
        "weights cast for backward": dtype.itemsize * products * keeps_casts,
        "one chunk of logits": dtype.itemsize * policy.vocabulary * CHUNK_ROWS[device.type],
        "KV cache, at least": config.kv_cache_gb * GIB or dtype.itemsize * page * config.max_context_tokens,
    }
    return {purpose: size / GIB for purpose, size in needs.items() if size}
