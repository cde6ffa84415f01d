"""StepAgent's inspection: the agent answers at each of the expert's steps, and nothing is played."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, islice

from mage_fast.algorithms.experts.demonstrations import Demonstration
from mage_fast.base import ranks
from mage_fast.base.seeds import derive_seed
from mage_fast.records import Asking, Episode, Request, Row, Sampling, StopReason, Trial
from mage_fast.rollout.asking import Answer
from mage_fast.rollout.engine import run_trials
from mage_fast.rollout.groups import Rollout
from mage_fast.rollout.parsing import Thinking
from mage_fast.rollout.schedule import Schedule


def inspect(
    rollout: Rollout,
    demonstrations: Sequence[Demonstration],
    samples: int,
    sampling: Sampling,
    iteration: int,
    on_answer: Callable[[], None],
) -> list[Trial]:
    """For each group the expert's trial, then `samples` trials of the agent's answers to the same prompts.

    A row's anchor is the number of its step. Its action is what is compared with the expert's.
    """
    schedule, seed = rollout.schedule, rollout.schedule.settings.seed

    def answer_groups(numbers: Sequence[int]) -> list[list[Row]]:
        # Each answer is a generator of its own, so all decode together on the prefixes that they share.
        questions = (
            _answer(schedule, replace(request, trial_seed=derive_seed(seed, iteration, group, n)), row)
            for group in numbers
            for n in range(samples)
            for request, row in demonstrations[group].steps
        )
        rows = iter(run_trials(rollout.engine, questions, sampling, on_answer))
        return [list(islice(rows, samples * len(demonstrations[group].steps))) for group in numbers]

    def length(group: int) -> int:
        return sum(len(row.reply_ids) for _, row in demonstrations[group].steps)

    answers = chain.from_iterable(ranks.share_out(range(len(demonstrations)), answer_groups, length))
    trials = []
    for group, demonstration in enumerate(demonstrations):
        shown = [
            replace(row, action=_decision(row, row.reply, schedule.chat.thinking))
            for _, row in demonstration.steps
        ]
        for rows in [shown, *([next(answers) for _ in shown] for _ in range(samples))]:
            numbered = tuple(replace(row, anchor=f"step {number}") for number, row in enumerate(rows))
            overflowed = demonstration.overflowed and rows is shown
            episode = Episode(numbered, sum(row.reward for row in rows), False, False, overflowed)
            trials.append(Trial(group, demonstration.task, (episode,)))
    return trials


def _answer(schedule: Schedule, request: Request, expert: Row) -> Asking[Row]:
    reply = yield request
    text = schedule.chat.text_of(reply.ids)
    action: str | None
    if request.choices is None:
        action = _decision(expert, schedule.chat.reply_prefix + text, schedule.chat.thinking)
    else:
        text = action = request.choices.actions[reply.ids]
    cut_by = (
        StopReason.CONTEXT if request.max_tokens < schedule.settings.max_reply_tokens else StopReason.LENGTH
    )
    stop_reason = StopReason.STOP if reply.complete else cut_by
    answer = Answer(expert.prompt_ids, reply, text, stop_reason)
    return answer.as_row(
        kind=expert.kind, episode=expert.episode, anchor="", action=action, valid=bool(action)
    )


def _decision(expert: Row, text: str, thinking: Thinking) -> str | None:
    """What a reply comes to: the text in the tags that the expert used, or else all that follows thinking."""
    if expert.allowed_ids is not None:
        return text
    for tag in ("action", "remark"):
        if thinking.last_tagged(expert.reply, tag) is not None:
            return thinking.last_tagged(text, tag)
    return None if thinking.last_marker(text) in thinking.openers else thinking.spoken(text)[-1].strip()
