"""The kernels on their own, as another trainer calls them."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mage_kernels import TreeLayout, attend_over_tree, fused_logprobs, fused_policy_loss, normalise_by_group
from places import ROOT

MANUAL = (ROOT / "docs/python.md").read_text()
_, KERNELS = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def test_the_manuals_kernel_example_has_the_gradient_of_flat_rows():
    names = {}
    exec(KERNELS, names)
    embedding, head, losses = names["embedding"], names["head"], []
    for row, advantage in (([5, 6, 7, 8], 0.5), ([5, 6, 9], -0.5)):
        heads = embedding(torch.tensor(row)).view(-1, 2, 16).transpose(0, 1)
        hidden = (
            F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(0, 1).flatten(1)
        )
        policy = torch.distributions.Categorical(logits=head(hidden[1:-1]))
        losses.append(-advantage * policy.log_prob(torch.tensor(row[2:])) - 0.001 * policy.entropy())
    weights = [embedding.weight, head.weight]
    expected = torch.autograd.grad(torch.cat(losses).mean(), weights)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected))


def test_logprobs_with_a_bias_a_temperature_and_strided_inputs():
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((16, 7), (16, 1031), (2062,))]
    hidden, weight, bias = leaves[0].T, leaves[1].T, leaves[2][::2]
    tokens, upstream = torch.randint(1031, (14,))[::2], torch.randn(7)
    ours = fused_logprobs(hidden, weight, tokens, bias=bias, temperature=0.6)
    plain = -F.cross_entropy(F.linear(hidden, weight, bias) / 0.6, tokens, reduction="none")
    results = [
        (each, torch.autograd.grad(each @ upstream, leaves, retain_graph=True)) for each in (ours, plain)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dim", "state"), [(8, "inference"), (24, "checkpoint"), (40, "autocast")])
@pytest.mark.filterwarnings("error")
def test_a_first_use_may_come_in_any_state_of_autograd(dim, state):
    """Each width is new, so each has the check still to run."""
    heads = torch.randn(3, 1, dim, requires_grad=True)
    attend = partial(attend_over_tree, heads, heads, layout=TreeLayout.from_depths(torch.tensor([0, 1, 1])))
    if state == "checkpoint":
        first = checkpoint(attend, heads, use_reentrant=False)
        first.sum().backward()
    else:
        with torch.inference_mode() if state == "inference" else torch.autocast("cpu"):
            first = attend(heads)
    assert torch.equal(first, attend(heads))


def test_groups_may_have_any_numbers():
    values, group = torch.tensor([1.0, 5.0, 3.0]), torch.tensor([10**12, -4, 10**12])
    assert normalise_by_group(values, group).tolist() == [-1, 0, 1]


def test_a_fallback_is_announced():
    hidden, weight = torch.randn(2, 8, dtype=torch.float16), torch.randn(5, 8)
    with pytest.warns(UserWarning, match="slower reference kernels"):
        assert fused_logprobs(hidden, weight, torch.tensor([0, 4])).shape == (2,)


H, W, T, Q = torch.zeros(2, 4), torch.zeros(5, 4), torch.tensor([0, 1]), torch.zeros(2, 1, 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fused_logprobs(H[None], W, T), "must be 2-D"),
        (lambda: fused_logprobs(H, W, T[:1]), "one for each hidden state"),
        (lambda: fused_logprobs(H, W, torch.tensor([0, -100])), "outside the head"),
        (lambda: fused_logprobs(H, W, T, temperature=0), "above 0"),
        (lambda: fused_logprobs(H.double(), W, T), "not torch.float64"),
        (lambda: fused_policy_loss(H, W, T, H, H), "need 2 values"),
        (lambda: fused_policy_loss(H, W, T, T, T, kl_coef=0.1), "needs ref_logp"),
        (lambda: attend_over_tree(Q, Q, Q, TreeLayout.from_depths([0])), "a tree of 1"),
        (lambda: normalise_by_group(T, T), "vector of floats"),
    ],
)
def test_a_kernel_refuses_what_does_not_fit(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
