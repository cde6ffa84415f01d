"""Merges token sequences into trees. Sorted, they are already in depth-first order."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from mage_fast.base.tokens import Tokens, shared_length

_WORTH_STOPPING_EARLY = 256  # tokens saved: a pass has a cost of its own


@dataclass
class Subtree:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    paths: dict[Tokens, list[int]] = field(default_factory=dict)  # a sequence's node at each of its positions


def count_distinct_tokens(sequences: Iterable[Tokens]) -> int:
    return sum(len(b) - shared_length(a, b) for a, b in pairwise([(), *sorted(set(sequences))]))


def split_into_trees(sequences: Iterable[Tokens], budget: int) -> Iterator[Subtree]:
    """Each tree stays within the budget by repeating the path it shares; a longer single path goes alone."""
    leaves, shared = _leaves_and_forks(sequences)
    for first, end in pairwise(_cuts([len(leaf) for leaf, _ in leaves], shared, budget)):
        tree, path = Subtree(), list[int]()
        for (leaf, prefixes), common in zip(leaves[first:end], [0, *shared[first + 1 : end]], strict=True):
            path = [*path[:common], *range(len(tree.tokens), len(tree.tokens) + len(leaf) - common)]
            tree.tokens += leaf[common:]
            tree.depths += range(common, len(leaf))
            tree.paths.update(dict.fromkeys(prefixes, path))
        yield tree


def split_evenly(sequences: Iterable[Tokens], parts: int) -> list[list[Tokens]]:
    """Into runs of neighbours, so that the largest run's tree is as small as can be. Some may be empty."""
    leaves, shared = _leaves_and_forks(sequences)

    def runs(limit: int) -> list[list[Tokens]]:
        found: list[list[Tokens]] = []
        size = math.inf
        for (leaf, prefixes), common in zip(leaves, shared, strict=True):
            if (size := size + len(leaf) - common) > limit:
                found.append([])
                size = len(leaf)
            found[-1] += prefixes
        return found

    limits = range(sum(len(leaf) for leaf, _ in leaves))
    even = runs(bisect_left(limits, True, key=lambda limit: len(runs(limit)) <= parts))
    return even + [[] for _ in range(parts - len(even))]


def _cuts(lengths: Sequence[int], shared: Sequence[int], budget: int) -> Iterator[int]:
    """The leaves at which trees start, and then the end. A tree stops early to repeat far less."""
    cut = 0
    while cut < len(lengths):
        yield cut
        cut += 1
        sizes = {cut: lengths[cut - 1]}  # of the tree, by where it would stop
        while cut < len(lengths) and (size := sizes[cut] + lengths[cut] - shared[cut]) <= budget:
            cut += 1
            sizes[cut] = size
        if cut < len(lengths):
            far_less = [each for each in sizes if shared[each] + _WORTH_STOPPING_EARLY <= shared[cut]]
            cut = min([cut, *far_less], key=lambda each: shared[each] / max(sizes[each] - shared[each], 1))
    yield cut


def _leaves_and_forks(sequences: Iterable[Tokens]) -> tuple[list[tuple[Tokens, list[Tokens]]], list[int]]:
    """With each leaf, the number of tokens that it shares with the one before."""
    leaves = list(_leaves(sorted(set(sequences))))
    return leaves, [shared_length(last, leaf) for last, leaf in pairwise([(), *(leaf for leaf, _ in leaves)])]


def _leaves(ordered: Sequence[Tokens]) -> Iterator[tuple[Tokens, list[Tokens]]]:
    """Each sequence that no other extends, with itself and the sequences just before it that it extends."""
    prefixes = []
    for sequence, following in pairwise([*ordered, ()]):
        prefixes.append(sequence)
        if following[: len(sequence)] != sequence:
            yield sequence, prefixes
            prefixes = []
