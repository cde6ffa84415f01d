"""A decode step's matrix product, on a weight too large for the CPU's caches; and one of the update's."""

import pytest
import torch
import torch.nn.functional as F

from bench.race import OURS, Work, kernel
from mage_kernels.linears import Adapters, linears
from mage_kernels.packed_linear import PackedWeight


@pytest.fixture(autouse=True)
def _on_a_cpu(setting):
    if setting.kernels.layers != "native":
        pytest.skip("a CPU kernel")


@pytest.mark.parametrize("rows", [8, 64])
def test_packed_linear(race, setting, rows):
    x, weight = setting.normal(rows, 576), setting.normal(1024 if setting.size == "smoke" else 49152, 576)
    packed, wide = PackedWeight(weight), x.float()
    contenders = [
        kernel(OURS, lambda: packed.linear(wide)),
        kernel("F.linear", lambda: F.linear(x, weight), setting.why_torch_crawls),
    ]
    race(f"packed linear: {rows} rows", contenders, Work(rows, 2 * rows * weight.numel(), weight.nbytes))


def test_linear_with_gradients(race, setting):
    rows = 64 if setting.size == "smoke" else 4096
    x, weight = setting.normal(rows, 576).requires_grad_(), setting.normal(1536, 576).requires_grad_()
    upstream = setting.normal(rows, 1536)
    wide, wide_upstream = x.detach().float().requires_grad_(), upstream.float()

    def ours():
        return torch.autograd.grad(
            linears(wide, [weight], Adapters(), "native"), (wide, weight), wide_upstream
        )

    contenders = [
        kernel(OURS, ours),
        kernel(
            "F.linear",
            lambda: torch.autograd.grad(F.linear(x, weight), (x, weight), upstream),
            setting.why_torch_crawls,
        ),
    ]
    race("packed linear: with gradients", contenders, Work(rows, 6 * rows * weight.numel()))
