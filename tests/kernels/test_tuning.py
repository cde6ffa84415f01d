"""How blocks are chosen. The launches are real, but the card and its times are made up."""

import pytest
import torch

from kernel_inputs import DEVICE, ON_GPU_IF_ANY, output_and_gradients, random_heads
from mage_kernels.attention import AttentionShape, Scoring
from mage_kernels.paged_attention import PageTables, paged_attention
from mage_kernels.self_check import Workload, check_kernel
from mage_kernels.tree_layout import TreeLayout

triton = pytest.importorskip("triton")
tuning = pytest.importorskip("mage_kernels.gpu.tuning")
gpu_paged = pytest.importorskip("mage_kernels.gpu.paged_attention")
gpu_tree = pytest.importorskip("mage_kernels.gpu.tree_attention")

pytestmark = ON_GPU_IF_ANY
SHAPE = AttentionShape(2, 1, 16, 16, Scoring(0.1, 50.0, 4096))
CANDIDATES = tuning.Candidates(tuple(tuning.Tiling(size, 32, 4, 2) for size in (16, 32, 64)))


class Kernel:
    __name__, cache_key = "kernel", "source"


class Card:
    """The larger a block, the faster, until it does not fit."""

    def __init__(self):
        self.name, self.largest, self.timed = "Toy 1", 32, []

    def launch(self, tiling):
        self.timed.append(tiling.QUERIES)
        if self.largest < tiling.QUERIES:
            raise triton.OutOfResources(tiling.QUERIES, self.largest, "shared memory")
        return 1 / tiling.QUERIES

    def choose(self, source="source", tokens=3, heads=2, dtype=torch.bfloat16):
        """As a new process would."""
        kernel, inputs = (
            Kernel(),
            (tensor.to(dtype) for tensor in random_heads(tokens, tokens, (heads, 1, 8, 8))),
        )
        kernel.cache_key, self.timed = source, []
        given = tuning.Heads.of(*inputs, Scoring(0.1))
        return tuning.choose_tiling(kernel, CANDIDATES, lambda _: self.launch, given).QUERIES


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_card", lambda _: card.name)
    monkeypatch.setattr(tuning, "do_bench", lambda launch, return_mode: launch())
    tuning.choose_tiling.cache_clear()
    yield card
    tuning.choose_tiling.cache_clear()


def test_the_fastest_blocks_that_fit_are_taken_and_kept(card):
    assert (card.choose(), card.timed) == (32, [16, 32, 64])
    assert (card.choose(tokens=100), card.timed) == (32, [])


def test_another_card_triton_source_or_shape_is_timed_anew(card, monkeypatch):
    card.choose()
    card.largest = 64
    assert card.choose(source="edited") == card.choose(heads=4) == card.choose(dtype=torch.float16) == 64
    with monkeypatch.context() as patch:
        patch.setattr(triton, "__version__", "99")
        assert card.choose() == 64
    assert card.choose() == 32
    card.name = "Toy 2"
    assert card.choose() == 64


def test_a_card_that_fits_none_says_so(card):
    card.largest = 8
    with pytest.raises(RuntimeError, match="no blocks of kernel fit the shared memory of the Toy 1"):
        card.choose()


def test_nothing_is_timed_in_fp32_or_without_a_card(card):
    assert (card.choose(dtype=torch.float32), card.timed) == (CANDIDATES.small.QUERIES, [])
    card.name = None
    assert (card.choose(), card.timed) == (CANDIDATES.large[0].QUERIES, [])


def test_a_capture_is_never_timed(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="once before it is captured"):
        tuning._card(torch.device("cuda"))


def test_the_start_up_check_chooses_the_blocks_of_the_run(card, monkeypatch):
    """It has another cap, window and scale. Every candidate's rehearsal is launched, with an empty grid."""

    def do_bench(launch, return_mode):
        launch()
        card.timed.append(launch)
        return 1 / len(card.timed)

    kernels = gpu_paged._attend, gpu_tree._forward, gpu_tree._query_gradient, gpu_tree._key_gradient
    kind, run, launched = type(kernels[0]), type(kernels[0]).run, []

    def launch_nothing(kernel, *arguments, grid, **keywords):
        launched.append((kernel, *(keywords.get(name) for name in tuning.Tiling._fields)))
        run(kernel, *arguments, grid=(0,), **keywords)

    monkeypatch.setattr(tuning, "do_bench", do_bench)
    monkeypatch.setattr(kind, "run", launch_nothing)
    monkeypatch.setattr(kind, "cache_key", property(lambda kernel: kernel.fn.__name__), raising=False)
    for operation in ("tree_attention", "paged_attention"):
        result = check_kernel(operation, "triton", Workload(DEVICE, torch.float16, frozenset({SHAPE})))
        assert result.detail.startswith("relative error")
    all_candidates = gpu_paged._ATTEND, gpu_tree._FORWARD, gpu_tree._QUERY_GRADIENT, gpu_tree._KEY_GRADIENT
    assert len(card.timed) == sum(len(each.large) for each in all_candidates)

    del card.timed[:], launched[:]
    inputs = [tensor.to(DEVICE, torch.float16) for tensor in random_heads(5, 5, SHAPE[:4])]
    output_and_gradients(inputs, TreeLayout.from_depths(range(5), DEVICE), SHAPE.scoring, "triton", inputs[0])
    paged_attention(*inputs, PageTables.build([range(5)], [5], DEVICE), SHAPE.scoring, "triton")
    assert card.timed == []
    assert {each for each in launched if each[0] in kernels} == {
        (kernel, *candidates.large[-1]) for kernel, candidates in zip(kernels, all_candidates, strict=True)
    }
