"""An expert's trajectories, as the rows that a trial would have left had the model played them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeAlias

from mage_fast import ranks
from mage_fast.envs.failures import EnvFailure, FailureLog, or_failure
from mage_fast.envs.instances import Instance
from mage_fast.envs.loading import EnvSpec, Task
from mage_fast.errors import UsageError
from mage_fast.experts.messages import Conversation
from mage_fast.sampler.requests import Reply, Request, StopReason
from mage_fast.seeds import derive_seed
from mage_fast.settings.config import Config
from mage_fast.trials import wording
from mage_fast.trials.chat import ChatFormat
from mage_fast.trials.context import Context
from mage_fast.trials.parsing import THINK_OPEN, last_tagged
from mage_fast.trials.play import Player
from mage_fast.trials.records import Row
from mage_fast.trials.tasks import training_tasks
from mage_fast.trials.written import answered, written_choice, written_text
from mage_fast.waiting import Waiting


@dataclass(frozen=True)
class Demonstration:
    task: Task
    steps: tuple[tuple[Request, Row], ...]  # what the expert was asked, and how it answered
    unusable_rows: int = 0  # left out of the steps: the environment refused them, or a limit cut them
    overflowed: bool = False


Expert: TypeAlias = Callable[[int], list[Demonstration]]  # an iteration's, less any that failed


def env_expert(env: EnvSpec, chat: ChatFormat, config: Config, failures: FailureLog) -> Expert:
    """Plays the tasks that a run from rewards would train on."""

    def play(tasks: Sequence[Task]) -> list[Demonstration | EnvFailure]:
        return env.run(
            or_failure(env.using(partial(_demonstrate, env, chat, config, task))) for task in tasks
        )

    def demonstrations(iteration: int) -> list[Demonstration]:
        tasks = training_tasks(env, config.seed, iteration, config.groups)
        return failures.survivors(ranks.share_out(tasks, play))

    return demonstrations


def file_expert(conversations: Sequence[Conversation], chat: ChatFormat, config: Config) -> Expert:
    """Goes through the file in a new order each time round."""
    for conversation in conversations:  # so that a line which does not fit is refused before the run starts
        _replay(conversation, chat, config)
    size = len(conversations)

    @lru_cache(maxsize=1)
    def order(lap: int) -> list[Conversation]:
        return random.Random(derive_seed(config.seed, "conversations", lap)).sample(conversations, size)

    def demonstrations(iteration: int) -> list[Demonstration]:
        numbers = range((iteration - 1) * config.groups, iteration * config.groups)
        return [_replay(order(number // size)[number % size], chat, config) for number in numbers]

    return demonstrations


def _demonstrate(
    env: EnvSpec, chat: ChatFormat, config: Config, task: Task, instance: Instance
) -> Waiting[Demonstration]:
    requests = []

    def answer(request: Request) -> Waiting[Reply]:
        requests.append(request)
        text = yield from instance.call("expert_note" if request.is_reflection else "expert_action")
        if request.choices is None:
            tagged = wording.tagged_remark if request.is_reflection else wording.tagged_action
            return written_text(chat, request, tagged(text) if config.actions == "text" else text)
        if reply := written_choice(chat, request.choices, text):
            return reply
        raise EnvFailure(f"the environment's expert must choose a legal action, got {text!r:.80}")

    trial = yield from answered(Player(env, instance, chat, config, 0).play(task, 0), answer)
    steps = tuple(
        (request, replace(row, by_expert=True))
        for request, row in zip(requests, trial.rows, strict=True)
        if row.valid and row.reply.complete
    )
    return Demonstration(task, steps, len(requests) - len(steps), trial.episodes[-1].overflowed)


def _replay(conversation: Conversation, chat: ChatFormat, config: Config) -> Demonstration:
    """A file lists no legal actions, so its replies are free text whatever the action mode."""
    context, steps = _opening(conversation, chat), []
    for number, (shown, text) in enumerate(conversation.exchanges):
        if chat.skips_thinking and THINK_OPEN in text:
            raise UsageError(f"{conversation.place}: reply {number + 1} has {THINK_OPEN}: use --thinking")
        context = context.add(shown) if number else context
        prompt, ids = context.prompt(), chat.whole_reply(text)
        room = config.max_context_tokens - len(prompt)
        if len(ids) > room:
            raise UsageError(
                f"{conversation.place}: reply {number + 1} ends at token {len(prompt) + len(ids)}, "
                f"beyond --max-context-tokens {config.max_context_tokens}"
            )
        reply, action = Reply(ids, (0.0,) * len(ids), None, complete=True), last_tagged(text, "action")
        row = Row("play", 0, "", prompt, reply, text, action, StopReason.STOP, valid=True, by_expert=True)
        steps.append((Request(prompt, 0, number, min(room, config.max_reply_tokens)), row))
        if action is None or config.keep_reasoning:
            context = context.after_sampled(ids)
        else:
            context = context.after_written(wording.tagged_action(action))
    return Demonstration(Task(0, "train"), tuple(steps))


def _opening(conversation: Conversation, chat: ChatFormat) -> Context:
    system, (shown, _) = conversation.system, conversation.exchanges[0]
    if not system:
        return Context.opening(chat, shown)
    if chat.around_system is None:
        return Context.opening(chat, f"{system}\n\n{shown}")
    before, after = chat.around_system
    return Context.opening(replace(chat, opening=before + chat.codec.encode(system) + after), shown)
