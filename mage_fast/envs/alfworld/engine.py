"""TextWorld's PDDL engine, and the idle engines of this process. None of it is thread-safe."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from mage_fast.envs.alfworld.games import Game
from mage_fast.errors import UsageError, first_line


@dataclass(frozen=True)
class View:
    feedback: str
    commands: tuple[str, ...]
    won: bool


class Engine:
    """Plays one game at a time. Each has its own copy of the planner's library, which is never freed."""

    def __init__(self) -> None:
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
        from textworld.envs import PddlEnv

        self._env = PddlEnv()
        self.game: Game | None = None
        self._demangler = AlfredDemangler(self._env)

    def start(self, game: Game) -> View:
        if game == self.game:
            self._rewind()
        else:
            self._load(game)
        return _view(self._opening)

    def step(self, command: str) -> View:
        state, _, _ = self._env.step(command)
        return _view(state)

    def plan(self) -> list[str]:
        """Commands that win from here; none if the planner finds no way."""
        return self._env._pddl_state.replan(self._env._entity_infos)

    def _load(self, game: Game) -> None:
        self.game = None
        try:
            with _keeping_argv():
                self._demangler.load(asdict(game))
                self._opening = self._env.reset()
        except (Exception, SystemExit) as error:  # the PDDL parser also asserts and exits
            raise UsageError(f"{game.source}: the engine cannot load it: {first_line(error)}") from error
        self._first_facts = list(self._env._pddl_state.facts)
        self.game = game

    def _rewind(self) -> None:
        """Ends where the engine's own reset does, without translating the game again."""
        world = self._env._pddl_state
        world.downward_lib.load_sas(world.sas.encode())
        for index in (world._facts, world._vars_by_name, world._vars_by_type, world._var_counts):
            index.clear()
        world.add_facts(self._first_facts)
        world.all_applicable_actions()  # also records the operators that the next step may apply
        self._env.state = self._opening


_idle: list[Engine] = []


def borrow(game: Game) -> Engine:
    """One that has this game loaded, if there is one: the trials of a group share their game."""
    if not _idle:
        return Engine()
    engine = next((engine for engine in _idle if engine.game == game), _idle[0])
    _idle.remove(engine)
    return engine


def give_back(engine: Engine) -> None:
    _idle.append(engine)


def _view(state: Any) -> View:
    return View(state.feedback, tuple(state["admissible_commands"]), bool(state["won"]))


@contextmanager
def _keeping_argv() -> Iterator[None]:
    """The PDDL translator replaces sys.argv."""
    argv = sys.argv
    try:
        yield
    finally:
        sys.argv = argv
