"""Small transformers models, and the flat computations that ours must match."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mage_fast.model.check import checked_policy
from mage_fast.model.precision import hold_in, narrow_weights
from mage_kernels.backend import BY_BACKEND
from mage_kernels.selection import why_absent
from mage_kernels.self_check import Workload

VOCABULARY = 61
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large enough that every feature changes the log-probs
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
FEATURES = {
    "llama": {"tie_word_embeddings": True, "attention_dropout": 0.5, "rope_parameters": _YARN},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 8},
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 8,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "granite": {
        "logits_scaling": 3.0,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.6,
    },
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}},
    "phi": {"resid_pdrop": 0.5},  # its head has a bias
    "gpt2": {},  # learned positions, and dropout by default
    "cohere": {"logit_scale": 0.4},
    "qwen3_moe": {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def small_model(family, **overrides):
    config = AutoConfig.for_model(family, **copy.deepcopy(_SHAPE | FEATURES.get(family, {}) | overrides))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return model


def policy_and_original(
    family, backend, vocabulary=VOCABULARY, dtype=torch.float32, device="cpu", **overrides
):
    """Our policy, and an untouched copy of the model under it, which stays on the CPU."""
    model = small_model(family, **overrides)
    original = copy.deepcopy(model).eval()
    unrounded = hold_in(model, narrow_weights(model, True, False), dtype)
    policy = checked_policy(model.to(device), vocabulary, max_context=256)
    policy.unrounded = {name: unrounded[w] for name, w in policy.named_parameters() if w in unrounded}
    policy.kernels = BY_BACKEND[backend]._replace(dtype=dtype)
    if why_absent(policy.kernels.sampling, Workload(policy.device)):
        policy.kernels = policy.kernels._replace(sampling="triton" if backend == "triton" else "reference")
    return policy, original


def flat_logprobs(model, prompt, reply, allowed=None, temperature=1.0, vocabulary=None):
    """One row through plain transformers: [reply tokens, vocabulary]."""
    logits = model(input_ids=torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1, :vocabulary]
    if allowed is not None:
        mask = torch.full_like(logits, -torch.inf)
        for position, tokens in enumerate(allowed):
            mask[position, list(tokens) or slice(None)] = 0
        logits = logits + mask
    return (logits / temperature).log_softmax(-1)


def of_tokens(logprobs, tokens):
    return logprobs[range(len(tokens)), list(tokens)]
