"""Worker processes for slow or unsafe environments. Each holds one trial, or many `thread_safe` ones."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import sendfds

from mage_fast.base.errors import UsageError
from mage_fast.base.terminal import say_aside
from mage_fast.base.working_folder import our_folder
from mage_fast.envs.host.failures import EnvFailure, EnvTimeout

GRACE_SECONDS = 3  # for a worker to close its environment and exit, before it is killed
_START_SECONDS = 60  # a worker times its own calls; the trainer's deadline also allows for Python's start
_MAX_SHARING_TRIALS = 512  # each has a thread and a socket
_OPEN_FILES = 8 * _MAX_SHARING_TRIALS  # with room for the environments' own; macOS starts with 256
# Leads the worker's process group, and kills it once the trainer is gone, even if that was killed itself.
_GUARD = f"trap '' TERM HUP; read _; sleep {GRACE_SECONDS}; kill -9 0"
_PROGRAM = (
    "import sys; door, stack_file, timeout, is_shared, *sys.path[:] = sys.argv[1:]; del sys.argv[1:];"
    "from mage_fast.envs.host.worker import serve;"
    "serve(int(door), int(stack_file), float(timeout), is_shared == 'True')"
)


class WorkerPool:
    """Starts workers as they are needed, also after `close`. Callers keep to `capacity` trials at once."""

    def __init__(self, size: int, timeout: float, hash_seed: int, is_shared: bool) -> None:
        self.size, self._timeout, self.is_shared = size, timeout, is_shared
        self.capacity = max(size, _MAX_SHARING_TRIALS) if is_shared else size
        # With one hash seed for all, a group's trials agree even on a task that depends on a set's order.
        self._variables = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONHASHSEED": str(hash_seed)}
        self._idle: list[Worker] = []
        self._all: list[Worker] = []
        self._losses: set[str] = set()  # the causes that were shown
        if is_shared:
            _allow_open_files(_OPEN_FILES)

    def close(self) -> None:
        self._dismiss(list(self._all))
        self._idle.clear()

    def take(self, alone: bool) -> "Worker | None":
        """An empty worker, or else the least busy that can be shared. After a failure there may be none."""
        if worker := self._empty_worker():
            worker.is_private = alone
            return worker
        assert self.is_shared
        hosts = [] if alone else [each for each in self._all if each.is_sound and not each.is_private]
        return min(hosts, key=lambda host: len(host.trials), default=None)

    def give_back(self, worker: "Worker", trial: Connection, is_sound: bool) -> None:
        """After a failure, whatever the environment keeps for the whole process may be broken too."""
        trial.close()
        worker.trials.discard(trial)
        worker.is_sound &= is_sound
        if worker.trials or worker not in self._all:
            return
        if worker.is_sound:
            self._idle.append(worker)
        else:
            self._dismiss([worker])

    def note_loss(self, worker: "Worker") -> None:
        if (cause := str(worker.failure("a call"))) not in self._losses:
            self._losses.add(cause)
            say_aside(f"warning: a shared worker was lost, as {cause}: its trials are replayed, each alone")

    def _empty_worker(self) -> "Worker | None":
        while self._idle:
            if (worker := self._idle.pop()).process.poll() is None:
                return worker
            self._dismiss([worker])
        if len(self._all) == self.size:
            return None
        try:
            worker = Worker(self._timeout, self.is_shared, self._variables)
        except OSError as error:
            raise UsageError(
                f"cannot start worker {len(self._all) + 1} ({error.strerror}): lower --env-workers"
            ) from error
        self._all.append(worker)
        return worker

    def _dismiss(self, workers: Collection["Worker"]) -> None:
        self._all = [worker for worker in self._all if worker not in workers]
        with ExitStack() as finally_:
            for worker in workers:
                finally_.callback(worker.kill)
                worker.hang_up()
            deadline = time.monotonic() + GRACE_SECONDS
            for worker in workers:
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(max(deadline - time.monotonic(), 0))


class Worker:
    def __init__(self, timeout: float, is_shared: bool, variables: Mapping[str, str]) -> None:
        self._timeout, self.patience = timeout, timeout + _START_SECONDS
        self.trials: set[Connection] = set()
        self.is_sound, self.is_private = True, False
        with ExitStack() as resources:
            self._stack_file = resources.enter_context(tempfile.TemporaryFile())
            self._door, theirs = map(resources.enter_context, socket.socketpair())
            self._door.settimeout(self.patience)
            theirs.setblocking(True)  # whatever default an environment's file has set
            self._guard = resources.enter_context(
                subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    process_group=0,
                )
            )
            files = (theirs.fileno(), self._stack_file.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *map(str, (*files, timeout, is_shared, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                env=variables,
                cwd=our_folder(),
                process_group=self._guard.pid,
            )
            theirs.close()
            self._resources = resources.pop_all()

    def admit(self, ours: Connection, theirs: Connection) -> None:
        """Takes the two ends of a trial's connection."""
        self.trials.add(ours)
        # If it is dead, the trial's first call will say how. Where Python awaits a receipt, that is missing.
        with suppress(ConnectionError, TimeoutError, RuntimeError):
            sendfds(self._door, [theirs.fileno()])

    def failure(self, call: str) -> EnvFailure:
        """Why there is no answer."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        self._stack_file.seek(0)
        stack, status = self._stack_file.read().decode(errors="replace"), self.process.returncode
        self.process.kill()  # if it is frozen, its other trials need not wait as long
        if status is None or stack.startswith("Timeout"):
            return EnvTimeout.after(self._timeout, call, stack)
        if status < 0:
            return EnvFailure(f"{call} died of signal {-status} ({signal.strsignal(-status)})", stack)
        return EnvFailure(f"{call} ended its process with status {status}", stack)

    def hang_up(self) -> None:
        self._door.close()
        for trial in self.trials:
            trial.close()

    def kill(self) -> None:
        """With all that the environment started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self.process.kill()  # in case it left the group
        self.process.wait()
        self._resources.close()


def _allow_open_files(count: int) -> None:
    """As far as the hard limit lets it. Workers inherit this."""
    import resource  # late, so that Windows gets as far as its refusal

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # on Linux, no limit is -1
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
