"""16-bit weights over fp32 masters. Triton's interpreter has no bf16, so without a GPU it runs in fp16."""

from dataclasses import replace

import pytest
import torch

from conversations import new_sampler, play
from flat_rows import UPDATE, assert_same_gradient, random_rows
from kernel_inputs import DEVICE, ON_GPU_IF_ANY
from mage_fast.model.device import OutOfMemory
from mage_fast.update.learner import Learner
from small_models import FEATURES, flat_logprobs, of_tokens, policy_and_original

pytestmark = ON_GPU_IF_ANY
TRITON_DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
DENSE = [family for family in FEATURES if "moe" not in family]  # rounding can change a token's experts
INTERPRETED = [] if DEVICE.type == "cuda" else [pytest.mark.slow]
CASES = [
    *((family, "reference", torch.bfloat16) for family in DENSE),
    *((family, "native", torch.bfloat16) for family in DENSE if DEVICE.type == "cpu"),
    ("qwen3", "triton", TRITON_DTYPE),
    *(pytest.param(family, "triton", TRITON_DTYPE, marks=INTERPRETED) for family in ("gemma2", "phi")),
]


def models(family, backend, dtype):
    if backend == "triton":
        pytest.importorskip("triton")
    return policy_and_original(family, backend, dtype=dtype, device=DEVICE)


def on_policy(credited, model):
    """At a clipping bound, rounding would switch a token's whole gradient on or off."""
    row = credited.row
    logprobs = flat_logprobs(model, row.prompt_ids, row.reply_ids, row.allowed_ids, UPDATE.temperature)
    return replace(credited, row=replace(row, logprobs=tuple(of_tokens(logprobs, row.reply_ids).tolist())))


@pytest.mark.parametrize(("family", "backend", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_are_those_of_fp32_within_rounding(family, backend, dtype, recompute):
    policy, original = models(family, backend, dtype)
    rows = [on_policy(row, original) for row in random_rows(original, 0)]
    config = replace(UPDATE, gradient_checkpointing=recompute)
    stats = assert_same_gradient(policy, original, rows, config, tolerance=16 * torch.finfo(dtype).eps)
    assert stats.logprob_gap > 1e-5, "it ran in fp32"
    assert {parameter.grad.dtype for parameter in policy.parameters()} == {torch.float32}


@pytest.mark.parametrize(("family", "backend", "dtype"), CASES, ids=str)
def test_the_sampler_follows_the_weights_within_rounding(family, backend, dtype):
    policy, original = models(family, backend, dtype)
    sampler = new_sampler(policy)
    for ours, theirs in zip(policy.parameters(), original.parameters(), strict=True):
        ours.data.copy_(theirs.data.add_(0.05 * torch.randn_like(theirs)))
    sampler.weights_changed()
    assert sampler._model.cache.hidden.dtype == dtype
    assert dtype in {weight.dtype for weight in policy.parameters()}
    for request, reply in play(sampler, [0]):
        exact = of_tokens(flat_logprobs(original, request.prompt, reply.ids, reply.allowed), reply.ids)
        assert reply.logprobs == pytest.approx(exact.tolist(), abs=16 * torch.finfo(dtype).eps)


def test_a_mixture_of_experts_trains_in_bf16():
    policy, original = models("qwen3_moe", "reference", torch.bfloat16)
    assert play(new_sampler(policy), [0])
    stats = Learner(policy, UPDATE).update([on_policy(row, original) for row in random_rows(original, 0)], 1)
    assert (stats.skipped_steps, stats.logprob_gap < 0.1) == (0, True)


def test_steps_far_below_bf16s_resolution_add_up():
    policy, original = policy_and_original("llama", "reference", dtype=torch.bfloat16, num_hidden_layers=1)
    learner, rows = Learner(policy, replace(UPDATE, lr=1e-6, weight_decay=0.0)), random_rows(original, 0, 1)
    for iteration in range(1, 201):
        learner.update(rows, iteration)
    moved = (policy.decoder.norm.weight.cpu() - 1).abs()  # at 1, bf16's spacing is 0.008
    assert moved.median().item() == pytest.approx(200 * 1e-6, rel=0.1)
    name = "layers.0.mlp.down_proj.weight"
    master = learner.optimiser.masters()[f"decoder.{name}"]
    moved = (master - original.model.get_parameter(name)).abs()
    assert moved.median().item() == pytest.approx(200 * 1e-6, rel=0.1)
    assert torch.equal(policy.decoder.get_parameter(name), master.bfloat16())


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), OutOfMemory),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), OutOfMemory),
        (RuntimeError("anything else"), RuntimeError),
    ],
)
def test_only_running_out_of_memory_is_tried_again(error, expected):
    def fail(*_):
        raise error

    policy, original = models("llama", "reference", torch.float32)
    policy.decoder.norm.register_forward_hook(fail)
    with pytest.raises(expected):
        Learner(policy, UPDATE).update(random_rows(original, 0), 1)
