"""ALFWorld's games behind the protocol."""

import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mage_fast.base.errors import UsageError, unknown_name
from mage_fast.envs.alfworld.dataset import Dataset
from mage_fast.envs.alfworld.engine import borrow, give_back
from mage_fast.envs.alfworld.games import (
    DATA_VARIABLE,
    GAMES_FOLDER,
    TASK_TYPES,
    TEST_SPLITS,
    import_alfworld,
    parse_task_types,
)
from mage_fast.envs.alfworld.generator import Generator
from mage_fast.envs.alfworld.searcher import Lost, Searcher
from mage_fast.envs.protocol import Split, Step

WIN_REWARD = 10.0
_BANNER = "-= Welcome to TextWorld, ALFRED! =-"
_TASK_OPENING = "Your task is to: "


class AlfWorld:
    max_turns = 30
    default_workers = 8
    default_data: str | None = "~/.cache/alfworld"  # where alfworld-download puts it
    _usual_expert = "searcher"
    rules = (
        "You do a household task in one room, by typing one command a turn. "
        "You see what a receptacle holds once you go to it, and open it if it is closed. "
        "You carry one object at a time."
    )

    def __init__(
        self,
        task_types: str = ",".join(TASK_TYPES),
        test_split: str = "valid_seen",
        expert: Literal["searcher", "planner"] | None = None,
        show_commands: bool = True,
    ) -> None:
        self._expert, self._shows_commands = expert or self._usual_expert, show_commands
        types = parse_task_types(task_types)
        if test_split not in TEST_SPLITS:
            raise unknown_name("test_split", test_split, TEST_SPLITS)
        folder = os.environ.get(DATA_VARIABLE)
        if (
            folder is None
            and self.default_data
            and Path(self.default_data, GAMES_FOLDER).expanduser().is_dir()
        ):
            folder = os.path.expanduser(self.default_data)
        # Before the import, which would create a misspelt folder.
        self._games = Generator(types, test_split) if folder is None else Dataset(folder, types, test_split)
        import_alfworld()
        self.caveat, self.cases = self._games.caveat, self._games.cases
        self.variants = (
            *({"test_split": other} for other in TEST_SPLITS if other != test_split),
            *({"task_types": other} for other in TASK_TYPES if other not in types),
        )
        self._release: Callable[[], object] = lambda: None

    def reset(self, seed: int, split: Split) -> Step:
        self.close()
        self._game = self._games.draw(seed, split)
        self._engine = borrow(self._game)
        self._release = weakref.finalize(self, give_back, self._engine)  # also if nobody calls close
        return self.restart()

    def restart(self) -> Step:
        self._view = self._engine.start(self._game)
        self._plan: list[str] = []
        room, found, goal = self._view.feedback.removeprefix(_BANNER).rpartition(_TASK_OPENING)
        if not found:
            raise UsageError(f'{self._game.source}: the "intro" of its grammar lacks "{_TASK_OPENING}"')
        self._seen, self._searcher = room.strip(), Searcher(room, goal)
        return self._show(self._seen, task=found + goal.strip())

    def step(self, action: str) -> Step:
        command = " ".join(action.lower().split())
        if command not in self._view.commands:  # the engine says the same, but takes a whole step to do it
            return replace(self._show("Nothing happens.", valid=False), well_formed=bool(command))
        self._view = self._engine.step(command)
        self._plan = self._plan[1:] if self._plan[:1] == [command] else []
        self._seen = self._view.feedback.strip()
        self._searcher.observe(command, self._seen)
        if self._view.won:
            return Step(self._seen, reward=WIN_REWARD, done=True, success=True)
        return self._show(self._seen)

    def expert_action(self) -> str:
        if self._expert == "planner":
            return self._planners_action()
        try:
            return self._searcher.action(self._view.commands)
        except Lost as reason:
            raise UsageError(
                f"{self._game.source}: the expert is stuck, as {reason}; try --env-option expert=planner"
            ) from None

    def _planners_action(self) -> str:
        self._plan = self._plan or self._engine.plan()
        if not self._plan:
            raise UsageError(f"{self._game.source}: the planner finds no way to finish the task")
        return self._plan[0]

    def close(self) -> None:
        self._release()

    def _show(self, text: str, valid: bool = True, task: str = "") -> Step:
        legal = tuple(command for command in self._view.commands if command != "help")
        hint = f"Commands: {', '.join(legal)}"
        # The commands tell apart states that read alike, such as one shelf with full and with empty hands.
        anchor = f"{self._seen}\n{hint}"
        hint = hint if self._shows_commands else ""
        return Step(text, valid=valid, anchor=anchor, legal_actions=legal, hint=hint, task=task)
