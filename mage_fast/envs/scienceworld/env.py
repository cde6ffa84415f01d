"""ScienceWorld, on its own simulator."""

import random
from dataclasses import replace

from mage_fast.base.errors import needs_extra, unknown_name
from mage_fast.envs.protocol import Split, Step
from mage_fast.envs.scienceworld.simulator import (
    FULL_SCORE,
    QUESTION,
    Simulator,
    World,
    find_java,
    simulator,
    tidy,
)

WIN_REWARD = 10.0
_REFUSALS = ("No known action matches", "Unknown action.", "ERROR: Unknown response", "ERROR: Value out of")


class ScienceWorld:
    max_turns = 100
    default_workers = 8
    default_timeout = 900.0  # the gold agent plans for minutes in genetics
    rules = (
        "You carry out a science task in a house, with one command a turn. Focusing on an object gives it as "
        "your answer, and a wrong answer fails the task. If asked which action you meant, give its number."
    )

    def __init__(self, tasks: str = "all", easy: bool = False, list_actions: bool = False) -> None:
        self._tasks, self._easy, self._lists_actions = _parse_tasks(tasks), easy, list_actions
        self.cases = len(self._tasks)
        find_java()

    def reset(self, seed: int, split: Split) -> Step:
        engine, task = simulator(), self._tasks[seed % self.cases]
        self.world = World(task, random.Random(seed).choice(engine.variations(task, split)), self._easy)
        self._plan: list[str] = []  # the expert's actions, from the start of an episode
        first = self.restart()
        commands = ", ".join(engine.strings(engine.server.getPossibleActions()))
        return replace(first, task=f"{engine.server.getTaskDescription()}\nCommands: {commands}.")

    def restart(self) -> Step:
        self._actions: list[str] = []
        self._score = 0  # so that the first turn also pays any points that the task starts with
        engine = simulator()
        return self._await_action(engine, engine.play(self.world, ()))

    def step(self, action: str) -> Step:
        engine, actions = simulator(), [*self._actions, action.strip()]
        text = engine.play(self.world, actions)
        self._actions, score = actions, engine.score()
        if score < 0:
            return Step(f"{text}\nYou have failed the task.", done=True)
        reward, self._score = (score - self._score) * WIN_REWARD / FULL_SCORE, score
        if engine.is_won():
            return Step(f"{text}\nYou have completed the task.", reward, done=True, success=True)
        step = self._await_action(engine, text, reward)
        return step if step.valid else replace(step, well_formed=bool(action.strip()))

    def expert_action(self) -> str:
        turn = len(self._actions)
        if self._plan[:turn] != self._actions or len(self._plan) == turn:
            self._plan = simulator().gold_path(self.world, self._actions)
        return self._plan[turn]

    def _await_action(self, engine: Simulator, text: str, reward: float = 0.0) -> Step:
        server = engine.server
        question = text if text.startswith(QUESTION) else ""
        state = (server.freeActionLook(), server.freeActionInventory(), str(engine.score()), question)
        legal = engine.strings(server.getValidActionObjectCombinations()) if self._lists_actions else None
        return Step(
            text,
            reward,
            valid=not text.startswith(_REFUSALS),
            anchor=tidy("\n".join(state)),
            legal_actions=legal,
            hint="" if question else f"Objects: {', '.join(engine.strings(server.getPossibleObjects()))}.",
        )


def _parse_tasks(text: str) -> tuple[str, ...]:
    """Reads `all`, or names and numbers separated by commas."""
    with needs_extra("scienceworld", "scienceworld"):
        from scienceworld.constants import ID2TASK
    names = tuple(ID2TASK.values())
    chosen = [ID2TASK.get(entry, entry) for entry in map(str.strip, text.split(","))]
    if chosen == ["all"]:
        return names
    for name in chosen:
        if name not in names:
            raise unknown_name("ScienceWorld task", name, [*names, *ID2TASK])
    return tuple(name for name in names if name in chosen)
