"""Runs a back end's kernels on small inputs beside the fp64 reference, on the user's own hardware."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mage_kernels.attention import Scoring
from mage_kernels.backend import Backend
from mage_kernels.group_normalise import group_normalise
from mage_kernels.head import Head, Objective, Targets, head_loss
from mage_kernels.logits import LogitTransform
from mage_kernels.packed_linear import PackedWeight
from mage_kernels.paged_attention import PageTables, paged_attention
from mage_kernels.sampling import sample
from mage_kernels.tree_attention import TreeLayout, tree_attention

TOLERANCE = 1e-4  # of a result's largest element, in fp32
_SCORING = Scoring(scale=0.25, softcap=3.0, window=60)
_TRANSFORM = LogitTransform(scale=0.5, softcap=4.0, temperature=0.7)

Random = Callable[..., Tensor]  # shape -> the same numbers for the kernel and for the reference


class CheckResult(NamedTuple):
    kernel: str
    passed: bool
    detail: str


def check_kernels(backend: Backend, device: torch.device) -> Iterator[CheckResult]:
    for name, run in (_CHECKS | _NATIVE_CHECKS if backend == "native" else _CHECKS).items():
        expected = run(_random(torch.device("cpu"), torch.float64), "reference")
        try:
            actual = [result.cpu() for result in run(_random(device, torch.float32), backend)]
        except Exception as error:  # the compiler, the driver and torch each have their own
            yield CheckResult(name, False, f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}")
            continue
        errors = [(a - e).abs().max() / e.abs().max() for a, e in zip(actual, expected, strict=True)]
        worst = torch.tensor([error.item() for error in errors]).max().item()  # torch's max keeps a NaN
        yield CheckResult(name, worst <= TOLERANCE, f"relative error {worst:.1e}")


def _random(device: torch.device, dtype: torch.dtype) -> Random:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def _head(random: Random, backend: Backend) -> Sequence[Tensor]:
    hidden, weight, bias = inputs = [
        random(*shape).requires_grad_() for shape in ((5, 8), (5003, 8), (5003,))
    ]
    entry = torch.arange(40, device=hidden.device)
    objective = Objective(random(40), random(40).abs(), random(40) - 9, random(40) - 9, kl_coef=0.3)
    result = head_loss(
        hidden, Head(weight, bias, _TRANSFORM), Targets(entry // 9, entry * 127), objective, backend
    )
    return *result, *torch.autograd.grad(result.loss, inputs)


def _tree_attention(random: Random, backend: Backend) -> Sequence[Tensor]:
    query, key, value = inputs = [random(90, heads, 64).requires_grad_() for heads in (2, 1, 1)]
    layout = TreeLayout.from_depths([*range(65), *range(20, 40), *range(5)], query.device)
    out = tree_attention(query, key, value, layout, _SCORING, backend)
    return out, *torch.autograd.grad(out, inputs, random(*out.shape))


def _paged_attention(random: Random, backend: Backend) -> Sequence[Tensor]:
    key_pages, value_pages, pages = random(130, 1, 64), random(130, 1, 64), [range(129, 0, -1), range(40)]
    outs = []
    for counts in ([1, 1], [1, 9]):  # decoding alone has a path of its own
        tables = PageTables.build(pages, counts, key_pages.device)
        outs.append(
            paged_attention(random(sum(counts), 2, 64), key_pages, value_pages, tables, _SCORING, backend)
        )
    return outs


def _sampling(random: Random, backend: Backend) -> Sequence[Tensor]:
    return sample(3 * random(8, 1031), torch.arange(8) * 0x0123456789ABCDEF, _TRANSFORM, backend)


def _group_normalise(random: Random, backend: Backend) -> Sequence[Tensor]:
    return [group_normalise(random(100).double(), torch.arange(100) % 7, True, backend)]


def _packed_linear(random: Random, backend: Backend) -> Sequence[Tensor]:
    x, weight = random(11, 40), random(70, 40)
    return [PackedWeight(weight).linear(x) if backend == "native" else x @ weight.T]


_CHECKS = {"head": _head, "tree attention": _tree_attention, "paged attention": _paged_attention}
_NATIVE_CHECKS = {"sampling": _sampling, "group normalise": _group_normalise, "packed linear": _packed_linear}
