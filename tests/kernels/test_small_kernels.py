import copy
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kernel_inputs import far_apart, relative_error
from mage_fast.model.layer_parts import LayerParts
from mage_fast.model.llama_layer import Probe
from mage_fast.sampler.cached_attention import CachedAttention
from mage_fast.sampler.fused_layer import FusedLayer
from mage_kernels import native
from mage_kernels.group_normalise import group_normalise
from mage_kernels.layer_steps import gated, norm_rotate, rms_norm
from mage_kernels.linears import Adapters, Remake, linears
from mage_kernels.packed_linear import PackedWeight
from mage_kernels.paged_attention import PageTables
from mage_kernels.product import product
from small_models import policy_and_original

pytestmark = pytest.mark.usefixtures("on_two_threads")


@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_equal_rewards_give_exactly_zero(backend, divide, size):
    values = torch.full((size,), 0.35, dtype=torch.float64)
    assert group_normalise(values, torch.zeros(size).long(), divide, backend).tolist() == [0.0] * size


def test_shuffled_groups_of_three_one_and_two(backend):
    values, group = torch.tensor([1.0, 10, 5, 2, 14, 6]).double(), torch.tensor([0, 3, 1, 0, 3, 0])
    assert group_normalise(values, group, False, backend).tolist() == [-2, -2, 0, -1, 2, 3]
    expected = [-2 / 7**0.5, -(0.5**0.5), 0, -1 / 7**0.5, 0.5**0.5, 3 / 7**0.5]
    assert group_normalise(values, group, True, backend).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("divide", [False, True])
def test_many_groups_match_the_reference(divide):
    values, group = torch.randn(100_000).double(), torch.randint(20_000, (100_000,))
    expected = group_normalise(values, group, divide, "reference")
    torch.testing.assert_close(group_normalise(values, group, divide, "native"), expected)


@pytest.fixture(params=native.Arithmetic, ids=lambda each: each.name)
def dtype(request, monkeypatch):
    """Of the weights, with each way to multiply that this processor has."""
    if request.param > native.bf16_arithmetic():
        pytest.skip("this processor lacks those instructions")
    monkeypatch.setattr(native, "bf16_arithmetic", lambda: request.param)
    return torch.bfloat16 if request.param else torch.float32


@given(rows=st.integers(1, 160), inputs=st.sampled_from([1, 33, 576]), outputs=st.sampled_from([5, 64, 1031]))
def test_packed_linear_matches_fp64(dtype, rows, inputs, outputs):
    torch.manual_seed(rows)
    x, bias = torch.randn(rows, inputs), torch.randn(outputs)
    weight = (torch.randn(outputs, inputs) if rows % 2 else torch.randn(inputs, outputs).T).to(dtype)
    packed = PackedWeight(torch.zeros_like(weight))
    packed.repack(weight)
    seen = x.to(dtype) if native.bf16_arithmetic() > native.Arithmetic.WIDENED else x
    expected = F.linear(seen.double(), weight.double(), bias.double())
    assert relative_error(packed.linear(x, bias), expected) < 1e-5


def whole_numbers(*shape):
    """Their products and sums are exact, in any order."""
    return torch.randint(-8, 9, shape).float()


LAYOUTS = {
    "plain": whole_numbers,
    "transposed": lambda rows, columns: whole_numbers(columns, rows + 3).T[:rows],
    "spaced": lambda rows, columns: whole_numbers(2 * rows, 2 * columns)[::2, ::2],
    "repeated": lambda rows, columns: whole_numbers(rows, 1).expand(rows, columns),
}


@pytest.mark.parametrize(  # the last three span the kernel's blocks of rows, depth and columns
    ("rows", "depth", "columns"),
    [
        (0, 3, 4),
        (3, 0, 4),
        (3, 4, 0),
        (1, 1, 1),
        (7, 33, 5),
        (150, 1541, 70),
        (73, 769, 1575),
        (2050, 3, 4100),
    ],
)
def test_the_product_is_exact_and_stays_inside_its_output(dtype, rows, depth, columns):
    before, layouts = whole_numbers(rows + 2, columns + 2), list(LAYOUTS.values())
    pairs = [*zip(layouts, layouts, strict=True), *pairwise([*layouts, layouts[0]]), layouts[1::-1]]
    for number, (make_left, make_right) in enumerate(pairs[: 2 if rows > 1000 else None]):
        left, right = make_left(rows, depth), make_right(depth, columns)
        exact, accumulate = left @ right, number % 2
        assert torch.equal(product(left, right.to(dtype), dtype), exact)
        after, expected = before.clone(), before.clone()
        product(left, right, dtype, out=after[1:-1, 1:-1], accumulate=bool(accumulate))
        expected[1:-1, 1:-1] = exact + accumulate * before[1:-1, 1:-1]
        assert torch.equal(after, expected)


def test_a_product_reads_nothing_beside_its_sides_and_spreads_a_nan(dtype):
    left, right = torch.full((2, 40, 40), torch.nan)
    left[1:34, 1:36], right[1:36, 1:20] = whole_numbers(33, 35), whole_numbers(35, 19)
    left[3, 3] = torch.nan
    product(
        torch.full((64, 64), torch.nan), torch.full((64, 64), torch.nan), dtype
    )  # into its scratch memory
    left, right = left[1:34, 1:36], right[1:36, 1:20]
    for a, b in ((left, right), (right.T, left.T)):
        for result in (product(a, b, dtype), PackedWeight(b.T.to(dtype)).linear(a)):
            torch.testing.assert_close(result, a @ b, rtol=0, atol=0, equal_nan=True)


def test_the_product_refuses_what_it_would_misread():
    with pytest.raises(ValueError, match="cannot make"):
        product(torch.ones(2, 3), torch.ones(4, 5))
    with pytest.raises(ValueError, match="cannot make"):
        product(torch.ones(2, 3), torch.ones(3, 5), out=torch.ones(2, 4))
    with pytest.raises(TypeError, match=r"need torch.float32 on the CPU, got torch.bfloat16"):
        product(torch.ones(2, 3).bfloat16(), torch.ones(3, 5))


@pytest.mark.parametrize("frozen", ["nothing", "input", "weights"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank"), [(1, 1, 5, 0), (7, 33, 64, 2), (160, 130, 131, 3)]
)
def test_linear_layers_have_the_exact_gradients_in_fp32(dtype, rows, inputs, outputs, rank, frozen):
    """A weight's gradient has more digits than bf16 could hold."""
    sizes, outcomes = (outputs, 3), []
    x, weights = whole_numbers(inputs, rows).T, [whole_numbers(size, 2 * inputs)[:, ::2] for size in sizes]
    downs, ups = [whole_numbers(rank, inputs) for _ in sizes], [whole_numbers(size, rank) for size in sizes]
    upstream = [whole_numbers(size, rows).T for size in sizes]
    for backend, wide, narrow in (
        ("native", torch.float32, dtype),
        ("reference", torch.float64, torch.float64),
    ):
        half = x.to(wide).detach().requires_grad_(frozen != "input")
        held = [each.to(narrow).detach().requires_grad_(frozen != "weights") for each in weights]
        for each in held:
            each.grad_dtype = wide
        factors = [each.to(wide).detach().requires_grad_() for each in downs + ups if rank]
        adapters, remake = Adapters(factors[:2], factors[2:], 0.5), Remake(lambda half: 2 * half, (half,))
        outs = linears(2 * half, held, adapters, backend, remake if rank != 2 else None)
        torch.autograd.backward(outs, [each.to(wide) for each in upstream])
        outcomes.append([*outs, *(each.grad for each in (half, *held, *factors) if each.requires_grad)])
    for actual, exact in zip(*outcomes, strict=True):
        assert torch.equal(actual.double(), exact)


@pytest.mark.parametrize(("tokens", "dim"), [(1, 6), (3, 22), (200, 64)])
def test_layer_steps_match_their_formulas(tokens, dim):
    x, weight = 30 * torch.randn(tokens, 5, dim)[:, 1:4], torch.randn(dim)
    upstream, angles, outcomes = torch.randn(dim, tokens).T, torch.randn(2, tokens, dim), []
    for backend, dtype in (("native", torch.float32), ("reference", torch.float64)):
        heads, scale = leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, weight)]
        cos, sin = angles.to(dtype)
        outs = [
            rms_norm(heads, scale, 0.5, backend)[:, 2],
            *(gated(heads[:, 0] / 10, heads[:, 1], is_gelu, backend) for is_gelu in (False, True)),
            norm_rotate(heads, heads[:, :1], (scale, -scale, 0.5), cos, sin, backend)[1][:, 0],
            norm_rotate(heads, heads[:, :1], None, cos[:, 2:], sin[:, 2:], backend)[0][:, 1],
        ]
        gradients = (torch.autograd.grad(out, leaves, upstream, allow_unused=True) for out in outs)
        outcomes.append([*outs, *(each for pair in gradients for each in pair if each is not None)])
    for actual, exact in zip(*outcomes, strict=True):
        assert relative_error(actual, exact) < 1e-5


@pytest.mark.parametrize(
    ("tokens", "family"),
    [(1, "llama"), (3, "qwen2"), (200, "qwen3"), (9, "gemma3_text"), (2, "phi3"), (5, "granite")],
)
@torch.no_grad()
def test_the_packed_layer_matches_transformers_in_fp64(tokens, family):
    sizes = {"hidden_size": 44, "intermediate_size": 51, "head_dim": 22}
    layer = policy_and_original(family, "native", **sizes)[0].decoder.layers[0]
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    fused, hidden, angles = (
        FusedLayer(LayerParts.of(layer), Probe(layer).scoring),
        torch.randn(1, tokens, 44),
        torch.randn(2, 1, tokens, 16 if family == "phi3" else 22),
    )

    pages, pools = torch.randperm(tokens + 2)[:tokens], torch.zeros(2, tokens + 2, 2, 22)
    exact_pools, tables = pools.double(), PageTables.build([pages], [tokens])

    def run(forward, pools, angles):
        attend = CachedAttention(iter([pools]), pages, tables, "reference")
        return forward(hidden.to(pools, copy=True), position_embeddings=angles.to(pools), attend=attend)

    expected = run(copy.deepcopy(layer).double(), exact_pools, angles)
    assert relative_error(run(fused, pools, angles), expected) < 1e-5
    assert relative_error(pools, exact_pools) < 1e-5
    for wrong in (
        (pools, torch.zeros(2, 1, tokens, 24)),
        (pools[..., :20], angles[..., :4]),
        (pools[:, :0], angles),
    ):
        with pytest.raises(ValueError, match=r"do not fit a layer|the tables need"):
            run(fused, *wrong)


def test_packed_rows_beyond_two_to_the_31():
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    torch.testing.assert_close(PackedWeight(far_apart(weight)).linear(far_apart(x)), x @ weight.T)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_narrower_instruction_sets_pass_the_kernel_tests(capability):
    order = ["portable", "avx2", "avx512"]
    if order.index(native.instruction_set()) <= ["default", "avx2"].index(capability):
        pytest.skip("not narrower than the one that this process tests")
    files = ["test_head.py", "test_attention.py", "test_sampling_kernel.py", "test_small_kernels.py"]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-k",
            "not narrower and not reference]",
            *files,
        ],
        cwd=Path(__file__).parent,
        env=os.environ | {"ATEN_CPU_CAPABILITY": capability},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
