"""Checks on loading: that a model keeps its log-probs under our attention, and which kernels suit it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from mage_fast.base.errors import one_line
from mage_fast.model.attention import ATTENTION_NAME, UnsupportedModelError, run_decoder
from mage_fast.model.device import choose_dtype, unavailable_as_mistake
from mage_fast.model.layer_parts import FUSED_FAMILIES, is_llama_style
from mage_fast.model.policy import Policy, Predictions, TokenTree
from mage_fast.model.precision import widened_in_turn
from mage_fast.settings.resolved import ModelSettings
from mage_kernels.attention import AttentionShape, Scoring
from mage_kernels.head import Targets
from mage_kernels.product import LEAST_WIDTH
from mage_kernels.selection import bf16_instructions, choose_kernels, lacks_bf16_build
from mage_kernels.self_check import Workload
from mage_kernels.tree_layout import TreeLayout

TOLERANCE = 1e-3  # in log-prob: rounding stays under 1e-4 in fp32, and a missed feature is far above

# Two branches after a trunk. Recurrence, or a position that ignores `position_ids`, spoils the second.
_DEPTHS = [*range(12), *range(5, 11)]
_PATHS = ([*range(12)], [*range(5), *range(12, 18)])
_TARGETS_PER_NODE = 8


def checked_policy(model: PreTrainedModel, vocabulary: int, max_context: int) -> Policy:
    """Switches `model` to our attention. It must come with the eager kind, which alone applies soft caps."""
    config = model.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UnsupportedModelError(f"it has {', '.join(sorted(other))} layers, which cannot run on a tree")
    policy = Policy(model.eval(), vocabulary)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(policy.vocabulary, (len(_DEPTHS),), generator=generator).to(policy.device)
    targets = torch.randint(policy.vocabulary, (len(_DEPTHS), _TARGETS_PER_NODE), generator=generator)
    targets = targets.to(policy.device)
    try:
        with torch.no_grad(), widened_in_turn(model):
            expected = _own_logprobs(model, tokens, policy.vocabulary).gather(1, targets)
            model.set_attn_implementation(ATTENTION_NAME)
            _check_windows(config, [call.scoring.window for call in probe_attention(policy)], max_context)
            gap = (_tree_logprobs(policy, tokens, targets) - expected).abs().max().item()
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"it failed on a short input ({one_line(error)})") from error
    if not gap <= TOLERANCE:
        raise UnsupportedModelError(
            f"on a branching input its log-probs differ from ours by {gap:.2g}; "
            "it may have recurrent layers, or a head that we do not know"
        )
    return policy


def choose_policy_kernels(policy: Policy, settings: ModelSettings, warn: Callable[[str], None]) -> None:
    """Gives the policy the kernels that pass their checks at its shapes."""
    dtype = choose_dtype(settings.precision, policy.device)
    shapes = frozenset(probe_attention(policy))
    workload = Workload(policy.device, dtype, shapes, bool(policy.transform.softcap), policy.head.in_features)
    with unavailable_as_mistake():
        policy.kernels, warnings = choose_kernels(settings.backend, settings.attention, workload)
    for warning in warnings:
        warn(warning)


def speed_notes(policy: Policy) -> Iterator[str]:
    """Why this run is slower than another could be."""
    kernels, is_wide = policy.kernels, policy.head.in_features >= LEAST_WIDTH
    if kernels.layers != "reference" and not any(map(is_llama_style, policy.layers)):
        families = ", ".join(FUSED_FAMILIES)
        yield f"layers run in transformers' own, slower steps: only the usual ones of {families} are fused"
    if kernels.layers == "native" and kernels.dtype != torch.float32 and lacks_bf16_build():
        yield "the compiler did not know this processor's bf16 instructions: reinstall with GCC 11 or later"
    if (
        is_wide
        and kernels.layers == "native"
        and kernels.dtype == torch.float32
        and (name := bf16_instructions())
    ):
        yield f"this processor has bf16 instructions ({name}), so --precision bf16 would be faster"


@torch.no_grad()
def probe_attention(policy: Policy) -> list[AttentionShape]:
    """Each attention call of a forward pass."""
    calls = []

    def record(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        calls.append(AttentionShape(query.shape[1], key.shape[1], key.shape[2], value.shape[2], scoring))
        return query.new_zeros(*query.shape[:2], value.shape[2])

    zero = torch.zeros(1, dtype=torch.int64, device=policy.device)
    with widened_in_turn(policy.decoder):
        run_decoder(policy.decoder, zero, zero, record)
    if not calls:
        raise UnsupportedModelError("it does not use transformers' attention interface")
    return calls


def _own_logprobs(model: PreTrainedModel, tokens: Tensor, vocabulary: int) -> Tensor:
    logprobs = torch.empty(len(tokens), vocabulary, device=tokens.device)
    for path in _PATHS:
        logprobs[path] = (
            model(input_ids=tokens[path][None], use_cache=False).logits[0, :, :vocabulary].log_softmax(-1)
        )
    return logprobs


def _tree_logprobs(policy: Policy, tokens: Tensor, targets: Tensor) -> Tensor:
    nodes = torch.arange(len(tokens), device=tokens.device)
    predictions = Predictions(nodes, Targets(nodes.repeat_interleave(_TARGETS_PER_NODE), targets.flatten()))
    tree = TokenTree(tokens, TreeLayout.from_depths(_DEPTHS, tokens.device), [predictions])
    return policy.logprobs(tree, temperature=1.0)[0].view_as(targets)


def _check_windows(config: PreTrainedConfig, passed: list[int], max_context: int) -> None:
    """Some models apply a window through their mask alone, which a short input would not show."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    calls_per_kind = max(1, len(passed) // len(kinds))
    expected = [window if kind == "sliding_attention" else 0 for kind in kinds for _ in range(calls_per_kind)]
    if 0 < window < max_context and passed != expected:
        raise UnsupportedModelError(
            f"it hides its sliding window from attention, so --max-context-tokens can be at most {window}"
        )
