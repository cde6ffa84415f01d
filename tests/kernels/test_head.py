import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernel_inputs import far_apart, relative_error
from mage_kernels.head import Head, Objective, Targets, fused, head_loss, token_logprobs
from mage_kernels.logits import LogitTransform

pytestmark = pytest.mark.usefixtures("on_two_threads")
PLAIN = LogitTransform()
transforms = st.builds(
    LogitTransform,
    st.sampled_from([1.0, 0.25]),
    st.sampled_from([0.0, 2.0, 30.0]),
    st.sampled_from([1.0, 0.6]),
)


def leaves(tensors, dtype):
    return [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]


def loss_of_logits(logits, column, objective, backend):
    """Runs the head on the identity, so that its input is the logits."""
    logits = torch.as_tensor(logits).clone().requires_grad_()
    head = Head(torch.eye(logits.shape[1]), None, PLAIN)
    result = head_loss(
        logits, head, Targets(torch.arange(len(logits)), torch.tensor(column)), objective, backend
    )
    result.loss.backward()
    return result, logits.grad


@given(
    seed=st.integers(0, 1000),
    rows=st.integers(1, 12),
    columns=st.sampled_from([2, 7, 64, 1031]),
    transform=transforms,
    masked=st.booleans(),
    clipped=st.booleans(),
)
@pytest.mark.parametrize("our_product", [False, True])
def test_loss_and_gradients_match_fp64(our_product, seed, rows, columns, transform, masked, clipped):
    torch.manual_seed(seed)
    inputs = torch.randn(rows, 10), torch.randn(columns, 10) / 2, torch.randn(columns)
    row, column = torch.randint(rows, (3 * rows,)).sort().values, torch.randint(columns, (3 * rows,))
    allowed = torch.rand(rows, columns) < 0.5
    allowed[row, column] = allowed[:, :2] = True
    targets = Targets(row, column, allowed if masked else None)
    logp = token_logprobs(inputs[0], Head(*inputs[1:], transform), targets, "reference")
    old_logp, ref_logp = logp + torch.randn(2, len(row)) * torch.tensor([[0.8], [2.0]])
    objective = Objective(
        torch.randn(len(row)), torch.rand(len(row)), old_logp if clipped else None, ref_logp, 0.3, (0.7, 1.3)
    )

    outcomes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fused.CHUNK_ROWS, "cpu", 5)
        patch.setattr("mage_kernels.product.beats_torch", lambda weight: our_product)
        for backend, dtype in (("native", torch.float32), ("reference", torch.float64)):
            hidden, weight, bias = leaves(inputs, dtype)
            result = head_loss(hidden, Head(weight, bias, transform), targets, objective, backend)
            (-0.7 * result.loss).backward()
            outcomes.append([*result, hidden.grad, weight.grad, bias.grad])
    for actual, expected in zip(*outcomes, strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("advantage", "ratio", "loss", "has_gradient"),
    [
        (2.0, 1.1, -2.2, True),
        (2.0, 1.5, -2.4, False),
        (2.0, 0.5, -1.0, True),
        (-2.0, 0.5, 1.6, False),
        (-2.0, 2.0, 4.0, True),
        (-2.0, 5.0, 6.0, False),
    ],
)
def test_each_branch_of_the_clipped_loss(backend, advantage, ratio, loss, has_gradient):
    objective = Objective(torch.tensor([advantage]), torch.zeros(1), torch.tensor([math.log(0.5 / ratio)]))
    result, gradient = loss_of_logits([[0.0, 0.0]], [0], objective, backend)
    assert result.loss.item() == pytest.approx(loss)
    assert gradient[0].tolist() == pytest.approx([loss / 2, -loss / 2] if has_gradient else [0, 0])


def test_a_log_ratio_of_200_gives_finite_gradients(backend):
    logp = torch.full((3,), math.log(0.5))
    objective = Objective(torch.tensor([1.0, 0.0, -1.0]), torch.zeros(3), logp - 200, logp + 200, kl_coef=1.0)
    result, gradient = loss_of_logits(torch.zeros(3, 2), [0, 0, 0], objective, backend)
    assert result.loss.item() == pytest.approx(-1.2 + 0 + 3 + 3 * 10)
    assert gradient.eq(0).all()


@pytest.mark.parametrize("field", ["advantage", "old_logp", "ref_logp"])
def test_a_nan_input_shows_in_the_loss(backend, field):
    sound = Objective(torch.ones(1), torch.zeros(1), -torch.ones(1), -torch.ones(1), kl_coef=0.1)
    result, _ = loss_of_logits(
        [[0.0, 0.0]], [0], replace(sound, **{field: torch.tensor([math.nan])}), backend
    )
    assert result.loss.isnan()


@pytest.mark.parametrize(("backend", "columns"), [("reference", 1031), ("native", 1031), ("native", 151_936)])
def test_one_high_logit_among_low_ones(backend, columns):
    logits = torch.full((columns,), -40.0)
    logits[-1] = -20.0
    targets = Targets(torch.tensor([0, 0]), torch.tensor([columns - 1, 0]))
    logp = token_logprobs(torch.ones(1, 1), Head(logits[:, None], None, PLAIN), targets, backend)
    assert logp.max() <= 0
    torch.testing.assert_close(logp.double(), logits.double().log_softmax(0)[[-1, 0]], rtol=0, atol=2e-6)


@given(transform=transforms)
def test_logprobs_carry_any_upstream_gradient_through_strided_inputs(transform):
    torch.manual_seed(0)
    stored = torch.randn(12, 8), torch.randn(6, 1031), torch.randn(2062)
    targets = Targets(torch.arange(4), torch.tensor([3, 0, 1030, 0, 0, 0, 517, 0])[::2])
    upstream = torch.tensor([0.0, 9, 2, 9, -1, 9, 0.5, 9])[::2]
    gradients = []
    for backend, dtype in (("native", torch.float32), ("reference", torch.float64)):
        hidden, weight, bias = tensors = leaves(stored, dtype)
        logp = token_logprobs(hidden.T[::2, ::2], Head(weight.T, bias[::2], transform), targets, backend)
        logp.backward(upstream.to(dtype))
        gradients.append([tensor.grad for tensor in tensors])
    for actual, expected in zip(*gradients, strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_rows_beyond_two_to_the_31():
    logits, column = torch.randn(3, 100), torch.tensor([1, 2, 99])
    objective = Objective(torch.ones(3), torch.zeros(3))
    spread, results = far_apart(logits), torch.zeros(4, 3)
    fused.head_rows(spread, PLAIN, torch.arange(4), column, objective, results)
    expected, gradient = loss_of_logits(logits, column.tolist(), objective, "reference")
    torch.testing.assert_close(results[0], expected.logp)
    torch.testing.assert_close(spread, gradient)


@pytest.mark.parametrize(
    ("row", "column", "allowed", "message"),
    [
        ([0], [4], None, "outside the head"),
        ([0], [-1], None, "outside the head"),
        ([1, 0], [0, 0], None, "must ascend"),
        ([2], [0], None, "must ascend"),
        ([0], [1], torch.eye(2, 4).bool(), "must be allowed"),
    ],
)
def test_bad_targets_are_refused(backend, row, column, allowed, message):
    targets = Targets(torch.tensor(row), torch.tensor(column), allowed)
    with pytest.raises(ValueError, match=message):
        token_logprobs(torch.ones(2, 3), Head(torch.ones(4, 3), None, PLAIN), targets, backend)


def test_the_native_kernel_refuses_other_types():
    head = Head(torch.ones(4, 3).double(), None, PLAIN)
    with pytest.raises(TypeError, match=r"need torch.float32 on the CPU, got torch.float64"):
        token_logprobs(torch.ones(1, 3).double(), head, Targets(*torch.zeros(2, 1).long()), "native")
