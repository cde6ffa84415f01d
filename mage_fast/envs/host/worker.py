"""What runs in a worker process: trials' environments, each on its own connection. It imports no torch."""

import faulthandler
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recvfds
from pickle import dumps, loads
from socket import socket
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

from mage_fast.base.user_code import pinned_files
from mage_fast.base.working_folder import users_folder
from mage_fast.envs.host.failures import EnvFailure
from mage_fast.envs.host.finding import env_factory
from mage_fast.envs.host.instances import LocalInstance
from mage_fast.envs.host.threads import TICK_SECONDS, Threads
from mage_fast.envs.protocol import Step

_Answer: TypeAlias = Callable[
    [Connection, str, Callable[[], object]], None
]  # times a call and sends its result
_importing = threading.Lock()  # a user's file must run once


class Call(NamedTuple):
    method: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]
    recipe: bytes  # for `__init__`


def recipe_for(name: str, options: Mapping[str, object], revision: int) -> bytes:
    """What a worker makes an instance from."""
    return dumps((name, dict(options), revision, pinned_files))


@users_folder()  # so that a file's relative name keeps its meaning
def serve(door: int, stack_file: int, timeout: float, is_shared: bool) -> None:
    """Hosts trials until the trainer hangs up. A crash or a hang leaves its stack in the file, and exits."""
    faulthandler.enable(stack_file, all_threads=False)

    def answer_or_exit(connection: Connection, _method: str, work: Callable[[], object]) -> None:
        faulthandler.dump_traceback_later(timeout, exit=True, file=stack_file)
        result = work()
        faulthandler.cancel_dump_traceback_later()
        connection.send(result)

    if is_shared:
        threads = Threads(timeout, stack_file)
        for connection in _arrivals(socket(fileno=door), threads.time_out_late_calls):
            threads.start(partial(_host, connection, threads.answer))
        threads.join()
    else:
        for connection in _arrivals(socket(fileno=door)):
            _host(connection, answer_or_exit)


def _arrivals(door: socket, on_tick: Callable[[], None] | None = None) -> Iterator[Connection]:
    """The connections that the trainer sends through the door."""
    connections: WeakSet[Connection | socket] = WeakSet([door])

    def close_all() -> None:
        for each in connections:
            each.close()

    # A child that kept a socket open would hide this process's death.
    door.set_inheritable(False)
    os.register_at_fork(after_in_child=close_all)
    with door, suppress(EOFError, ConnectionError):
        while True:
            if on_tick:
                on_tick()
            if not on_tick or wait([door], TICK_SECONDS):
                (handle,) = recvfds(door, 1)
                os.set_inheritable(handle, False)
                connections.add(connection := Connection(handle))
                yield connection


def _host(connection: Connection, answer: _Answer) -> None:
    """Answers one trial's calls."""

    def make() -> Any:
        with _importing:
            factory = _factory(call.recipe)
        return factory()

    def work() -> object:
        try:
            return plain(instance.call_now(call.method, *call.arguments, **call.keywords))
        except EnvFailure as failure:
            return failure

    instance = LocalInstance(make)
    with connection, suppress(EOFError, ConnectionError):
        while True:
            call: Call = connection.recv()
            answer(connection, call.method, work)
    instance.release()


@cache
def _factory(recipe: bytes) -> Any:
    name, options, revision, files = loads(recipe)
    pinned_files.update(files)
    return env_factory(name, options, revision)


def plain(result: Any) -> Any:
    """In built-in types: the trainer could not unpickle a class from the user's file, such as an enum."""
    if not isinstance(result, Step):
        return str.__str__(result) if isinstance(result, str) else result
    return Step(
        plain(result.text),
        float(result.reward),
        bool(result.done),
        bool(result.success),
        bool(result.valid),
        None if result.anchor is None else plain(str(result.anchor)),
        None if result.legal_actions is None else tuple(map(plain, result.legal_actions)),
        plain(result.hint),
        plain(result.task),
        {plain(name): value for name, value in result.info.items()},
        bool(result.well_formed),
        bool(result.for_opponent),
    )
