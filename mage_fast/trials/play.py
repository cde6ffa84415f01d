"""The trial schedule: play, reflect, play. It asks for each reply by yielding to the sampler."""

from dataclasses import replace
from typing import Literal, NamedTuple

from mage_fast.envs.failures import EnvFailure
from mage_fast.envs.instances import Instance
from mage_fast.envs.loading import EnvSpec, Task
from mage_fast.envs.protocol import Step
from mage_fast.errors import UsageError
from mage_fast.sampler.requests import Asking, Reply, Request, StopReason
from mage_fast.settings.config import Config
from mage_fast.tokens import Tokens
from mage_fast.trials import wording
from mage_fast.trials.chat import ChatFormat
from mage_fast.trials.context import Context
from mage_fast.trials.parsing import MAX_REMARK_CHARACTERS, last_tagged
from mage_fast.trials.records import REFLECTION_ANCHOR, Episode, Row, Trial

# What evaluation keeps from the model, to measure what it is worth. Without memory, every episode is
# prompted as the first one: `--memory none` would word it in a way that the model was not trained on.
Withheld = Literal["memory", "notes"] | None


class _Answer(NamedTuple):
    prompt: Tokens
    reply: Reply
    text: str
    stop_reason: StopReason


def play_trial(
    env: EnvSpec,
    chat: ChatFormat,
    config: Config,
    task: Task,
    group: int,
    seed: int,
    withheld: Withheld = None,
) -> Asking[Trial]:
    """Raises `EnvFailure` if its environment fails."""
    return env.using(lambda instance: Player(env, instance, chat, config, seed).play(task, group, withheld))


class Player:
    def __init__(self, env: EnvSpec, instance: Instance, chat: ChatFormat, config: Config, seed: int) -> None:
        self._env, self._timeout_reward = instance, env.timeout_reward
        self._chat, self._config, self._seed = chat, config, seed
        self._rows_asked = 0

    def play(self, task: Task, group: int, withheld: Withheld = None) -> Asking[Trial]:
        episodes = yield from self._play_episodes(task, withheld)
        return Trial(group, task, tuple(_blame_overflow(episodes) if episodes[-1].overflowed else episodes))

    def _play_episodes(self, task: Task, withheld: Withheld) -> Asking[list[Episode]]:
        config = self._config
        step = yield from task.start(self._env)
        rules = yield from self._env.call("rules")
        memory = self._introduction(rules).add(step.task, new_paragraph=True)  # where the next episode starts
        episodes: list[Episode] = []
        rows: list[Row] = []
        remembered = "none" if withheld == "memory" else config.memory
        for number in range(config.episodes):
            heading = wording.heading(0 if remembered == "none" else number)
            start = memory.add("" if config.memory == "none" else heading, new_paragraph=True)
            episode, transcript = yield from self._play_episode(number, start, step, rows)
            episodes.append(episode)
            if (
                episode.overflowed
                or number + 1 == config.episodes
                or (episode.success and config.stop_on_success)
            ):
                break

            if remembered in ("history", "both"):
                memory = transcript
            elif remembered == "reflection":
                memory = start.add(wording.outcome(episode.reward, episode.success))
            rows = []
            if config.reflects and withheld is None:
                remark = yield from self._reflect(number + 1, transcript, rows)
                if remark is None:
                    return [*episodes, self._cut_short(rows, overflowed=True)]
                memory = memory.add(wording.note(remark))
            step = yield from self._env.call("restart")
        return episodes

    def _introduction(self, rules: str) -> Context:
        config = self._config
        context = Context.opening(self._chat, rules)
        context = context.add("" if config.memory == "none" else wording.ROUNDS)
        if config.actions == "text":
            return context.add(wording.REPLY_IN_TAGS)
        return context if self._chat.is_plain else context.add(wording.REPLY_WITH_MOVE)

    def _play_episode(
        self, number: int, context: Context, step: Step, rows: list[Row]
    ) -> Asking[tuple[Episode, Context]]:
        """Adds the episode's turns to `rows`. Returns it, and its transcript up to the outcome."""
        if step.done:
            raise EnvFailure("the environment ended an episode before its first turn")
        context = context.add(step.text, new_paragraph=self._config.memory == "none")
        for _ in range(self._config.max_turns):
            asked = yield from self._ask_for_action(context.add(step.hint), step)
            if asked is None:
                return self._cut_short(rows, overflowed=True), context
            answer, action = asked
            anchor = step.text if step.anchor is None else str(step.anchor)
            if action is None:  # the turn is used, and the state stays
                step = replace(step, text=wording.NO_ACTION_FOUND, reward=0.0, valid=False, anchor=anchor)
            else:
                step = yield from self._env.call("step", action)
            prompt, reply, text, stop_reason = answer
            valid, reward = bool(step.valid), float(step.reward)
            rows.append(Row("play", number, anchor, prompt, reply, text, action, stop_reason, valid, reward))
            if stop_reason is StopReason.CONTEXT:
                return self._cut_short(rows, overflowed=True), context

            if self._config.actions == "choice" or self._config.keep_reasoning:
                context = context.after_sampled(reply.ids).add(step.text)
            elif action is None:  # not put in the model's mouth: it would go on to repeat it
                context = context.add(wording.NO_ACTION).add(step.text)
            else:
                context = context.after_written(wording.tagged_action(action)).add(step.text)
            if step.done:
                episode = Episode(
                    tuple(rows), sum(row.reward for row in rows), bool(step.success), True, False
                )
                break
        else:
            episode = self._cut_short(rows, overflowed=False, success=bool(step.success))
            context = context.add(wording.OUT_OF_TURNS)
        return episode, context.add(wording.outcome(episode.reward, episode.success))

    def _cut_short(self, rows: list[Row], overflowed: bool, success: bool = False) -> Episode:
        reward = sum(row.reward for row in rows) + self._timeout_reward
        if rows and rows[-1].kind == "play":
            rows[-1] = replace(rows[-1], reward=rows[-1].reward + self._timeout_reward)
        return Episode(tuple(rows), reward, success, finished=False, overflowed=overflowed)

    def _ask_for_action(self, context: Context, step: Step) -> Asking[tuple[_Answer, str | None] | None]:
        """None if the context has no room for a reply."""
        if self._config.actions == "text":
            answer = yield from self._ask_for_text(context)
            if answer is None:
                return None
            return answer, None if answer.stop_reason is StopReason.CONTEXT else self._tagged(
                answer, "action"
            )
        if not step.legal_actions:
            raise UsageError(
                f"--actions choice needs legal actions, and there are none after {step.text!r:.80}"
            )
        choices, action_of = self._chat.choices(tuple(step.legal_actions))
        prompt = context.prompt()
        if len(prompt) + choices.longest > self._config.max_context_tokens:
            return None
        reply = yield Request(prompt, self._seed, self._next_row(), choices.longest, choices)
        return _Answer(prompt, reply, action_of[reply.ids], StopReason.STOP), action_of[reply.ids]

    def _ask_for_text(self, context: Context, is_reflection: bool = False) -> Asking[_Answer | None]:
        prompt, limit = context.prompt(), self._config.max_reply_tokens
        room = self._config.max_context_tokens - len(prompt)
        if room <= 0:
            return None
        reply = yield Request(prompt, self._seed, self._next_row(), min(room, limit), None, is_reflection)
        cut_by = StopReason.CONTEXT if room < limit else StopReason.LENGTH
        text = self._chat.codec.decode(self._chat.without_stop(reply.ids))
        return _Answer(prompt, reply, text, StopReason.STOP if reply.complete else cut_by)

    def _reflect(self, number: int, transcript: Context, rows: list[Row]) -> Asking[str | None]:
        """Adds the reflection to `rows`. Returns what is remembered, or None if the context ran out."""
        mode = self._config.actions
        context = transcript.add(wording.REFLECT[mode], new_paragraph=True)
        answer = yield from self._ask_for_text(context, is_reflection=True)
        if answer is None:
            return None
        remark = answer.text.strip() if mode == "choice" else self._tagged(answer, "remark")
        prompt, reply, text, stop_reason = answer
        rows.append(
            Row(
                "reflect",
                number,
                REFLECTION_ANCHOR,
                prompt,
                reply,
                text,
                None,
                stop_reason,
                remark is not None,
            )
        )
        return None if stop_reason is StopReason.CONTEXT else (remark or "")[:MAX_REMARK_CHARACTERS]

    def _tagged(self, answer: _Answer, tag: str) -> str | None:
        return last_tagged(self._chat.reply_prefix + answer.text, tag)

    def _next_row(self) -> int:
        self._rows_asked += 1
        return self._rows_asked - 1


def _blame_overflow(episodes: list[Episode]) -> list[Episode]:
    """Makes the trial's last row invalid. It may be in the episode before the one that overflowed."""
    for number, episode in reversed(list(enumerate(episodes))):
        if episode.rows:
            rows = (*episode.rows[:-1], replace(episode.rows[-1], valid=False))
            return [*episodes[:number], replace(episode, rows=rows), *episodes[number + 1 :]]
    return episodes
