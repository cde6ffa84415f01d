import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kernel_inputs import (
    far_apart,
    head_shapes,
    output_and_gradients,
    random_depths,
    random_heads,
    relative_error,
    scorings,
    untouched_floats,
)
from mage_kernels.attention import Scoring
from mage_kernels.paged_attention import PageTables, paged_attention
from mage_kernels.self_check import TOLERANCES
from mage_kernels.tree_attention import tree_attention
from mage_kernels.tree_layout import TreeLayout

pytestmark = pytest.mark.usefixtures("on_two_threads")


@given(
    seed=st.integers(0, 1000),
    tokens=st.sampled_from([1, 2, 17, 64, 65, 211]),
    branching=st.sampled_from([0, 0.02, 0.3]),
    shape=head_shapes,
    scoring=scorings,
    threads=st.integers(1, 4),
)
def test_tree_attention_matches_fp64(seed, tokens, branching, shape, scoring, threads):
    torch.manual_seed(seed)
    layout = TreeLayout.from_depths(random_depths(tokens, branching, seed))
    query, key, value = random_heads(tokens, tokens, shape)
    inputs = query.transpose(0, 1).contiguous().transpose(0, 1), key.mT.contiguous().mT, value
    upstream = torch.randn(tokens, shape[0], shape[3])
    expected = output_and_gradients(
        [tensor.double() for tensor in inputs], layout, scoring, "reference", upstream
    )
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        actual, again = (output_and_gradients(inputs, layout, scoring, "native", upstream) for _ in range(2))
    finally:
        torch.set_num_threads(usual_threads)
    for first, second, exact in zip(actual, again, expected, strict=True):
        torch.testing.assert_close(first.double(), exact, rtol=2e-5, atol=5e-5)
        assert torch.equal(first, second)


def test_each_path_of_a_tree_is_plain_causal_attention(backend):
    layout = TreeLayout.from_depths([0, 1, 2, 3, 2, 3, 1, 0, 1])
    inputs = random_heads(9, 9, (2, 2, 8, 8))
    out = tree_attention(*inputs, layout, Scoring(8**-0.5), backend)
    for path in ([0, 1, 2, 3], [0, 1, 4, 5], [0, 6], [7, 8]):
        flat = F.scaled_dot_product_attention(*(x[path].transpose(0, 1) for x in inputs), is_causal=True)
        torch.testing.assert_close(out[path], flat.transpose(0, 1))


def test_editing_one_branch_leaves_the_others_alone(backend):
    layout = TreeLayout.from_depths([*range(30), *range(10, 40), *range(10, 30)])
    inputs = random_heads(80, 80, (4, 2, 16, 16))
    before = tree_attention(*inputs, layout, Scoring(0.25), backend)
    for tensor in inputs:
        tensor[30:60] = 50 * torch.randn_like(tensor[30:60])
    changed = (tree_attention(*inputs, layout, Scoring(0.25), backend) != before).flatten(1).any(1)
    assert changed.tolist() == [False] * 30 + [True] * 30 + [False] * 20


@pytest.mark.parametrize("depths", [[1], [0, 2], [0, -1]])
def test_depths_out_of_order_are_refused(depths):
    with pytest.raises(ValueError, match="depth-first"):
        TreeLayout.from_depths(depths)


@given(
    seed=st.integers(0, 1000),
    sequences=st.lists(
        st.tuples(st.sampled_from([0, 3, 130]), st.sampled_from([1, 2, 22, 75])), min_size=1, max_size=4
    ),
    shape=head_shapes,
    scoring=scorings,
)
def test_paged_attention_matches_fp64(seed, sequences, shape, scoring):
    torch.manual_seed(seed)
    counts = [new for _, new in sequences]
    pages = [torch.randperm(256)[: cached + new] for cached, new in sequences]
    inputs = random_heads(sum(counts), 257, shape)
    inputs[1][256] = inputs[2][256] = torch.nan  # a page that no table holds may contain anything
    tables = PageTables.build([table.tolist() for table in pages], counts)
    expected = paged_attention(*(tensor.double() for tensor in inputs), tables, scoring, "reference")
    actual = paged_attention(*inputs, tables, scoring, "native")
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)


@given(
    seed=st.integers(0, 1000),
    sequences=st.lists(
        st.tuples(
            st.sampled_from([40, 70, 150, 150, 150]),
            st.sampled_from([0, 1, 30]),
            st.sampled_from([1] * 9 + [3]),
        ),
        min_size=6,
        max_size=30,
    ),
    shape=st.sampled_from([(9, 3, 64, 64), (8, 1, 32, 32), (2, 2, 16, 96)]),
    softcap=st.sampled_from([0.0, 1.5]),
)
def test_neighbours_that_share_a_prefix_match_fp64(seed, sequences, shape, softcap):
    torch.manual_seed(seed)
    pages = [[*range(shared), *(150 + torch.randperm(50)[:own]).tolist()] for shared, own, _ in sequences]
    tables = PageTables.build(pages, [new for *_, new in sequences])
    inputs, scoring = random_heads(sum(tables.query_counts), 200, shape), Scoring(0.3, softcap)
    expected = paged_attention(*(tensor.double() for tensor in inputs), tables, scoring, "reference")
    torch.testing.assert_close(
        paged_attention(*inputs, tables, scoring, "native").double(), expected, rtol=1e-5, atol=1e-5
    )


def test_tables_that_leave_the_cache_are_refused(backend):
    with pytest.raises(ValueError, match="6 pages"):
        paged_attention(
            *random_heads(1, 5, (1, 1, 8, 8)), PageTables.build([[0, 5]], [1]), Scoring(1.0), backend
        )


def test_tree_tokens_beyond_two_to_the_31():
    layout, scoring = TreeLayout.from_depths([0, 1, 1, 2]), Scoring(0.3)
    inputs, upstream = random_heads(4, 4, (2, 1, 16, 16)), torch.randn(4, 2, 16)
    expected = output_and_gradients(inputs, layout, scoring, "reference", upstream)
    actual = output_and_gradients(map(far_apart, inputs), layout, scoring, "native", far_apart(upstream))
    torch.testing.assert_close(actual, expected)


def test_pages_beyond_two_to_the_31():
    query, key, value = random_heads(3, 3, (2, 1, 64, 64))
    far = [0, 2**25, 2**25 + 1]
    pools = [untouched_floats((2**25 + 2) * 64).view(-1, 1, 64) for _ in range(2)]
    pools[0][far], pools[1][far] = key, value
    actual = paged_attention(query, *pools, PageTables.build([far, far], [1, 2]), Scoring(0.1), "native")
    near = PageTables.build([[0, 1, 2]] * 2, [1, 2])
    torch.testing.assert_close(actual, paged_attention(query, key, value, near, Scoring(0.1), "reference"))


@pytest.mark.parametrize("shape", [(9, 3, 64, 64), (8, 2, 128, 128), (5, 1, 96, 32), (2, 2, 21, 7)])
@pytest.mark.parametrize("scoring", [Scoring(0.1), Scoring(0.1, 2.0, 70)], ids=str)
def test_keys_and_values_in_bf16(shape, scoring):
    """Only the tree's products on bf16 instructions round anything else."""
    query, *others = random_heads(190, 190, shape)
    key, value = (each.bfloat16() for each in others)
    for counts in ([1] * 8, [1, 70]):
        pages = [[*range(100), *range(100 + own, 190, 8)] for own in range(len(counts))]
        tables, asking = PageTables.build(pages, counts), query[: sum(counts)]
        exact = paged_attention(asking.double(), key.double(), value.double(), tables, scoring, "reference")
        assert relative_error(paged_attention(asking, key, value, tables, scoring, "native"), exact) < 1e-5

    layout, upstream = TreeLayout.from_depths([*range(150), *range(80, 120)]), torch.randn(190, *shape[::3])
    ours = output_and_gradients([query, key, value], layout, scoring, "native", upstream)
    wide = [each.double() for each in (query, key, value)]
    for actual, exact in zip(
        ours, output_and_gradients(wide, layout, scoring, "reference", upstream), strict=True
    ):
        assert relative_error(actual, exact) < TOLERANCES[torch.bfloat16]
