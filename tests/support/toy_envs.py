"""Environments for tests, loaded as `toy_envs:Name`."""

from dataclasses import replace
from typing import ClassVar

from mage_fast import Step


class Echo:
    """Says what it is told to, and pays for `go`."""

    rules = "Say go."
    max_turns = 2

    def __init__(
        self, says: str = "Next.", repeat: int = 1, pays: float = 1.0, actions: str = "go,stay", hint=""
    ):
        self._says, self._pays, self._hint = says * repeat, pays, hint
        self._actions = tuple(actions.split(",")) if actions != "none" else None

    def reset(self, seed, split):
        return self.restart()

    def restart(self):
        self._turns = 0
        return Step("Start.", legal_actions=self._actions, hint=self._hint, task="The task.")

    def step(self, action):
        self._turns += 1
        won = action == "go"
        done = self._turns == 2
        return Step(
            self._says, self._pays * won, done, done and won, legal_actions=self._actions, hint=self._hint
        )


class Taught(Echo):
    """Its expert gives the same advice on every turn."""

    def __init__(self, advice: str = "go", actions: str = "go,stay"):
        super().__init__(actions=actions)
        self._advice = advice

    def expert_action(self):
        return self._advice

    def expert_note(self):
        return "Go on."


class Doors:
    """One of three doors hides a prize, and a sign may say which."""

    rules = "Pick a door."
    cases = 3
    doors = ("red", "green", "blue")

    def __init__(self, signed: bool = False):
        self._signed = signed

    def reset(self, seed, split):
        self._prize = seed % 3
        return self.restart()

    def restart(self):
        return Step(f"Sign {self._prize}" if self._signed else "Doors", legal_actions=self.doors)

    def step(self, action):
        won = action == self.expert_action()
        return Step("", float(won), True, won)

    def expert_action(self):
        return self.doors[self._prize]


class Measured(Doors):
    """Reports numbers of its own, in one dict for all its steps."""

    def __init__(self, extra: str = "nan"):
        super().__init__()
        self._info = {"<b>extra</b>": extra if extra == "text" else float(extra)}

    def step(self, action):
        self._info["won"] = action == self.expert_action()
        self._info["secretive"] = 54321
        return replace(super().step(action), info=self._info)


class Walk:
    """Won by using every turn."""

    rules = "Walk."
    variants = ({"length": 4},)

    def __init__(self, length: int = 2):
        self.max_turns = length

    def reset(self, seed, split):
        return self.restart()

    def restart(self):
        self._left = self.max_turns
        return Step("Start.", legal_actions=("on",))

    def step(self, action):
        self._left -= 1
        return Step("On.", done=not self._left, success=not self._left, legal_actions=("on",))


class Marked:
    """Says things that a browser would act on."""

    rules = '</div><script>document.title = "ran"</script><img src="none" onerror="alert(1)"> {{ 1 + 1 }}'
    population: ClassVar = {"<script>opponent</script>": 1.0}

    def reset(self, seed, split, opponent, seat):
        return self.restart()

    def restart(self):
        return Step("Fork.", legal_actions=("turn left", "turn right"))

    def step(self, action):
        return Step("End.", float(action == "turn left"), done=True)


class NoRestart:
    rules = "Broken."

    def reset(self, seed, split):
        return Step("Start.")

    def step(self, action):
        return Step("End.", done=True)


class Constant(Doors):
    """Pays the same whatever is done."""

    def __init__(self, pays: float = 1.0, by_task: bool = False):
        super().__init__()
        self._pays, self._by_task = pays, by_task

    def step(self, action):
        return Step("", self._pays + self._prize * self._by_task, True)
