"""What `doctor --env` checks: the mistakes that would spoil a run without stopping it.

Each check plays the same actions twice, changes one thing, and compares what the player is shown.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import cycle, product
from typing import Literal, NamedTuple, TypeAlias

from mage_fast.base.waiting import Waiting, run_alone
from mage_fast.envs.host.failures import EnvFailure
from mage_fast.envs.host.instances import Instance, reset, with_rules
from mage_fast.envs.host.loading import EnvSpec
from mage_fast.envs.host.probing import first_step
from mage_fast.envs.host.seating import TwoSeats
from mage_fast.envs.host.tasks import evaluation_tasks, training_tasks
from mage_fast.envs.host.worker import plain
from mage_fast.envs.protocol import MODEL, Step
from mage_fast.records import Task

_TASKS, _SLOW_TASKS = 24, 4
_MAX_TURNS = 20  # of random play
Seen: TypeAlias = list[Step]


class Verdict(NamedTuple):
    check: str
    status: Literal["ok", "note", "FAILED"]
    detail: str
    trace: str = ""


class _Fault(Exception):
    pass


class _Doubt(Exception):
    """What only the environment's author can judge."""


@dataclass(frozen=True)
class _Script:
    """A task, and the actions that were played in it."""

    task: Task
    actions: list[str]
    seen: Seen


def examine(env: EnvSpec, elsewhere: EnvSpec) -> Iterator[Verdict]:
    """`elsewhere` is the same environment, in one worker with another hash seed."""
    if not env.has_bots and first_step(env).legal_actions is None:
        yield Verdict("steps", "note", "with no opponents and no legal actions, only a model can play it")
        return
    together = elsewhere
    env, elsewhere = _without_sharing(env), _without_sharing(elsewhere)
    scripts: list[_Script] = []
    checks: dict[str, Callable[[], str]] = {
        "steps": partial(_steps, env, scripts),
        "same seed": partial(_same_seed, env, scripts),
        "other seeds": partial(_other_seeds, env, scripts),
        "restart": partial(_restart, env, scripts),
        "other process": partial(_other_process, elsewhere, scripts),
    }
    if not env.pool:
        checks["side by side"] = partial(_side_by_side, env, scripts)
    if env.thread_safe:
        checks["threads"] = partial(_threads, together, scripts)
    if env.held_out or env.variants:
        checks["held out"] = partial(_held_out, env)
    if env.seats_models:
        checks["other seat"] = partial(_other_seat, env)
    if env.has_expert:
        checks["expert"] = partial(_expert, env)
    for name, check in checks.items():
        try:
            yield Verdict(name, "ok", check())
        except _Doubt as doubt:
            yield Verdict(name, "note", str(doubt))
        except (_Fault, EnvFailure) as fault:
            yield Verdict(name, "FAILED", str(fault), getattr(fault, "trace", ""))
            if name in ("steps", "same seed"):  # the others build on these
                return


def _without_sharing(env: EnvSpec) -> EnvSpec:
    """One trial to a worker, so that only the check of threads fails for their sake."""
    return replace(env, at_once=env.pool.size) if env.pool else env


def _tasks(env: EnvSpec, count: int = 0) -> list[Task]:
    """As a run would be dealt them, half from each split."""
    half = (count or (_SLOW_TASKS if env.default_workers else _TASKS)) // 2
    return [*training_tasks(env, 0, 1, half), *evaluation_tasks(env, env.population, half)]


def _scripts(env: EnvSpec, tasks: Sequence[Task]) -> list[_Script]:
    """In every other task an expert leads, so that winning moves are played too."""
    led = cycle((False, env.has_expert))
    return env.run(env.using(partial(_improvise, env, task, next(led))) for task in tasks)


def _steps(env: EnvSpec, scripts: list[_Script]) -> str:
    scripts += _scripts(env, _tasks(env))
    steps = sum(len(script.actions) for script in scripts)
    return f"{steps} actions in {len(scripts)} tasks gave sound steps and finite rewards"


def _held_out(env: EnvSpec) -> str:
    parts = {name: (env, {name: 1.0}) for name in env.held_out}
    parts |= {name: (variant, variant.population) for name, variant in env.variants.items()}
    for name, (played, population) in parts.items():
        try:
            _scripts(played, evaluation_tasks(played, population, 2))
        except EnvFailure as failure:
            raise EnvFailure(f"with {name}, {failure}", failure.trace) from None
    return f"played {'; '.join(parts)}"


def _other_seat(env: EnvSpec) -> str:
    """With random moves where a model's would be."""

    def play(task: Task, instance: Instance) -> Waiting[None]:
        seated = TwoSeats(instance, MODEL)
        if (yield from _improvise(env, replace(task, opponent=MODEL), False, seated)).seen[-1].done:
            yield from instance.call("last_step_for_opponent")

    if first_step(env).legal_actions is None:
        raise _Doubt("it lists no legal actions, so only a model can try it")
    env.run(env.using(partial(play, task)) for task in _tasks(env))
    return "a model can take it"


def _same_seed(env: EnvSpec, scripts: Sequence[_Script]) -> str:
    _compare(
        scripts, _replays(env, scripts), "reset must draw from its seed alone, as by random.Random(seed)"
    )
    return "a seed gives the same task each time"


def _other_seeds(env: EnvSpec, scripts: Sequence[_Script]) -> str:
    for script, other in product(scripts, _tasks(env, _TASKS)):
        moved = replace(script, task=replace(script.task, seed=other.seed))
        if _replays(env, [moved]) != [script.seen]:
            return "other seeds give other tasks"
    raise _Fault(f"{_TASKS} seeds all played alike: reset seems to ignore its seed")


def _restart(env: EnvSpec, scripts: Sequence[_Script]) -> str:
    again, once_more = (
        env.run(env.using(partial(_replay_twice, each)) for each in scripts) for _ in range(2)
    )
    tasks = [[replace(each.seen[0], task=seen[0].task)] for each, seen in zip(scripts, again, strict=True)]
    _compare(scripts, tasks, "restart must keep the task")
    restarted = [replace(script, seen=seen) for script, seen in zip(scripts, again, strict=True)]
    _compare(restarted, once_more, "restart must keep the task, and draw any new chance from reset's seed")
    if env.population:  # an opponent may play otherwise
        again = [seen[:1] for seen in again]
    try:
        _compare(
            scripts,
            again,
            "a restart changes the episode, which is right for new chance but not for a new task",
        )
    except _Fault as change:
        raise _Doubt(str(change)) from None
    return "a restart gives the same " + ("opening" if env.population else "task")


def _other_process(elsewhere: EnvSpec, scripts: Sequence[_Script]) -> str:
    advice = "a task must not depend on the process, as by hash() or the order of a set"
    _compare(scripts, _replays(elsewhere, scripts), advice)
    return "a worker with another hash seed gives the same tasks"


def _side_by_side(env: EnvSpec, scripts: Sequence[_Script]) -> str:
    def disturbed(script: _Script, other: _Script, instance: Instance) -> Waiting[Seen]:
        return _replay(script, instance, lambda: run_alone(env.using(partial(_replay, other))))

    pairs = zip(scripts, reversed(scripts), strict=True)
    seen = env.run(env.using(partial(disturbed, script, other)) for script, other in pairs)
    advice = "instances disturb each other, as by random.seed() or a class's attribute"
    _compare(scripts, seen, advice)
    return "instances do not disturb each other"


def _threads(env: EnvSpec, scripts: Sequence[_Script]) -> str:
    apart = _replays(_without_sharing(env), scripts)
    expected = [replace(script, seen=seen) for script, seen in zip(scripts, apart, strict=True)]
    advice = (
        "thread_safe is set, but instances disturb each other, as by random.seed() or a class's attribute"
    )
    _compare(expected, _replays(env, scripts), advice)
    return f"{len(scripts)} instances in one worker play as they do alone"


def _expert(env: EnvSpec) -> str:
    tasks = _tasks(env)

    def follow(task: Task, instance: Instance) -> Waiting[bool]:
        step = yield from reset(task, instance)
        for _ in range(env.max_turns):
            action = yield from instance.call("expert_action")
            step = yield from instance.call("step", action)
            if not step.valid:
                raise _Fault(f"with seed {task.seed}, the expert's {action!r:.80} was refused")
            if step.done:
                break
        if env.has_expert_notes:
            yield from instance.call("expert_note")
        return bool(step.success)

    return f"it won {sum(env.run(env.using(partial(follow, task)) for task in tasks))} of {len(tasks)} tasks"


def _improvise(env: EnvSpec, task: Task, by_expert: bool, instance: Instance) -> Waiting[_Script]:
    """Plays legal actions, or else words that it was shown."""
    rng = random.Random(f"actions {task.seed}")
    actions: list[str] = []
    seen = [(yield from with_rules((yield from reset(task, instance)), instance))]
    if seen[0].done:
        raise _Fault(f"with seed {task.seed}, the episode ended before its first turn")
    while not (step := seen[-1]).done and len(actions) < min(env.max_turns, _MAX_TURNS):
        if seen[0].legal_actions is not None and not step.legal_actions:
            raise _Fault(f"reset lists legal actions, so every step must: none after {step.text!r:.80}")
        if by_expert:
            actions.append((yield from instance.call("expert_action")))
        else:
            words = re.findall(r"\w+", f"{seen[0].task} {step.text} {step.hint} 0 1 2")
            actions.append(rng.choice(step.legal_actions or words))
        seen.append((yield from instance.call("step", actions[-1])))
    return _Script(task, actions, seen)


def _replays(env: EnvSpec, scripts: Sequence[_Script]) -> list[Seen]:
    return env.run(env.using(partial(_replay, script)) for script in scripts)


def _replay(script: _Script, instance: Instance, meanwhile: Callable[[], object] = list) -> Waiting[Seen]:
    first = yield from reset(script.task, instance)
    meanwhile()
    return (yield from _follow(script.actions, first, instance))


def _replay_twice(script: _Script, instance: Instance) -> Waiting[Seen]:
    first = yield from reset(script.task, instance)
    yield from _follow(script.actions, first, instance)
    again = yield from instance.call("restart")
    return (yield from _follow(script.actions, replace(again, task=again.task or first.task), instance))


def _follow(actions: Sequence[str], first: Step, instance: Instance) -> Waiting[Seen]:
    seen = [(yield from with_rules(first, instance))]
    for action in actions:
        if not seen[-1].done:
            seen.append((yield from instance.call("step", action)))
    return seen


def _compare(scripts: Sequence[_Script], replays: Sequence[Seen], advice: str) -> None:
    for script, seen in zip(scripts, replays, strict=True):
        for turn, steps in enumerate(zip(script.seen, seen, strict=False)):
            before, after = (asdict(plain(replace(step, info={}))) for step in steps)
            for name in (name for name in before if before[name] != after[name]):
                place = f"after {script.actions[turn - 1]!r:.40} on turn {turn}" if turn else "at the start"
                change = f"{name} was {before[name]!r:.80}, and then {after[name]!r:.80}"
                raise _Fault(f"{advice}: with seed {script.task.seed}, {place}, {change}")
