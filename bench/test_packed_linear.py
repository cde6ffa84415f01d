"""A decode step's matrix product, on a weight too large for the CPU's caches; and one of the update's."""

import pytest
import torch
import torch.nn.functional as F

from bench.race import OURS, Work, kernel
from mage_kernels.packed_linear import PackedWeight
from mage_kernels.product import linear


@pytest.mark.parametrize("rows", [8, 64])
def test_packed_linear(race, setting, rows):
    if setting.kernels.layers != "native" or setting.precision != "fp32":
        pytest.skip("a CPU kernel, timed in fp32")
    x, weight = torch.randn(rows, 576), torch.randn(1024 if setting.size == "smoke" else 49152, 576)
    packed = PackedWeight(weight)
    contenders = [kernel(OURS, lambda: packed.linear(x)), kernel("F.linear", lambda: F.linear(x, weight))]
    race(f"packed linear: {rows} rows", contenders, Work(rows, 2 * rows * weight.numel(), weight.nbytes))


def test_linear_with_gradients(race, setting):
    if setting.kernels.layers != "native" or setting.precision != "fp32":
        pytest.skip("a CPU kernel, timed in fp32")
    rows = 64 if setting.size == "smoke" else 4096
    x, weight = inputs = torch.randn(rows, 576).requires_grad_(), torch.randn(1536, 576).requires_grad_()
    upstream = torch.randn(rows, 1536)
    contenders = [
        kernel(
            label,
            lambda backend=backend: torch.autograd.grad(linear(x, weight, None, backend), inputs, upstream),
        )
        for label, backend in ((OURS, "native"), ("F.linear", "reference"))
    ]
    race("packed linear: with gradients", contenders, Work(rows, 6 * rows * weight.numel()))
