"""A decode step's matrix product, on a weight too large for the CPU's caches."""

import pytest
import torch
import torch.nn.functional as F

from bench.race import OURS, Work, kernel
from mage_kernels.packed_linear import PackedWeight


@pytest.mark.parametrize("rows", [8, 64])
def test_packed_linear(race, setting, rows):
    if setting.kernels.layers != "native":
        pytest.skip("a CPU kernel")
    x, weight = torch.randn(rows, 576), torch.randn(1024 if setting.size == "smoke" else 49152, 576)
    packed = PackedWeight(weight)
    contenders = [kernel(OURS, lambda: packed.linear(x)), kernel("F.linear", lambda: F.linear(x, weight))]
    race(f"packed linear: {rows} rows", contenders, Work(rows, 2 * rows * weight.numel(), weight.nbytes))
