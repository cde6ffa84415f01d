"""A norm and a gated activation of the update, forward and backward."""

import pytest
import torch

from bench.race import OURS, Work, kernel
from mage_kernels.layer_steps import gated, rms_norm

STEPS = {  # width, whether the second input is a weight, the step
    "norm": (576, True, lambda x, weight, backend: rms_norm(x, weight, 1e-5, backend)),
    "gate": (1536, False, lambda gate, up, backend: gated(gate, up, False, backend)),
}


@pytest.mark.parametrize("name", STEPS)
def test_layer_steps(race, setting, name):
    if setting.kernels.layers != "native" or setting.precision != "fp32":
        pytest.skip("CPU kernels, timed in fp32")
    width, takes_weight, step = STEPS[name]
    x, other, upstream = torch.randn(3, 4096, width)
    inputs = x.requires_grad_(), (other[0] if takes_weight else other).requires_grad_()
    contenders = [
        kernel(label, lambda backend=backend: torch.autograd.grad(step(*inputs, backend), inputs, upstream))
        for label, backend in ((OURS, "native"), ("torch", "reference"))
    ]
    race(f"layer steps: {name}", contenders, Work(len(x), bytes=(5 if takes_weight else 8) * x.nbytes))
