"""An expert that knows only what the player has been told, so that a pupil can do as it does."""

import re
from collections.abc import Iterator, Sequence

# By how often a turn spent on each kind finds the wanted object, in 1,200 training games. Others come last.
_SEARCH_ORDER = (
    *("toilet", "desk", "cart", "diningtable", "coffeetable", "dresser", "ottoman", "sofa", "sidetable"),
    *("countertop", "bed", "armchair", "tvstand", "bathtubbasin", "fridge", "garbagecan", "safe", "shelf"),
    *("coffeemachine", "toiletpaperhanger", "microwave", "sinkbasin", "handtowelholder", "stoveburner"),
    *("cabinet", "drawer"),
)
_APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
_UNDOES = {"heat": "cool", "cool": "heat"}
_GOAL = re.compile(
    r"(?P<verb>put|find|clean|heat|cool|examine|look) (?P<count>a|some|two|at|the) "
    r"(?:(?P<state>clean|hot|cool) )?(?P<wanted>\w+) (?:and put \w+ )?"
    r"(?:in|on|under the|with the) (?P<to>\w+)"
)
_THING = re.compile(r"\ba (\w+ \d+)")


class Lost(Exception):
    """The goal is in unknown words, or what it needs is nowhere."""


class Searcher:
    """It is told every command that was played, by anyone, so it goes on from any state."""

    def __init__(self, room: str, goal: str) -> None:
        self._goal = _GOAL.fullmatch(goal.strip(" .\n"))
        # Of one kind, the highest number comes first, as in the room's text. So a 1 says "next kind".
        self._receptacles = sorted(_THING.findall(room), key=_search_rank)
        self._contents: dict[str, list[str]] = {}  # of those that it has seen into
        self._treated: set[tuple[str, str]] = set()  # (verb, object)
        self._at = self._held = ""

    def observe(self, command: str, feedback: str) -> None:
        verb, names = command.split()[0], re.findall(r"\w+ \d+", command)
        if verb == "go":
            self._at = names[0]
        if verb in ("go", "open", "examine") and "you see" in feedback and names[0] in self._receptacles:
            self._contents[names[0]] = _THING.findall(feedback.partition("you see")[2])
        elif verb == "take":
            self._held = names[0]
            self._contents = {r: [o for o in held if o != names[0]] for r, held in self._contents.items()}
        elif verb in ("put", "move"):
            self._held = ""
            if names[1] in self._contents:
                self._contents[names[1]].append(names[0])
        elif verb in _APPLIANCES:
            self._treated = self._treated - {(_UNDOES.get(verb, ""), names[0])} | {(verb, names[0])}

    def action(self, commands: Sequence[str]) -> str:
        if self._goal is None:
            raise Lost("it cannot read the task")
        try:
            return next(command for command in self._wishes(self._goal) if command in commands)
        except StopIteration:
            raise Lost("it has looked everywhere") from None

    def _wishes(self, goal: re.Match[str]) -> Iterator[str]:
        """Commands, the most advanced first. The first that is admissible is the one to play."""
        held, treatment = self._held, {"hot": "heat"}.get(goal["state"], goal["state"] or goal["verb"])
        if not held:
            done = self._first(goal["to"]) if goal["count"] == "two" else ""
            yield from self._fetching(goal["wanted"], "take {thing} from {place}", but_not_from=done)
        elif _kind(held) != goal["wanted"]:  # any receptacle that accepts it will do
            onward = self._receptacles.index(self._at) + 1
            yield from self._putting(self._at)
            yield f"go to {self._receptacles[onward % len(self._receptacles)]}"
        elif goal["verb"] in ("examine", "look"):
            yield from self._fetching(goal["to"], "use {thing}")
        elif treatment in _APPLIANCES and (treatment, held) not in self._treated:
            appliance = self._first(_APPLIANCES[treatment])
            yield from self._doing_at(appliance, f"{treatment} {held} with {appliance}")
        else:
            yield from self._putting(self._first(goal["to"]))

    def _fetching(self, kind: str, command: str, but_not_from: str = "") -> Iterator[str]:
        for place in sorted(self._contents.keys() - {but_not_from}, key=lambda r: (r != self._at, r)):
            for thing in (each for each in self._contents[place] if _kind(each) == kind):
                yield from self._doing_at(place, command.format(thing=thing, place=place))
        unseen = [place for place in self._receptacles if place not in self._contents]
        yield from [f"open {self._at}"] * (self._at in unseen)
        yield from (f"go to {place}" for place in unseen)
        yield from (f"{verb} {place}" for place in unseen for verb in ("open", "examine"))

    def _putting(self, place: str) -> Iterator[str]:
        """In the older grammar, and in the newer."""
        return self._doing_at(place, f"put {self._held} in/on {place}", f"move {self._held} to {place}")

    def _doing_at(self, place: str, *commands: str) -> Iterator[str]:
        """Receptacles can share a spot, and then there is no going from one to the other."""
        yield from [f"go to {place}"] * (self._at != place)
        yield from (*commands, f"open {place}")

    def _first(self, kind: str) -> str:
        return min((each for each in self._receptacles if _kind(each) == kind), default="")


def _kind(name: str) -> str:
    return name.partition(" ")[0]


def _search_rank(receptacle: str) -> tuple[int, str, int]:
    kind, number = receptacle.split()
    return _SEARCH_ORDER.index(kind) if kind in _SEARCH_ORDER else len(_SEARCH_ORDER), kind, -int(number)
