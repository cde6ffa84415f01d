"""The Triton kernels against the fp64 reference: on a GPU if there is one, else in the interpreter."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_inputs import (
    DEVICE,
    ON_GPU_IF_ANY,
    output_and_gradients,
    random_depths,
    random_heads,
    relative_error,
    scorings,
    untouched_floats,
)
from mage_fast.sampler.inference_copy import CastHead
from mage_kernels.attention import Scoring
from mage_kernels.gpu.page_tiles import Tiles
from mage_kernels.head import Head, Objective, Targets, fused, head_loss, token_logprobs
from mage_kernels.logits import LogitTransform
from mage_kernels.paged_attention import PageTables, paged_attention
from mage_kernels.self_check import Workload, check_kernel
from mage_kernels.tree_layout import TreeLayout

gpu_head = pytest.importorskip("mage_kernels.gpu.head")
gpu_paged = pytest.importorskip("mage_kernels.gpu.paged_attention")
gpu_tree = pytest.importorskip("mage_kernels.gpu.tree_attention")

pytestmark = ON_GPU_IF_ANY
# Of the largest element. The 16-bit ones are four roundings; the interpreter's bf16 product is broken.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3} | (
    {torch.bfloat16: 1.6e-2} if DEVICE.type == "cuda" else {}
)
dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
head_shapes = st.sampled_from([(1, 1, 8, 8), (3, 1, 128, 128), (4, 2, 20, 12), (2, 2, 32, 160)])


@pytest.fixture(autouse=True)
def _first_blocks(monkeypatch):
    """On a GPU, timing all the candidates at each of these shapes would take minutes."""
    monkeypatch.setattr("mage_kernels.gpu.tuning._card", lambda _: None)


def assert_close(actual, expected, dtype):
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).abs().max() <= TOLERANCES[dtype] * exact.abs().max().clamp(min=1)


@dtypes
@settings(parent=settings.get_profile("costly"))
@given(
    seed=st.integers(0, 1000),
    tokens=st.sampled_from([1, 17, 129, 300]),
    branching=st.sampled_from([0, 0.02, 0.3]),
    shape=head_shapes,
    scoring=scorings,
)
def test_tree_attention(dtype, seed, tokens, branching, shape, scoring):
    torch.manual_seed(seed)
    if dtype == torch.float32 or max(shape[2:]) > 128:
        tokens = min(tokens, 53)  # as many small blocks as the others have large ones
    layout = TreeLayout.from_depths(random_depths(tokens, branching, seed), DEVICE)
    query, key, value = (tensor.to(DEVICE, dtype) for tensor in random_heads(tokens, tokens, shape))
    inputs = query.transpose(0, 1).contiguous().transpose(0, 1), key, value
    upstream = torch.randn(tokens, shape[0], shape[3]).to(DEVICE, dtype)
    expected = output_and_gradients(
        [tensor.double() for tensor in inputs], layout, scoring, "reference", upstream
    )
    assert_close(output_and_gradients(inputs, layout, scoring, "triton", upstream), expected, dtype)


@pytest.mark.parametrize(
    ("window", "expected"),
    [(0, [[0], [0, 1], [0, 1, 2], [0, 3], [4]]), (2, [[0], [0, 1], [1, 2], [0, 3], [4]])],
)
def test_blocks_with_no_visible_pair_are_skipped(window, expected):
    layout = TreeLayout.from_depths([*range(12), *range(4, 8), *range(3)])
    counts, numbers = gpu_tree.key_blocks_seen(layout, window, gpu_tree.Tiling(4, 4, 1, 1))
    assert [row[:count].tolist() for row, count in zip(numbers, counts, strict=True)] == expected


@dtypes
@settings(parent=settings.get_profile("costly"))
@given(
    seed=st.integers(0, 1000),
    sequences=st.lists(
        st.tuples(st.sampled_from([0, 3, 600]), st.sampled_from([1, 1, 2, 23])), min_size=1, max_size=3
    ),
    shape=st.one_of(head_shapes, st.just((20, 1, 16, 16))),
    scoring=scorings,
)
def test_paged_attention(dtype, seed, sequences, shape, scoring):
    torch.manual_seed(seed)
    counts = [new for _, new in sequences]
    pages = [(1 + torch.randperm(640)[: cached + new]).tolist() for cached, new in sequences]
    assert_paged_attention_is_exact(PageTables.build(pages, counts, DEVICE), shape, scoring, dtype)


@dtypes
@settings(parent=settings.get_profile("costly"))
@given(
    seed=st.integers(0, 1000),
    sequences=st.lists(
        st.tuples(st.sampled_from([70, 300]), st.sampled_from([0, 1, 40]), st.sampled_from([1, 1, 3])),
        min_size=2,
        max_size=4,
    ),
    shape=st.sampled_from([(2, 2, 8, 8), (3, 1, 20, 12)]),
    scoring=scorings,
)
def test_paged_attention_in_teams(dtype, seed, sequences, shape, scoring):
    """With nothing of its own, a sequence's queries lie inside the prefix that the team shares."""
    torch.manual_seed(seed)
    pages = [
        [*range(1, 1 + shared), *(301 + torch.randperm(40)[:own]).tolist()] for shared, own, _ in sequences
    ]
    tables = PageTables.build(pages, [new for *_, new in sequences], DEVICE)
    assert_paged_attention_is_exact(tables, shape, scoring, dtype)


def poisoned(like, *size, **options):
    return like.new_full(size, torch.nan if like.is_floating_point() else -1, **options)


def assert_paged_attention_is_exact(tables, shape, scoring, dtype):
    heads = random_heads(sum(tables.query_counts), tables.highest_page + 1, shape)
    inputs = [tensor.to(DEVICE, dtype) for tensor in heads]
    inputs[1][0] = inputs[2][0] = torch.nan  # a page that no table holds may contain anything
    expected = paged_attention(*(tensor.double() for tensor in inputs), tables, scoring, "reference")
    with pytest.MonkeyPatch.context() as patch:  # and so may a partial result that no program wrote
        patch.setattr(torch.Tensor, "new_empty", poisoned)
        assert_close([paged_attention(*inputs, tables, scoring, "triton")], [expected], dtype)


def test_a_padded_step_gives_its_idle_tokens_zeros():
    query, *pools = (tensor.to(DEVICE) for tensor in random_heads(5, 72, (4, 1, 8, 8)))
    tables = PageTables.build([[*range(70), 70], [*range(70), 71]], [1, 1], DEVICE)
    expected = paged_attention(query[:2], *pools, tables, Scoring(0.3), "triton")
    padded = replace(
        tables, query_counts=(5,), plans={size: Tiles.of(tables, size, 5) for size in tables.plans}
    )
    actual = paged_attention(query, *pools, padded, Scoring(0.3), "triton")
    torch.testing.assert_close(actual, torch.cat([expected, torch.zeros_like(query[2:])]))


@pytest.mark.parametrize(("tokens", "splits"), [(8, 11), (64, 4), (576, 4), (2048, 1)])
def test_long_contexts_are_split_in_every_decode_step(tokens, splits):
    assert gpu_paged.split_count(tokens, programs=8 * (tokens + tokens // 2)) == splits


@pytest.mark.parametrize(
    ("module", "name", "tiling"),
    [
        pytest.param(
            module, name, tiling, id=f"{name}{tuple(tiling)}", marks=ON_GPU_IF_ANY or pytest.mark.slow
        )
        for module in (gpu_paged, gpu_tree)
        for name, candidates in vars(module).items()
        if isinstance(candidates, gpu_tree.Candidates)
        for tiling in candidates.large
    ],
)
def test_whichever_blocks_the_card_chooses_are_exact(module, name, tiling, monkeypatch):
    monkeypatch.setattr(module, name, gpu_tree.Candidates((tiling,)))
    torch.manual_seed(0)
    dtype, shape, scoring = list(TOLERANCES)[-1], (2, 1, 16, 16), Scoring(0.3, 1.5, 280)
    if module is gpu_paged:
        pages = [[*range(1, 301), 301], [*range(1, 301), 302, 303], [*range(340, 300, -1)]]
        return assert_paged_attention_is_exact(
            PageTables.build(pages, [1, 2, 37], DEVICE), shape, scoring, dtype
        )
    layout, scoring = (
        TreeLayout.from_depths([*range(131), *range(20, 40)], DEVICE),
        scoring._replace(window=100),
    )
    inputs = [tensor.to(DEVICE, dtype) for tensor in random_heads(151, 151, shape)]
    expected = output_and_gradients(
        [each.double() for each in inputs], layout, scoring, "reference", inputs[0]
    )
    assert_close(output_and_gradients(inputs, layout, scoring, "triton", inputs[0]), expected, dtype)


def test_pages_beyond_two_to_the_31():
    query, key, _ = (tensor.to(DEVICE) for tensor in random_heads(1, 3, (2, 1, 64, 64)))
    far, size = [0, 2**25, 2**25 + 1], (2**25 + 2) * 64
    pool = (torch.empty(size, device=DEVICE) if DEVICE.type == "cuda" else untouched_floats(size)).view(
        -1, 1, 64
    )
    pool[far] = key
    actual = paged_attention(query, pool, pool, PageTables.build([far], [1], DEVICE), Scoring(0.1), "triton")
    near = PageTables.build([[0, 1, 2]], [1], DEVICE)
    torch.testing.assert_close(actual, paged_attention(query, key, key, near, Scoring(0.1), "reference"))


def row_kernel(logits, transform, targets, objective):
    """Returns logp, entropy, KL, loss and the logits' gradient."""
    rows, columns = logits.shape
    padded = torch.full((rows, columns + -columns % 16), torch.nan, device=DEVICE)[:, :columns].copy_(logits)
    results = torch.zeros(4, len(targets.row), device=DEVICE)
    entry_start = torch.searchsorted(targets.row, torch.arange(rows + 1, device=DEVICE))
    gradient = gpu_head.head_rows(
        padded, transform, entry_start, targets.column, objective, results, logits.dtype
    )
    return *results[:3], results[3].sum(), gradient


@dtypes
@settings(parent=settings.get_profile("costly"))
@given(
    seed=st.integers(0, 1000),
    columns=st.sampled_from([2, 1031, 4100]),
    entries=st.sampled_from([1, 5, 80]),
    transform=st.builds(
        LogitTransform, st.sampled_from([1, 0.25]), st.sampled_from([0, 2, 30]), st.sampled_from([1, 0.6])
    ),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_head_rows(dtype, seed, columns, entries, transform, switches):
    torch.manual_seed(seed)
    masked, clipped, with_kl = switches
    logits = (3 * torch.randn(2, columns)).to(DEVICE, dtype)
    row, column = torch.randint(2, (entries,)).sort().values, torch.randint(columns, (entries,))
    allowed = torch.rand(2, columns) < 0.5 * (torch.arange(columns) >= columns - 4)  # whole blocks are masked
    allowed[row, column] = allowed[:, -1] = True
    targets = Targets(row.to(DEVICE), column.to(DEVICE), allowed.to(DEVICE) if masked else None)
    exact_logits = logits.double().requires_grad_()
    identity = Head(torch.eye(columns, dtype=torch.float64, device=DEVICE), None, transform)
    logp = token_logprobs(exact_logits, identity, targets, "reference").detach().float()
    advantage, coef, old, ref = torch.randn(4, entries).to(DEVICE)
    objective = Objective(
        advantage,
        coef.abs(),
        logp + old if clipped else None,
        logp + 2 * ref if with_kl else None,
        0.3,
        (0.7, 1.3),
    )

    expected = head_loss(exact_logits, identity, targets, objective, "reference")
    expected.loss.backward()
    if masked:
        logits = logits.masked_fill(~targets.allowed, -torch.inf)
    *results, gradient = row_kernel(logits, transform, targets, objective)
    assert_close(results, [*expected[1:], expected.loss], torch.float32)
    assert_close([gradient], [exact_logits.grad], dtype)


def one_entry(logits, advantage=1.0, old_logp=None, ref_logp=None):
    terms = (advantage, 0.0, old_logp, ref_logp)
    objective = Objective(
        *(None if term is None else torch.tensor([term], device=DEVICE) for term in terms), 1.0
    )
    targets = Targets(*torch.zeros(2, 1, dtype=torch.int64, device=DEVICE))
    return row_kernel(logits[None].to(DEVICE), LogitTransform(), targets, objective)


def test_a_likely_target_keeps_its_small_gradient_in_16_bits():
    *_, gradient = one_entry(torch.tensor([8.0, 0.0]).half())
    assert gradient[0].tolist() == pytest.approx([-1 / (1 + math.exp(8)), 1 / (1 + math.exp(8))], rel=2e-3)


def test_one_high_logit_among_low_ones():
    logits = torch.tensor([-20.0] + [-40.0] * 1030)
    logp = one_entry(logits)[0].item()
    assert logp <= 0
    assert logp == pytest.approx(logits.double().log_softmax(0)[0].item(), abs=1e-6)


@pytest.mark.parametrize(("advantage", "loss"), [(1.0, 8.8), (0.0, 10.0), (-1.0, 13.0)])
def test_a_log_ratio_of_200_gives_no_gradient(advantage, loss):
    *_, total, gradient = one_entry(torch.zeros(2), advantage, old_logp=-200.0, ref_logp=200.0)
    assert (total.item(), gradient.tolist()) == (pytest.approx(loss), [[0, 0]])


@pytest.mark.parametrize("name", ["advantage", "old_logp", "ref_logp"])
def test_a_nan_input_reaches_the_gradient(name):
    assert one_entry(torch.zeros(2), **{"old_logp": -1.0, name: math.nan})[-1].isnan().all()


def test_logprobs_carry_any_upstream_gradient_across_chunks(monkeypatch):
    monkeypatch.setitem(fused.CHUNK_ROWS, DEVICE.type, 3)
    stored = torch.randn(8, 4), torch.randn(1031, 8), torch.randn(1031)
    targets = Targets(torch.arange(4, device=DEVICE), torch.tensor([3, 1030, 0, 517], device=DEVICE))
    gradients = []
    for backend, dtype in (("triton", torch.float32), ("reference", torch.float64)):
        hidden, weight, bias = inputs = [
            tensor.to(DEVICE, dtype, copy=True).requires_grad_() for tensor in stored
        ]
        logp = token_logprobs(hidden.T, Head(weight, bias, LogitTransform(0.5, 9.0, 0.6)), targets, backend)
        gradients.append(torch.autograd.grad(logp, inputs, logp.new_tensor([0, 2, -1, 0.5])))
    for actual, expected in zip(*gradients, strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_logits_are_not_rounded_to_16_bits():
    hidden, weight = torch.ones(1, 2, device=DEVICE).half(), torch.zeros(19, 2, device=DEVICE)
    weight[[0, 18]] = torch.tensor([[2048, 0.25], [2048, 0.75]], device=DEVICE)  # in both parts
    targets = Targets(*torch.zeros(2, 1, dtype=torch.int64, device=DEVICE))
    head, expected = Head(weight, None, LogitTransform()), -math.log(1 + math.exp(0.5))
    assert token_logprobs(hidden, head, targets, "triton").item() == pytest.approx(expected)
    for logits in (head.wide_logits(hidden), CastHead(weight, None, torch.float16, 19)(hidden)):
        assert logits.log_softmax(1)[0, 0].item() == pytest.approx(expected)


def test_a_small_kl_is_not_lost_in_rounding():
    _, _, kl, *_ = one_entry(torch.zeros(2), ref_logp=math.log(0.5) + 1e-3)
    assert kl.item() == pytest.approx(math.expm1(1e-3) - 1e-3, rel=1e-3)


@dtypes
def test_the_weights_gradient_is_summed_in_fp32(monkeypatch, dtype):
    """One row outweighs the others by more than 16 bits can hold, and the last row takes it back."""
    monkeypatch.setitem(fused.CHUNK_ROWS, DEVICE.type, 2)
    advantage = torch.tensor([8192.0, *[1.0] * 5, -8192.0], device=DEVICE)
    weight = torch.zeros(2, 16, device=DEVICE, requires_grad=True)
    targets = Targets(torch.arange(7, device=DEVICE), torch.zeros(7, dtype=torch.int64, device=DEVICE))
    hidden, head = torch.ones(7, 16, dtype=dtype, device=DEVICE), Head(weight, None, LogitTransform())
    head_loss(hidden, head, targets, Objective(advantage, 0 * advantage), "triton").loss.backward()
    assert weight.grad.tolist() == [[-2.5] * 16, [2.5] * 16]


@pytest.mark.gpu
def test_logits_beyond_two_to_the_31():
    rows, columns = 2**31 // 131_072 + 2, 131_072
    logits = torch.zeros(rows, columns, device=DEVICE)
    logits[-1].normal_()
    last, ones = logits[-1].double(), torch.ones(rows, device=DEVICE)
    results, starts = torch.zeros(4, rows, device=DEVICE), torch.arange(rows + 1, device=DEVICE)
    objective = Objective(ones, 0 * ones)
    gradient = gpu_head.head_rows(
        logits, LogitTransform(), starts, ones.long(), objective, results, torch.bfloat16
    )
    assert results[0, -1].item() == pytest.approx(last.log_softmax(0)[1].item(), abs=1e-4)
    torch.testing.assert_close(gradient[-1, 2:].double(), last.softmax(0)[2:], rtol=1e-2, atol=0)


@pytest.mark.gpu
def test_tree_tokens_beyond_two_to_the_31():
    """Many short trees with many heads: the queries take 4 GiB, and their gradient too."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    trees, length, scoring = 2**31 // (64 * 256 * 128) + 1, 64, Scoring(0.1)
    inputs = [
        torch.randn(trees * length, heads, 128, device=DEVICE, dtype=torch.bfloat16) for heads in (256, 8, 8)
    ]
    forest, one = (TreeLayout.from_depths([*range(length)] * count, DEVICE) for count in (trees, 1))
    actual = output_and_gradients(inputs, forest, scoring, "triton", inputs[0])
    last = [tensor[-length:].double() for tensor in inputs]
    expected = output_and_gradients(last, one, scoring, "reference", last[0])
    assert_close([tensor[-length:] for tensor in actual], expected, torch.bfloat16)


@pytest.mark.parametrize("operation", ["head", "tree_attention", "paged_attention"])
def test_the_start_up_check_passes_in_16_bits(operation):
    result = check_kernel(operation, "triton", Workload(DEVICE, list(TOLERANCES)[-1], caps_logits=True))
    assert result.passed, result.detail
