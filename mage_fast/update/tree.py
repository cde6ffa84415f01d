"""Merges token sequences into trees. Sorted, they are already in depth-first order."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from mage_fast.base.tokens import Tokens, shared_length


@dataclass
class Subtree:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    paths: dict[Tokens, list[int]] = field(default_factory=dict)  # a sequence's node at each of its positions


def count_distinct_tokens(sequences: Iterable[Tokens]) -> int:
    return sum(len(b) - shared_length(a, b) for a, b in pairwise([(), *sorted(set(sequences))]))


def split_into_trees(sequences: Iterable[Tokens], budget: int) -> Iterator[Subtree]:
    """Each tree stays within the budget by repeating the path it shares; a longer single path goes alone."""
    tree = Subtree()
    path: list[int] = []
    previous: Tokens = ()
    for leaf, prefixes in _leaves(sorted(set(sequences))):
        shared = shared_length(previous, leaf)
        if tree.tokens and len(tree.tokens) + len(leaf) - shared > budget:
            yield tree
            tree, shared = Subtree(), 0
        path = [*path[:shared], *range(len(tree.tokens), len(tree.tokens) + len(leaf) - shared)]
        tree.tokens += leaf[shared:]
        tree.depths += range(shared, len(leaf))
        tree.paths.update(dict.fromkeys(prefixes, path))
        previous = leaf
    if tree.tokens:
        yield tree


def split_evenly(sequences: Iterable[Tokens], parts: int) -> list[list[Tokens]]:
    """Into runs of neighbours, so that the largest run's tree is as small as can be. Some may be empty."""
    leaves = list(_leaves(sorted(set(sequences))))
    shared = [shared_length(last, leaf) for last, leaf in pairwise([(), *(leaf for leaf, _ in leaves)])]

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


def _leaves(ordered: Sequence[Tokens]) -> Iterator[tuple[Tokens, list[Tokens]]]:
    """Each sequence that no other extends, with itself and the sequences just before it that it extends."""
    prefixes = []
    for sequence, following in pairwise([*ordered, ()]):
        prefixes.append(sequence)
        if following[: len(sequence)] != sequence:
            yield sequence, prefixes
            prefixes = []
