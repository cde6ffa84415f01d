"""Centres values within their groups, as advantages need."""

import torch
from torch import Tensor

from mage_kernels import cuda, native
from mage_kernels.backend import Backend

EPSILON = 1e-6


def group_normalise(
    values: Tensor,  # [rows] float64
    group: Tensor,  # [rows] int64, numbered from 0, in any order
    divide_by_std: bool,
    backend: Backend,
) -> Tensor:
    """Subtracts the group's mean, and optionally divides by its sample deviation plus EPSILON.

    A group of equal values, or of one, gives exactly 0.
    """
    count = len(values)
    if count == 0:
        return values.clone()
    lowest, highest = (int(bound) for bound in group.aminmax())
    if lowest < 0:
        raise ValueError(f"groups are numbered from 0, got {lowest}")
    if backend == "reference":
        return reference_group_normalise(values, group, divide_by_std)
    values, group = values.contiguous(), group.contiguous()
    out = torch.empty_like(values)
    if backend == "cuda":
        native.check_vector(values, torch.float64, count)
        native.check_vector(group, torch.int64, count)
        # Sorted, a group's rows are summed by one block in a fixed order. Atomics would not repeat.
        sorted_group, order = group.sort(stable=True)
        group_start = torch.searchsorted(sorted_group, torch.arange(highest + 2, device=group.device))
        cuda.launch("group_normalise", values, order, group_start, highest + 1, divide_by_std, EPSILON, out)
        return out
    native.module().group_normalise(
        native.vector(values, torch.float64, count),
        native.vector(group, torch.int64, count),
        count,
        highest + 1,
        divide_by_std,
        EPSILON,
        out.data_ptr(),
    )
    return out


def reference_group_normalise(values: Tensor, group: Tensor, divide_by_std: bool) -> Tensor:
    def per_group(terms: Tensor, reduction: str) -> Tensor:
        results = terms.new_zeros(int(group.max()) + 1)
        return results.scatter_reduce(0, group, terms, reduction, include_self=False)[group]

    shifted = values - per_group(values, "amin")  # the mean of equal values can round; that of zeros cannot
    centred = shifted - per_group(shifted, "mean")
    if not divide_by_std:
        return centred
    freedom = (per_group(torch.ones_like(values), "sum") - 1).clamp(min=1)
    return centred / ((per_group(centred**2, "sum") / freedom).sqrt() + EPSILON)
