"""One trial's environment in a worker. If a worker that it shares is lost, it catches up alone in another."""

import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from mage_fast.base.errors import UsageError
from mage_fast.base.waiting import Wait, Waiting
from mage_fast.envs.host.failures import EnvFailure
from mage_fast.envs.host.pool import Worker, WorkerPool
from mage_fast.envs.host.worker import Call

_QUEUE_SECONDS = 0.05  # between looks for a free worker


class _NoAnswer(Exception):
    """The worker has died or frozen."""


class RemoteInstance:
    _connection: Connection

    def __init__(self, pool: WorkerPool, recipe: bytes) -> None:
        self._pool, self._recipe = pool, recipe
        self._worker: Worker | None = None
        self._is_alone, self._is_closed = not pool.is_shared, False
        self._history: list[tuple[Call, int]] = []  # each with its result's fingerprint

    def call(self, method: str, *arguments: object, **keywords: object) -> Waiting[Any]:
        call = Call(method, arguments, keywords, self._recipe if method == "__init__" else b"")
        try:
            result = yield from self._ask(call)
        except _NoAnswer:
            yield from self._catch_up_alone()
            result = yield from self._ask(call)
        if not self._is_alone:
            self._history.append((call, _fingerprint(result)))
        self._is_closed = method == "close"
        return result

    def release(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            self._pool.give_back(worker, self._connection, is_sound=self._is_closed)

    def _ask(self, call: Call) -> Waiting[Any]:
        worker = self._worker or (yield from self._join_a_worker())
        try:
            self._connection.send(call)
            yield Wait(self._connection, time.monotonic() + worker.patience)
            if not self._connection.poll():
                raise TimeoutError
            result = self._connection.recv()
        except (EOFError, OSError):
            if self._is_alone:
                raise worker.failure(f"the environment's {call.method}") from None
            self._pool.note_loss(worker)
            raise _NoAnswer from None
        if isinstance(result, EnvFailure):
            raise result
        return result

    def _join_a_worker(self) -> Waiting[Worker]:
        try:
            self._connection, theirs = Pipe()
        except OSError as error:
            raise UsageError(f"cannot reach a worker ({error.strerror}): raise ulimit -n") from error
        with theirs:
            while not (worker := self._pool.take(self._is_alone)):
                yield Wait(self._connection, time.monotonic() + _QUEUE_SECONDS)
            self._worker = worker
            worker.admit(self._connection, theirs)
        return worker

    def _catch_up_alone(self) -> Waiting[None]:
        """Any of the worker's trials may be to blame. Alone, only that one fails again."""
        self.release()
        self._is_alone = True
        for call, fingerprint in self._history:
            if _fingerprint((yield from self._ask(call))) != fingerprint:
                raise EnvFailure(
                    f"a shared worker was lost, and the environment's {call.method} gave another result "
                    "when the trial was replayed"
                )


def _fingerprint(result: object) -> int:
    """A step may list thousands of actions, so it is not kept. Its own hash takes a reward of -1 for -2."""
    return hash(repr(result))
