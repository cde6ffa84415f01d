"""What each speed-up is worth: an iteration with one of them turned off."""

from itertools import count
from unittest.mock import patch

import pytest

from bench.costs import iteration_work
from bench.race import OURS, Contender
from bench.trainer import ours
from bench.workloads import WORKLOADS
from mage_fast.sampler import batching
from mage_fast.sampler.pages import PageTree
from mage_fast.update import batches
from mage_fast.update.tree import Subtree


class UnsharedPages(PageTree):
    _numbers = count()

    def extend(self, table, tokens):
        """Filed under numbers that no token has, the pages are never matched."""
        super().extend(table, tuple(-2 - next(self._numbers) for _ in tokens))


NO_REUSE = {"PageTree": UnsharedPages, "shared_length": lambda a, b: 0}


def side_by_side(sequences, budget):
    """One row after another, with nothing merged."""
    tree = Subtree()
    for sequence in sequences:
        if tree.tokens and len(tree.tokens) + len(sequence) > budget:
            yield tree
            tree = Subtree()
        tree.paths[sequence] = [*range(len(tree.tokens), len(tree.tokens) + len(sequence))]
        tree.tokens += sequence
        tree.depths += range(len(sequence))
    yield tree


def patched(prepare, module, **replacements):
    with patch.multiple(module, **replacements):
        run = prepare()
    return patch.multiple(module, **replacements)(run)


@pytest.mark.parametrize("name", WORKLOADS)
def test_speedups(race, setting, name):
    workload = setting.workload(name)

    def with_kernels(*plain):
        return lambda: ours(setting, workload, **dict.fromkeys(plain, "reference"))

    crawls = setting.why_torch_crawls
    contenders = [
        Contender(OURS, with_kernels()),
        Contender("no cache reuse", lambda: patched(with_kernels(), batching, **NO_REUSE)),
        Contender("no tree update", lambda: patched(with_kernels(), batches, split_into_trees=side_by_side)),
        Contender("no fused head", with_kernels("head"), crawls),
        Contender("no attention kernels", with_kernels("tree_attention", "paged_attention"), crawls),
        Contender(
            "no packed, fused layers", with_kernels("layers"), "CPU only" if setting.on_gpu else crawls
        ),
    ]
    race(f"speed-ups: {name}", contenders, iteration_work(setting, workload.made_up_rows()), rounds=1)
