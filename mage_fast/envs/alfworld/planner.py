"""Plans from the engine's planner, which searches blindly for the cheapest way to the goal."""

import re
from itertools import pairwise
from typing import Any

# An operator of the translated task. Its first line is its name: the action, then the arguments.
_OPERATOR = re.compile(r"begin_operator\n(.*?)\n.*?end_operator\n", re.DOTALL)


def plan(world: Any, entities: dict[str, Any]) -> list[str]:
    """Commands that win from the current state of TextWorld's `world`; none if there is no way."""
    from fast_downward import Operator

    library = world.downward_lib
    library.load_sas_replan(_without_needless_pickups(world).encode())
    if not library.replan(False):
        return []
    operators = (Operator * library.get_last_plan_length())()
    library.get_last_plan(operators)
    steps = [operator.name.split() for operator in operators]
    _head_for_what_is_used(steps, world)
    return world.plan_to_templated_actions([" ".join(step) for step in steps], entities)


def _without_needless_pickups(world: Any) -> str:
    """No object is ever in another's way, and trying to move them all is most of the search."""
    goal_words = set(re.findall(r"\w+", world.pddl_problem.lower().partition("(:goal")[2]))
    typed = (fact.names for fact in world.facts if fact.name == "objecttype")
    needless = {name for name, kind in typed if kind not in goal_words}

    def is_needed(name: str) -> bool:
        action, *arguments = name.split()
        return action != "pickupobject" or needless.isdisjoint(arguments)

    head, marker, rest = world.sas_replan.partition("end_goal\n")
    kept = [match[0] for match in _OPERATOR.finditer(rest) if is_needed(match[1])]
    axioms = rest.rpartition("end_operator\n")[2]
    return f"{head}{marker}{len(kept)}\n{''.join(kept)}{axioms}" if kept else world.sas_replan


def _head_for_what_is_used(steps: list[list[str]], world: Any) -> None:
    """Receptacles can share a location, and the planner names any of them: it would go to the coffee
    machine, and take from the counter a potato that the player was never shown."""
    for step, following in pairwise(steps):
        used = [name for name in following[1:] if world.name2type[name] == "receptacle"]
        if step[0] == "gotolocation" and used:
            step[-1] = used[0]
