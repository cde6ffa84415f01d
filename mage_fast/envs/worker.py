"""What runs in a worker process: the environment of one trial after another. It imports no torch."""

import faulthandler
import os
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pickle import loads
from typing import Any

from mage_fast.envs.checks import plain
from mage_fast.envs.failures import EnvFailure
from mage_fast.envs.finding import env_factory
from mage_fast.envs.instances import LocalInstance


def serve(socket: int, stack_file: int, timeout: float) -> None:
    """Answers calls until the trainer hangs up. A crash or a hang leaves its stack in the file, and exits."""
    connection = Connection(socket)
    # A child that kept the socket open would hide this process's death.
    os.set_inheritable(socket, False)
    os.register_at_fork(after_in_child=connection.close)
    faulthandler.enable(stack_file, all_threads=False)

    recipe = b""
    instance = LocalInstance(lambda: _factory(recipe)())
    with suppress(EOFError, ConnectionError):
        while True:
            recipe, method, arguments, keywords = connection.recv()
            faulthandler.dump_traceback_later(timeout, exit=True, file=stack_file)
            try:
                result = plain(instance.call_now(method, *arguments, **keywords))
            except EnvFailure as failure:
                result = failure
            faulthandler.cancel_dump_traceback_later()
            connection.send(result)
    instance.release()


@cache
def _factory(recipe: bytes) -> Any:
    return env_factory(*loads(recipe))
