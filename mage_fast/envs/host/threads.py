"""How a worker hosts many trials of a `thread_safe` environment: a thread each, and one clock for all."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from mage_fast.envs.host.failures import EnvTimeout

TICK_SECONDS = 0.1  # between looks at the clock
_SPARE_SECONDS = 1  # so that a call which can be given up alone does not end the process


class _Running(NamedTuple):
    thread: threading.Thread
    method: str
    deadline: float


class Threads:
    def __init__(self, timeout: float, stack_file: int) -> None:
        self._timeout, self._stack_file = timeout, stack_file
        self._threads: set[threading.Thread] = set()  # but for those that hang
        self._running: dict[_Running, Connection] = {}  # whoever takes a call out of this answers it

    def start(self, host: Callable[[], None]) -> None:
        def run() -> None:
            try:
                host()
            except BaseException:  # it would end a worker without threads too
                traceback.print_exc()
                os._exit(1)
            self._threads.discard(thread)

        thread = threading.Thread(target=run, daemon=True)
        self._threads.add(thread)
        thread.start()

    def answer(self, connection: Connection, method: str, work: Callable[[], object]) -> None:
        running = _Running(threading.current_thread(), method, time.monotonic() + self._timeout)
        self._running[running] = connection
        result = work()
        if self._running.pop(running, None):
            connection.send(result)

    def time_out_late_calls(self) -> None:
        """Their threads run on. If one holds the GIL, this is not reached in time, and the process ends."""
        faulthandler.dump_traceback_later(self._timeout + _SPARE_SECONDS, exit=True, file=self._stack_file)
        now = time.monotonic()
        for running in self._running.copy():
            if running.deadline <= now and (connection := self._running.pop(running, None)):
                self._threads.discard(running.thread)
                frame = sys._current_frames().get(running.thread.ident or 0)
                stack = "".join(traceback.format_stack(frame)) if frame else ""
                failure = EnvTimeout.after(self._timeout, f"the environment's {running.method}", stack)
                with suppress(OSError):  # the trainer has given the trial up
                    connection.send(failure)

    def join(self) -> None:
        """Gives each the time to close its environment."""
        faulthandler.cancel_dump_traceback_later()
        for thread in self._threads.copy():
            thread.join()
