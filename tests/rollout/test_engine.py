"""The trial schedule against an engine that is not our sampler."""

import time
from contextlib import closing

import pytest

from mage_fast.envs.host.failures import FailureLog
from mage_fast.envs.host.loading import load_env
from mage_fast.model.tiny import tiny_tokenizer
from mage_fast.records import Reply, Request, Sampling, Task
from mage_fast.rollout.engine import run_trials
from mage_fast.rollout.formats import chat_format
from mage_fast.rollout.groups import Rollout
from mage_fast.rollout.memory import memory_named
from mage_fast.rollout.schedule import Schedule
from mage_fast.rollout.written import written_text
from mage_fast.settings.resolved import RolloutSettings
from resolving import part


class Endpoint:
    """Answers the newest open request in each step, as a server may answer in any order."""

    def __init__(self, answer):
        self._answer, self.open, self.live, self.most_live = answer, {}, set(), 0

    def submit(self, trial, request):
        assert trial not in self.open
        self.open[trial] = request
        self.live.add(trial)
        self.most_live = max(self.most_live, len(self.live))

    def step(self, sampling):
        trial, request = self.open.popitem()
        return {trial: self._answer(request)}

    def release(self, trial):
        self.live.discard(trial)


class Batching(Endpoint):
    """Answers only when it has a batch of the given size, or has waited in vain."""

    def __init__(self, answer, size):
        super().__init__(answer)
        self._size, self._deadline, self.batches = size, time.monotonic() + 30, []

    def step(self, sampling):
        if len(self.open) < self._size and time.monotonic() < self._deadline:
            time.sleep(0.001)
            return {}
        batch, self.open = self.open, {}
        self.batches.append(len(batch))
        return {trial: self._answer(request) for trial, request in batch.items()}


def echo(request):
    return Reply(request.prompt, (), None, True)


def counting(number, turns):
    heard = []
    for turn in range(turns):
        heard += (yield Request((number, turn), 0, turn, 1)).ids
    return heard


def test_each_trial_gets_its_own_replies_and_the_results_are_in_order():
    engine, ended = Endpoint(echo), []
    trials = (counting(number, turns) for number, turns in enumerate([2, 0, 1, 3]))
    results = run_trials(engine, trials, Sampling(), lambda: ended.append(1), at_once=2)
    assert results == [[0, 0, 0, 1], [], [2, 0], [3, 0, 3, 1, 3, 2]]
    assert (len(ended), engine.most_live, engine.live) == (4, 2, set())


def test_trials_that_are_given_up_are_released():
    engine = Endpoint(lambda request: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_trials(engine, [counting(0, 1), counting(1, 1)], Sampling())
    assert (engine.most_live, engine.live) == (2, set())


def play(env, new_engine, groups, size, warn=print):
    tokenizer = tiny_tokenizer([])
    limits = {"max_turns": 2, "max_reply_tokens": 99, "max_context_tokens": 9999}
    settings = part(RolloutSettings, actions="text", prompt_format="plain", **limits)
    chat = chat_format(tokenizer, [tokenizer.eos_token_id], settings)
    engine = new_engine(
        lambda request: written_text(chat, request, "<action>go</action><remark>On.</remark>")
    )
    rollout = Rollout(Schedule(env, chat, memory_named("both"), settings), engine, FailureLog(warn))
    with closing(env):
        return rollout.play([[Task(group, "train")] * size for group in range(groups)], 1, Sampling()), engine


@pytest.mark.parametrize(
    ("thread_safe", "workers", "batch"), [(True, 0, 64), (True, 1, 64), (True, 3, 64), (False, 2, 2)]
)
def test_workers_cap_the_batch_only_if_they_cannot_be_shared_and_say_so(thread_safe, workers, batch):
    env, warnings = load_env("unsafe_envs:Sleepy", {"seconds": 0, "thread_safe": thread_safe}, workers), []
    trials, engine = play(env, lambda answer: Batching(answer, batch), 8, 8, warnings.append)
    assert set(engine.batches) == {batch}
    assert [[episode.success for episode in trial.episodes] for trial in trials] == [[True] * 3] * 64
    assert len(warnings) == (not thread_safe)
    assert all("2 of 64" in text and "--env-workers" in text and "thread_safe" in text for text in warnings)


@pytest.mark.parametrize("workers", [0, 2])
def test_whole_groups_are_played_with_no_model(workers):
    trials, _ = play(load_env("toy_envs:Echo", {}, workers), Endpoint, 2, 2)
    assert [trial.group for trial in trials] == [0, 0, 1, 1]
    assert all([episode.reward for episode in trial.episodes] == [2, 2, 2] for trial in trials)
