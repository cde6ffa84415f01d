"""Slow and failing environments, loaded as `unsafe_envs:Name`. Workers import this, so it has no torch."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from mage_fast import Step
from toy_envs import Doors, Walk


class Sleepy(Walk):
    """Notes when each step began and ended."""

    variants = ()

    def __init__(self, length: int = 2, seconds: float = 0.1, log: str = "", thread_safe: bool = False):
        super().__init__(length)
        self._seconds, self._log, self.thread_safe = seconds, log, thread_safe

    def step(self, action):
        began = time.monotonic()
        time.sleep(self._seconds)
        if self._log:
            with open(self._log, "a") as log:
                log.write(f"{os.getpid()} {began} {time.monotonic()}\n")
        return replace(super().step(action), legal_actions=("on", "over"))  # so that the model is asked


FAULTS = {
    "raises": lambda: 1 / 0,
    "nan": lambda: Step("", float("nan"), True),
    "exits": lambda: sys.exit(3),
    "vanishes": lambda: os._exit(4),
    "crashes": lambda: ctypes.string_at(0),
    "hangs": lambda: time.sleep(600),
    "spins": lambda: 9**9**9,  # without ever letting another thread run
}


class Faulty(Doors):
    """Fails in the tasks whose prize is behind one of the first `broken` doors. Each starts a child."""

    def __init__(self, fault: str = "raises", broken: int = 1, after: str = "", pids: str = ""):
        super().__init__(signed=True)
        self._fault, self._broken, self._after, self._pids = fault, broken, after, pids

    def step(self, action):
        if self._pids:
            child = subprocess.Popen(["sleep", "600"])
            with open(self._pids, "a") as pids:
                pids.write(f"{os.getpid()}\n{child.pid}\n")
        if self._prize < self._broken and (not self._after or os.path.exists(self._after)):
            return FAULTS[self._fault]()
        return super().step(action)


class SharedFaulty(Faulty):
    thread_safe = True


class Tenant:
    """Counts its steps, and commits the fault that an action names. Notes each reset and close in a file."""

    rules = "Count."
    thread_safe = True
    meeting = threading.Barrier(64, timeout=30)

    def __init__(self, tells_process: bool = False):
        self._place = f" in {os.getpid()}" if tells_process else ""

    def reset(self, seed, split):
        self._steps = self._seed = seed
        self._note("resets", os.getpid())
        return self.restart()

    def restart(self):
        return Step(f"Start{self._place}.")

    def step(self, action):
        if action in FAULTS:
            return FAULTS[action]()
        if action == "meet":
            self.meeting.wait()
        time.sleep(0.01)
        self._steps += 1
        return Step(str(self._steps))

    def close(self):
        self._note("closes", self._seed)

    def _note(self, name, value):
        with open(name, "a") as file:
            file.write(f"{value}\n")


class Move(StrEnum):
    ON = "on"


class Tidy:
    """Holds a file from its reset to its close, and fails in every third task."""

    rules = "Go on."
    cases = 3
    caveat = "Made-up data."
    default_workers = 2

    def reset(self, seed, split):
        self._fails, self._file = seed % 3 == 0, Path(f"open-{os.getpid()}-{id(self)}")
        self._file.touch()
        return self.restart()

    def restart(self):
        return Step("Start.", legal_actions=tuple(Move), anchor=Move.ON)

    def step(self, action):
        assert not self._fails
        return Step("End.", 1.0, done=True)

    def close(self):
        self._file.unlink()
