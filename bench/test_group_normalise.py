"""Grouped advantages for 100,000 rows. An iteration has a few thousand, so this is a tiny share of one."""

import math
from collections import defaultdict

import torch

from bench.race import OURS, Work, kernel
from mage_kernels.group_normalise import EPSILON, group_normalise


def python_loop(values, groups):
    members = defaultdict(list)
    for value, group in zip(values, groups, strict=True):
        members[group].append(value)
    moments = {}
    for group, some in members.items():
        mean = sum(some) / len(some)
        moments[group] = mean, math.sqrt(sum((value - mean) ** 2 for value in some) / max(len(some) - 1, 1))
    return [
        (value - moments[g][0]) / (moments[g][1] + EPSILON) for value, g in zip(values, groups, strict=True)
    ]


def test_group_normalise(race, setting):
    rows, backend = 100_000, setting.kernels.group_normalise
    values = torch.randn(rows, dtype=torch.float64, device=setting.device)
    groups = torch.randperm(rows, device=setting.device) // 8
    as_lists = values.tolist(), groups.tolist()
    contenders = [
        kernel(OURS, lambda: group_normalise(values, groups, True, backend)),
        kernel("torch scatter", lambda: group_normalise(values, groups, True, "reference")),
        kernel("Python loop on floats", lambda: python_loop(*as_lists)),
    ]
    race("grouped advantages", contenders, Work(rows, bytes=3 * values.nbytes))
