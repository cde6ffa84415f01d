"""Holds Ctrl-C, SIGTERM and a hang-up back while the weights or the files are half changed."""

import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from mage_fast.base.errors import Stopped

_ECHO_SECONDS = 1.0  # a launcher may pass on a signal that its child has also received
_GRACE_SECONDS = 30  # as torchrun gives its ranks after a signal


@dataclass
class _Signals:
    received: int | None = None
    received_at: float = 0.0
    is_safe: bool = False


_signals = _Signals()  # one for the process, as its handlers are


@contextmanager
def signals_held() -> Iterator[None]:
    """Within this, a signal waits for `interruptible`. A second Ctrl-C does not."""
    gets_signals = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, _handle) for number in numbers if gets_signals}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _signals.received = None


@contextmanager
def interruptible() -> Iterator[None]:
    """Raises `Stopped` as soon as a signal comes, or at once if one is waiting."""
    try:
        _signals.is_safe = True
        if _signals.received is not None:
            raise Stopped(_signals.received)
        yield
    finally:
        _signals.is_safe = False


@functools.cache
def end_with_torchrun() -> None:
    """A killed torchrun tells its ranks nothing. So each watches it, and stops as if it had been told."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()


def _handle(number: int, _: object) -> None:
    if _signals.received is None:
        _signals.received, _signals.received_at = number, time.monotonic()
        with suppress(OSError):  # not by print, which this handler may have interrupted
            os.write(2, b"\nStopping once the run is saved. Ctrl-C now gives that up.\n")
    elif number == signal.SIGINT and time.monotonic() - _signals.received_at > _ECHO_SECONDS:
        raise KeyboardInterrupt
    if _signals.is_safe:
        _signals.is_safe = False
        raise Stopped(number)
