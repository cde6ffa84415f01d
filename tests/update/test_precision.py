"""16-bit weights over fp32 masters. Triton's interpreter has no bf16, so without a GPU it runs in fp16."""

from dataclasses import replace

import pytest
import torch

from conversations import new_sampler, play
from flat_rows import UPDATE, assert_same_gradient, random_rows
from kernel_inputs import DEVICE, ON_GPU_IF_ANY
from mage_fast.model import check
from mage_fast.model.check import checked_policy
from mage_fast.model.device import OutOfMemory
from mage_fast.model.lora import add_adapters
from mage_fast.model.precision import hold_in, narrow_weights
from mage_fast.records import CreditedRow
from mage_fast.update.learner import Learner
from mage_kernels.backend import BY_BACKEND
from resolving import row_with
from small_models import FEATURES, VOCABULARY, flat_logprobs, of_tokens, policy_and_original, small_model

pytestmark = ON_GPU_IF_ANY
TRITON_DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
DENSE = [family for family in FEATURES if "moe" not in family]  # rounding can change a token's experts
INTERPRETED = [] if DEVICE.type == "cuda" else [pytest.mark.slow]
CASES = [
    *((family, "reference", torch.bfloat16) for family in DENSE),
    *((family, "native", torch.bfloat16) for family in DENSE if DEVICE.type == "cpu"),
    *(
        pytest.param(family, "triton", TRITON_DTYPE, marks=INTERPRETED)
        for family in ("qwen3", "gemma2", "phi")
    ),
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
    few = {"count": 3} if backend == "triton" and INTERPRETED else {}
    rows = [on_policy(row, original) for row in random_rows(original, 0, **few)]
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


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the C++ kernels")
@pytest.mark.parametrize(
    ("family", "lora_rank"), [("qwen2", 3), ("phi3", 3), ("gpt2", 3), ("gemma3_text", 0)]
)
def test_on_a_cpu_both_halves_agree_in_bf16_and_follow_adapters_and_norms(family, lora_rank):
    model = small_model(family).eval()
    if lora_rank:
        add_adapters(model, lora_rank, seed=0)
    hold_in(model, narrow_weights(model, not lora_rank, False), torch.bfloat16)
    policy = checked_policy(model, VOCABULARY, 256)
    policy.kernels = BY_BACKEND["native"]._replace(dtype=torch.bfloat16)
    sampler, learner = (
        new_sampler(policy),
        Learner(policy, replace(UPDATE, lora_rank=lora_rank, temperature=1.0)),
    )
    before = play(sampler, [0])
    for name, weight in policy.named_parameters():
        if "lora_B" in name or (not lora_rank and "norm" in name):
            weight.data.normal_(std=0.01)
    sampler.weights_changed()
    assert play(sampler, [0]) != before
    rows = [
        row_with(
            prompt_ids=ask.prompt, reply_ids=reply.ids, logprobs=reply.logprobs, allowed_ids=reply.allowed
        )
        for ask, reply in play(sampler, range(4))
    ]
    assert learner.backward([CreditedRow(row, 0, advantage=1.0) for row in rows], 1).logprob_gap < 0.02


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the C++ kernels")
@pytest.mark.parametrize("instructions", ["AMX", None])
def test_a_run_is_told_what_would_be_faster(instructions, monkeypatch):
    monkeypatch.setattr(check, "bf16_instructions", lambda: instructions)

    def notes(family, **options):
        return " ".join(check.speed_notes(policy_and_original(family, "native", **options)[0]))

    assert ("--precision bf16 would be faster" in notes("llama", hidden_size=128)) == bool(instructions)
    assert notes("llama") == notes("granite", hidden_size=128, dtype=torch.bfloat16) == ""
    assert "transformers' own, slower steps" in notes("gpt2")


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
