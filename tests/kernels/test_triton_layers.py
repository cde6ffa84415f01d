"""The GPU's fused layers and sampling: on a GPU if there is one, else in the interpreter."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conversations import assert_matches_flat, new_sampler, play
from flat_rows import UPDATE, flat_loss, random_rows
from kernel_inputs import DEVICE, ON_GPU_IF_ANY, relative_error
from mage_fast.model import llama_layer
from mage_fast.model.check import checked_policy
from mage_fast.model.lora import add_adapters
from mage_fast.model.precision import hold_in
from mage_fast.records import CreditedRow
from mage_fast.sampler.joined_layer import JoinedLayer
from mage_fast.update.learner import Learner
from mage_kernels.attention import AttentionShape, Scoring
from mage_kernels.backend import Kernels
from mage_kernels.layer_steps import add_norm, gated, norm_rotate
from mage_kernels.logits import LogitTransform
from mage_kernels.sampling import sample
from mage_kernels.self_check import Workload, check_kernel
from resolving import row_with
from small_models import VOCABULARY, small_model

pytest.importorskip("triton")
pytestmark = ON_GPU_IF_ANY
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "heads"), [(8, (1, 1, 2)), (2560, (32, 8, 128)), (130, (9, 3, 20))])
def test_each_step_and_its_gradients_match_fp64(dtype, width, heads):
    shapes = frozenset({AttentionShape(*heads, heads[2], Scoring(1.0))})
    result = check_kernel("layers", "triton", Workload(DEVICE, dtype, shapes, width=width))
    assert result.passed, result.detail


@pytest.mark.parametrize("is_gelu", [False, True])
def test_extreme_gates_stay_finite(is_gelu):
    gate = torch.tensor([[-1e4, -90.0, 0.0, 90.0, 1e4]], device=DEVICE, requires_grad=True)
    out = gated(gate, torch.ones_like(gate), is_gelu, "triton")
    assert out[0].tolist() == pytest.approx([0, 0, 0, 90, 1e4])
    assert torch.autograd.grad(out.sum(), gate)[0][0].tolist() == pytest.approx([0, 0, 0.5, 1, 1])


def test_shapes_that_would_be_read_past_their_end_are_refused():
    x, heads = torch.zeros(2, 4), torch.zeros(2, 1, 4)
    for call in (
        lambda: add_norm(x, x[:1], x[0], 0.1, x.dtype, "triton"),
        lambda: add_norm(x, None, x[0, :3], 0.1, x.dtype, "triton"),
        lambda: norm_rotate(heads, heads, None, x[:, :3], x[:, :3], "triton"),
        lambda: norm_rotate(heads, heads, (x[0, :2], x[0], 0.1), x, x, "triton"),
    ):
        with pytest.raises(ValueError, match=r"need|must"):
            call()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(parent=settings.get_profile("costly"))
@given(seed=st.integers(0, 1000), columns=st.sampled_from([1, 7, 300, 4100]), cap=st.sampled_from([0.0, 3.0]))
def test_sampling_draws_the_references_tokens(dtype, seed, columns, cap):
    torch.manual_seed(seed)
    logits = (3 * torch.randn(4, columns + 3)).to(DEVICE, dtype)[:, :columns]
    keys = torch.randint(-(2**63), 2**63 - 1, (4,)).to(DEVICE)
    ids, allowed = (
        (None, None) if seed % 2 else (5 * torch.arange(columns, device=DEVICE), logits >= logits[:, :1])
    )
    transform = LogitTransform(0.5, cap, 0.7)
    tokens, logp = sample(logits.clone(), keys, transform, "triton", ids, allowed)
    expected = sample(logits.double(), keys, transform, "reference", ids, allowed)
    assert (tokens.tolist(), logp.tolist()) == (
        expected[0].tolist(),
        pytest.approx(expected[1].tolist(), abs=1e-5),
    )


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_logit_reaches_the_log_prob():
    logits = torch.zeros(1, 3000, device=DEVICE).index_fill(1, torch.tensor(5, device=DEVICE), torch.nan)
    assert sample(logits, torch.tensor([1], device=DEVICE), LogitTransform(), "triton")[1].isnan().all()


def models(family, lora_rank):
    """Only the layers' kernels are Triton's, since its interpreter is slow."""
    model = small_model(family, **({"mlp_bias": True} if family == "llama" else {})).eval()
    base = copy.deepcopy(model)
    if lora_rank:
        add_adapters(model, lora_rank, seed=0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name or ("norm" in name and not lora_rank):
                weight += 0.02 * torch.randn_like(weight)
    original, policy = copy.deepcopy(model), checked_policy(model.to(DEVICE), VOCABULARY, 256)
    policy.kernels = Kernels(layers="triton")
    return policy, original, base if lora_rank else copy.deepcopy(original)


@pytest.mark.parametrize(
    ("family", "lora_rank"),
    [
        ("qwen3", 0),
        ("qwen2", 3),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("llama", 0),
                ("mistral", 0),
                ("qwen3", 3),
                ("gemma3_text", 0),
                ("phi3", 3),
                ("granite", 0),
            ]
        ),
    ],
)
def test_a_fused_model_has_the_flat_gradient_and_its_sampler_follows_each_step(family, lora_rank):
    policy, original, base = models(family, lora_rank)
    sampler, rows = new_sampler(policy), random_rows(original, 0, count=2)
    config = replace(UPDATE, lora_rank=lora_rank, kl_coef=0.5, gradient_checkpointing=bool(lora_rank))
    learner = Learner(policy, config)
    learner.backward(rows, iteration=1)
    flat_loss(original, rows, config, reference=base).backward()
    pairs = list(zip(policy.parameters(), original.parameters(), strict=True))
    assert all(relative_error(ours.grad.cpu(), its.grad) < 1e-4 for ours, its in pairs if its.requires_grad)
    assert all(isinstance(layer.forward, llama_layer.LlamaLayer) for layer in policy.layers)
    assert [layer.hands_on_update for layer in sampler._model._copy.decoder.layers] == [True, False]

    new_sampler(policy)  # which must not take the weights from under the first
    learner.optimiser.step(lr=0.01)
    sampler.weights_changed()
    for ours, its in pairs:
        its.data.copy_(ours.data)
    assert_matches_flat(play(sampler, [1]), original)


@pytest.mark.parametrize(("family", "lora_rank"), [("gemma3_text", 0), ("phi3", 3)])
def test_in_16_bits_every_product_has_sides_of_one_type(family, lora_rank):
    """CUDA refuses any other, and so does `wide_product` on a CPU."""
    policy, original, _ = models(family, lora_rank)
    policy.kernels = policy.kernels._replace(dtype=DTYPES[-1])
    hold_in(policy, {weight for name, weight in policy.named_parameters() if is_product(name)}, DTYPES[-1])
    rows = [CreditedRow(row_with(prompt_ids=(1, 2, 3)), 0, advantage=1.0)]
    Learner(policy, replace(UPDATE, lora_rank=lora_rank)).backward(rows, iteration=1)
    flat_loss(original, rows, UPDATE).backward()
    pairs = zip(policy.parameters(), original.parameters(), strict=True)
    assert all(relative_error(ours.grad.cpu(), its.grad) < 0.1 for ours, its in pairs if its.requires_grad)


def is_product(name):
    return name.endswith(("_proj.weight", "base_layer.weight"))


def test_a_layer_that_differs_from_its_fused_form_stays_as_it_is():
    policy, original, _ = models("qwen3", 0)
    for model in (policy.decoder, original.model):
        model.layers[1].mlp.act_fn = torch.nn.Tanh()
    with pytest.warns(UserWarning, match="differs from its fused form"):
        sampler = new_sampler(policy)
    assert [type(layer) is JoinedLayer for layer in sampler._model._copy.decoder.layers] == [True, False]
    assert_matches_flat(play(sampler, [1]), original)
