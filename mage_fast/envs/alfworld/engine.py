"""TextWorld's PDDL engine, and the idle engines of this process. None of it is thread-safe.

For speed this reaches into the engine's private parts. A test plays it beside an untouched engine.
"""

import functools
import re
import sys
import traceback
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any
from unittest.mock import patch

from mage_fast.base.errors import UsageError, one_line
from mage_fast.envs.alfworld.games import Game
from mage_fast.envs.alfworld.planner import plan

# The action fixes r, so this query has one answer.
_GO_TO = "go to [{r.name | receptacleatlocation(r:receptacle, lend:location)}]"
_PLAIN = re.compile(r"[\w {}]+")  # such as "take {o} from {r}"


@dataclass(frozen=True)
class View:
    feedback: str
    commands: tuple[str, ...]
    won: bool


class Engine:
    """Plays one game at a time. Each has its own copy of the planner's library, which is never freed."""

    def __init__(self) -> None:
        from textworld.envs import PddlEnv

        self._env = PddlEnv()
        self.game: Game | None = None

    def start(self, game: Game) -> View:
        """Does what the engine's reset does, except translate the game again, which takes seconds."""
        if game == self.game:
            self._rewind()
            return self._introduce()
        self.game = None
        try:
            self._load(game)
            view = self._introduce()
        except (Exception, SystemExit) as error:  # the PDDL parser also asserts and exits
            raise UsageError(f"{game.source} is damaged: the engine cannot load {_blame(error)}") from error
        self.game = game
        return view

    def step(self, command: str) -> View:
        state, _, _ = self._env.step(command)
        return _view(state)

    def plan(self) -> list[str]:
        from fast_downward import pddl2sas

        world = self._env._pddl_state
        if world.sas_replan is world.sas:
            with _own_arguments():
                world.sas_replan = pddl2sas(world._logic.domain, world.pddl_problem, optimize=True)[1]
        return plan(world, self._env._entity_infos)

    def _load(self, game: Game) -> None:
        """The engine would translate the game a second time for the planner, which few runs use."""
        import fast_downward
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        translate = functools.cache(fast_downward.pddl2sas)
        with _own_arguments(), patch.object(fast_downward, "pddl2sas", lambda *game, **_: translate(*game)):
            AlfredDemangler(self._env).load(asdict(game))
        self._first_facts = list(self._env._pddl_state.facts)
        _fill_templates_directly(self._env._logic)

    def _rewind(self) -> None:
        world = self._env._pddl_state
        world.downward_lib.load_sas(world.sas.encode())
        for index in (world._facts, world._vars_by_name, world._vars_by_type, world._var_counts):
            index.clear()
        world.add_facts(self._first_facts)

    def _introduce(self) -> View:
        from textworld import GameState

        env, world = self._env, self._env._pddl_state
        scope = {"state": world, "facts": self._first_facts, "entity_infos": env._entity_infos}
        intro = env._logic.grammar.derive("#intro#", scope | {"variables": {}, "mapping": {}})
        env.state, env._last_action, env._moves = GameState(feedback=intro), None, 0
        env._gather_infos()
        return _view(env.state)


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


def _own_arguments() -> AbstractContextManager[object]:
    """The PDDL translator replaces them."""
    return patch.object(sys, "argv", sys.argv)


def _view(state: Any) -> View:
    return View(state.feedback, tuple(state["admissible_commands"]), bool(state["won"]))


def _blame(error: BaseException) -> str:
    """The file's field that was being read, and what its parser said."""
    if error.args == ("val1",):  # a value of the dummy task that the translator gives for a hopeless one
        return "its pddl_problem (the goal cannot be reached)"
    frames = traceback.walk_tb(error.__traceback__)
    in_pddl = any(frame.f_code.co_qualname == "PddlState.__init__" for frame, _ in frames)
    field = "pddl_domain or pddl_problem" if in_pddl else "grammar"
    return f"its {field} ({one_line(error):.200})"


def _fill_templates_directly(logic: Any) -> None:
    """Most of a step goes into parsing every command's template anew, only to put names into it."""
    for action in logic.actions.values():
        if action.template == _GO_TO:
            action.template = "go to {r}"
    plain = {action.template for action in logic.actions.values() if _PLAIN.fullmatch(action.template)}
    by_grammar = logic.grammar.derive

    def derive(text: str, scope: dict[str, Any]) -> str:
        if text not in plain:
            return by_grammar(text, scope)
        return text.format_map({blank: entity.name for blank, entity in scope["variables"].items()})

    logic.grammar.derive = derive
