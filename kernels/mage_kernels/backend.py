"""Which implementation of the kernels runs. selection.py chooses one."""

from typing import Literal

Backend = Literal["native", "triton", "reference"]
