"""Copies from the host that do not wait for the GPU, as `torch.tensor(..., device=)` would."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

CPU = torch.device("cpu")


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values))
    # torch keeps the pinned block until the copy has read it.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
