"""Inputs and comparisons that the kernels' tests share."""

import mmap
import tempfile

import torch
from hypothesis import strategies as st

from mage_kernels.attention import Scoring

# (query heads, key heads, key dim, value dim): whole vectors, ragged ones, and more heads than a tile holds
head_shapes = st.sampled_from([(1, 1, 8, 8), (9, 3, 64, 64), (4, 2, 20, 12), (6, 1, 32, 96), (70, 1, 3, 5)])
scorings = st.builds(Scoring, st.just(0.3), st.sampled_from([0.0, 1.5]), st.sampled_from([0, 1, 8, 70]))


def relative_error(actual, expected):
    """In the largest element, so that one wrong entry cannot hide in a norm."""
    return ((actual.double() - expected).abs().max() / expected.abs().max().clamp(min=1e-12)).item()


def far_apart(tensor):
    """A copy whose last row starts beyond element 2^31. A sparse file backs it, so it takes no memory."""
    stride = 2**31 // (len(tensor) - 1) + 64
    spread = untouched_floats(stride * len(tensor)).as_strided(tensor.shape, (stride, *tensor.stride()[1:]))
    return spread.copy_(tensor)


def untouched_floats(count):
    with tempfile.TemporaryFile() as file:
        file.truncate(4 * count)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
