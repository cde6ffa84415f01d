"""Does work again with less memory, when it runs out. The work changes no weight, so nothing is lost."""

import gc
from collections.abc import Callable
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary

from mage_fast.base.terminal import say_aside
from mage_fast.model.device import OutOfMemory, is_out_of_memory

Result = TypeVar("Result")


class Holder(Protocol):
    def spare_memory(self) -> str | None:
        """Frees what it can do without from now on, and says how. None if it has nothing left to free."""


_holders: WeakKeyDictionary[Holder, None] = WeakKeyDictionary()  # for the process, as its memory is


def ask_as_a_last_resort(holder: Holder) -> None:
    _holders[holder] = None


def retried(
    work: Callable[[], Result], purpose: str, shrink: Callable[[], str | None] = lambda: None
) -> Result:
    """`shrink` makes the work smaller and says how, or returns None if it cannot."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()  # here, where no traceback holds the failed pass's tensors
        if (saving := shrink() or _spared()) is None:
            raise OutOfMemory(f"out of memory for {purpose}, even with the smallest plan")
        say_aside(f"warning: out of memory for {purpose}, which is tried again with {saving}")


def _spared() -> str | None:
    return next(filter(None, (holder.spare_memory() for holder in list(_holders))), None)
