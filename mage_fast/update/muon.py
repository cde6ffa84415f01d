"""Muon: a matrix moves equally far in every direction of its momentum, so a faint signal is not left behind.

torch's own rounds to bf16, which is slow on most CPUs and would make the step depend on the back end.
"""

from torch import Tensor

_MOMENTUM = 0.9
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5  # Newton-Schulz, which takes each singular value to about 1
_STEP_SIZE = 0.5  # the root mean square of a step, in units of the rate


def muon_step(weight: Tensor, gradient: Tensor, momentum: Tensor, lr: float, weight_decay: float) -> None:
    """Changes `weight` and `momentum` in place."""
    direction = _orthogonalised(gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM))
    weight.mul_(1 - lr * weight_decay).sub_(direction, alpha=lr * _STEP_SIZE * max(weight.shape) ** 0.5)


def _orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:  # for the smaller Gram matrix
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
