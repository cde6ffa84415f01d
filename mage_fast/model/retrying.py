"""Makes passes again with less memory, when they run out of it. They change no weight, so nothing is lost."""

import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

from mage_fast.base.terminal import say_aside
from mage_fast.model.device import OutOfMemory, is_out_of_memory

Result = TypeVar("Result")


def retried(work: Callable[[], Result], purpose: str, savings: Iterator[str]) -> Result:
    """Each step of `savings` frees some memory, and says how."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()  # here, where no traceback holds the failed pass's tensors
        if (saving := next(savings, None)) is None:
            raise OutOfMemory(f"out of memory for {purpose}, even with the smallest plan")
        say_aside(f"warning: out of memory for {purpose}, which is tried again with {saving}")
