"""The processes that torchrun starts. Without it there is one, and nothing here communicates.

Every rank runs the same loop on the same trials, so all of them make these calls in the same order.
"""

import heapq
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from mage_fast.base.errors import Stopped, UsageError, one_line
from mage_fast.base.signals import interruptible

if TYPE_CHECKING:  # torch is imported late, so that a wrong flag does not wait for it
    import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
_PATIENCE = timedelta(hours=24)  # one rank's rollout may outlast another's by far more than torch's default


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def count_here() -> int:
    """On this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", count()))


def leads() -> bool:
    """Rank 0 prints, and writes the run's files."""
    return rank() == 0


@contextmanager
def joined(device: "torch.device") -> Iterator[None]:
    import torch.distributed as dist

    if count() == 1 or dist.is_initialized():
        yield
        return
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    except ValueError as error:
        raise UsageError(f"WORLD_SIZE is {count()}, but not from torchrun: {one_line(error)}") from error
    yield
    dist.destroy_process_group()  # not after a failure: NCCL would wait for ranks that are in a collective


def gather(own: Item) -> list[Item]:
    """Each rank's, in order."""
    if count() == 1:
        return [own]
    import torch.distributed as dist

    everyones: list[Any] = [None] * count()
    dist.all_gather_object(everyones, own)
    return everyones


def add_up(own: "torch.Tensor") -> None:
    if count() > 1:
        import torch.distributed as dist

        dist.all_reduce(own)


def add_up_at_owners(tensors: Sequence["torch.Tensor"], owners: Sequence[int]) -> None:
    """Each tensor becomes the sum over the ranks on its owner, and is spoilt on the others."""
    if count() > 1:
        import torch.distributed as dist

        for work in [dist.reduce(*pair, async_op=True) for pair in zip(tensors, owners, strict=True)]:
            work.wait()


def copy_from_owners(tensors: Sequence["torch.Tensor"], owners: Sequence[int]) -> None:
    if count() > 1:
        import torch.distributed as dist

        for work in [dist.broadcast(*pair, async_op=True) for pair in zip(tensors, owners, strict=True)]:
            work.wait()


def deal(costs: Sequence[float], hands: int) -> list[int]:
    """A rank for each item: the costliest go first, each to the rank that has least. Equal ones go round."""
    loads, owners = [(0.0, hand) for hand in range(hands)], [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, owners[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], owners[item]))
    return owners


def share_out(
    items: Sequence[Item],
    work: Callable[[Sequence[Item]], Sequence[Result]],
    cost: Callable[[Item], float] = lambda _: 1,
) -> list[Result]:
    """`work` gives one result for each item. Each rank does its share, and all get all the results.

    A run can stop only here: `work` leaves the weights alone, and all ranks learn of the stop together.
    """
    owners = deal(list(map(cost, items)), count())

    def own_share() -> Sequence[Result]:
        with interruptible():
            return work([item for item, owner in zip(items, owners, strict=True) if owner == rank()])

    shares = list(map(iter, on_each(own_share)))
    return [next(shares[owner]) for owner in owners]


def stop_if_asked() -> None:
    share_out((), list)


def from_leader(work: Callable[[], Result]) -> Result:
    """Only rank 0 does it. All get its result, or its failure."""
    results: list[Any] = on_each(work if leads() else lambda: None)
    return results[0]


def on_each(work: Callable[[], Result]) -> list[Result]:
    """Each rank does it, and gets all results. A failure is raised on all, so that none is left waiting."""
    if count() == 1:
        return [work()]
    try:
        result = pickle.dumps(work())
    except (Exception, Stopped) as error:
        is_ours = type(error).__module__.startswith("mage_fast")  # others may not survive pickling
        gather((b"", error if is_ours else UsageError(f"rank {rank()} failed: {one_line(error)}")))
        raise
    outcomes: list[tuple[bytes, BaseException | None]] = gather((result, None))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [pickle.loads(result) for result, _ in outcomes]
