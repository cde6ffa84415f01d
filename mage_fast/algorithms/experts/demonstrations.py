"""An expert's trajectories, as the rows that a trial would have left had the model played them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeAlias

from mage_fast.algorithms.experts.messages import Conversation
from mage_fast.base import ranks
from mage_fast.base.errors import UsageError
from mage_fast.base.seeds import derive_seed
from mage_fast.base.waiting import Wait, Waiting
from mage_fast.envs.host.failures import EnvFailure, FailureLog, Watch
from mage_fast.envs.host.instances import Instance
from mage_fast.envs.host.tasks import training_tasks
from mage_fast.records import Asking, Reply, Request, Row, StopReason, Task, Trial
from mage_fast.rollout import prompts
from mage_fast.rollout.asking import Answer
from mage_fast.rollout.context import Context
from mage_fast.rollout.schedule import Player, Schedule
from mage_fast.rollout.written import written_choice, written_text
from mage_fast.settings.resolved import TaskSettings


@dataclass(frozen=True)
class Demonstration:
    task: Task
    steps: tuple[tuple[Request, Row], ...]  # what the expert was asked, and how it answered
    unusable_rows: int = 0  # left out of the steps: the environment refused them, or a limit cut them
    overflowed: bool = False


Expert: TypeAlias = Callable[[int], list[Demonstration]]  # an iteration's, less any that failed


def env_expert(schedule: Schedule, settings: TaskSettings, failures: FailureLog) -> Expert:
    """Plays the tasks that a run from rewards would train on."""
    env = schedule.env

    def play(tasks: Sequence[Task]) -> list[Demonstration | EnvFailure]:
        watch = Watch(failures)
        return env.run(watch.over(demonstrate(schedule.of(task), task), task) for task in tasks)

    def demonstrate(own: Schedule, task: Task) -> Waiting[Demonstration]:
        return own.env.using(partial(_demonstrate, own, task))

    def demonstrations(iteration: int) -> list[Demonstration]:
        tasks = training_tasks(env, settings.seed, iteration, settings.groups)
        return failures.survivors(ranks.share_out(tasks, play))

    return demonstrations


def file_expert(conversations: Sequence[Conversation], schedule: Schedule, settings: TaskSettings) -> Expert:
    """Goes through the file in a new order each time round."""
    for conversation in conversations:  # so that a line which does not fit is refused before the run starts
        _replay(conversation, schedule)
    size = len(conversations)

    @lru_cache(maxsize=1)
    def order(lap: int) -> list[Conversation]:
        return random.Random(derive_seed(settings.seed, "conversations", lap)).sample(conversations, size)

    def demonstrations(iteration: int) -> list[Demonstration]:
        numbers = range((iteration - 1) * settings.groups, iteration * settings.groups)
        return [_replay(order(number // size)[number % size], schedule) for number in numbers]

    return demonstrations


def _demonstrate(schedule: Schedule, task: Task, instance: Instance) -> Waiting[Demonstration]:
    chat, requests = schedule.chat, []

    def answer(request: Request) -> Waiting[Reply]:
        requests.append(request)
        text = yield from instance.call("expert_note" if request.is_reflection else "expert_action")
        if request.choices is None:
            tagged = prompts.tagged_remark if request.is_reflection else prompts.tagged_action
            return written_text(chat, request, tagged(text) if schedule.settings.actions == "text" else text)
        if reply := written_choice(request.choices, text):
            return reply
        raise EnvFailure(f"the environment's expert must choose a legal action, got {text!r:.80}")

    trial = yield from _answered(Player(schedule, instance, 0).play(task, 0), answer)
    steps = tuple(
        (request, replace(row, by_expert=True, penalty=0.0))
        for request, row in zip(requests, trial.rows, strict=True)
        if row.valid and row.stop_reason is StopReason.STOP
    )
    return Demonstration(task, steps, len(requests) - len(steps), trial.episodes[-1].overflowed)


def _answered(trial: Asking[Trial], answer: Callable[[Request], Waiting[Reply]]) -> Waiting[Trial]:
    """Plays the trial without an engine: the expert is part of its environment, and may be in its worker."""
    reply = None
    while True:
        try:
            asked = trial.send(reply)
        except StopIteration as end:
            return end.value
        reply = (yield asked) if isinstance(asked, Wait) else (yield from answer(asked))


def _replay(conversation: Conversation, schedule: Schedule) -> Demonstration:
    """A file lists no legal actions, so its replies are free text whatever the action mode."""
    chat, settings = schedule.chat, schedule.settings
    system = conversation.system or schedule.prompts.system
    context, steps = Context.opening(chat, conversation.exchanges[0][0], system), []
    for number, (shown, text) in enumerate(conversation.exchanges):
        opener = next((opener for opener in chat.thinking.openers if opener in text), None)
        if chat.skips_thinking and opener:
            raise UsageError(f"{conversation.place}: reply {number + 1} has {opener}: use --thinking")
        context = context.add(shown) if number else context
        prompt, ids = context.prompt(), chat.whole_reply(text)
        room = settings.max_context_tokens - len(prompt)
        if len(ids) > room:
            raise UsageError(
                f"{conversation.place}: reply {number + 1} ends at token {len(prompt) + len(ids)}, "
                f"beyond --max-context-tokens {settings.max_context_tokens}"
            )
        action = chat.thinking.last_tagged(text, "action")
        answer = Answer(prompt, Reply(ids, (0.0,) * len(ids), None, complete=True), text, StopReason.STOP)
        row = answer.as_row(kind="play", episode=0, anchor="", action=action, valid=True, by_expert=True)
        steps.append((Request(prompt, 0, number, min(room, settings.max_reply_tokens)), row))
        if action is not None and not settings.keep_reasoning:
            context = context.after_written(prompts.tagged_action(action))
        elif settings.keep_reasoning and chat.thinking.last_marker(text):  # which a template may drop
            context = context.after_sampled(ids)
        else:
            context = context.after_written(text, ids, may_think=True)
    return Demonstration(Task(0, "train"), tuple(steps))
