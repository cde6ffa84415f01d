"""An expert's trajectories, as the rows that a trial would have left had the model played them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

from mage_fast import ranks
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
from mage_fast.trials.play import play_trial
from mage_fast.trials.records import Row
from mage_fast.trials.tasks import training_tasks
from mage_fast.trials.written import answer_all, written_choice, written_text


@dataclass(frozen=True)
class Demonstration:
    task: Task
    steps: tuple[tuple[Request, Row], ...]  # what the expert was asked, and how it answered
    unusable_rows: int = 0  # left out of the steps: the environment refused them, or a limit cut them
    overflowed: bool = False


Expert: TypeAlias = Callable[[int], list[Demonstration]]  # an iteration's, one for each group


def env_expert(env: EnvSpec, chat: ChatFormat, config: Config) -> Expert:
    """Plays the tasks that a run from rewards would train on."""

    def demonstrations(iteration: int) -> list[Demonstration]:
        tasks = training_tasks(env, config.seed, iteration, config.groups)
        return ranks.share_out(tasks, lambda own: [_demonstrate(env, chat, config, task) for task in own])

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


def _demonstrate(env: EnvSpec, chat: ChatFormat, config: Config, task: Task) -> Demonstration:
    game: Any = env.make()
    requests = []

    def answer(request: Request) -> Reply:
        requests.append(request)
        text = game.expert_note() if request.is_reflection else game.expert_action()
        if not isinstance(text, str):
            raise UsageError(f"the environment's expert must answer with a string, got {text!r:.80}")
        if request.choices is None:
            tagged = wording.tagged_remark if request.is_reflection else wording.tagged_action
            return written_text(chat, request, tagged(text) if config.actions == "text" else text)
        if reply := written_choice(chat, request.choices, text):
            return reply
        raise UsageError(f"the environment's expert chose {text!r:.80}, which is not a legal action")

    trial = answer_all(play_trial(replace(env, make=lambda: game), chat, config, task, 0, 0), answer)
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
