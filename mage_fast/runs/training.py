"""The training loop."""

import time
from dataclasses import asdict
from typing import Any

from mage_fast.credit.advantages import CreditedRow, assign_credit
from mage_fast.runs.agent import Agent
from mage_fast.runs.diagnosis import diagnose
from mage_fast.runs.display import Display
from mage_fast.runs.evaluation import evaluate
from mage_fast.runs.folder import RunFolder
from mage_fast.runs.summary import summarise
from mage_fast.sampler.requests import Sampling
from mage_fast.trials.records import Trial
from mage_fast.trials.tasks import training_tasks
from mage_fast.update.learner import Learner
from mage_fast.update.tree import count_distinct_tokens


def train(agent: Agent, display: Display) -> None:
    config, sampler, policy = agent.config, agent.sampler, agent.model.policy
    learner = Learner(policy, config)
    folder = RunFolder.create(config)
    display.introduce(agent, folder.path)

    with display.progress():
        for iteration in range(1, config.iterations + 1):
            started = time.perf_counter()
            tasks = training_tasks(agent.env, config.seed, iteration, config.groups)
            on_trial_end = display.phase(f"iteration {iteration}", config.groups * config.group_size)
            trials = agent.play(
                tasks, config.group_size, iteration, Sampling(config.temperature), on_trial_end
            )
            played, rollout_tokens = time.perf_counter(), sampler.computed_tokens

            sampler.release_memory()
            rows = assign_credit(trials, config, policy.kernels.group_normalise)
            stats = learner.update(rows, iteration)
            sampler.weights_changed()

            seconds = {"rollout_seconds": played - started, "update_seconds": time.perf_counter() - played}
            metrics = {"iteration": iteration, **asdict(stats), **seconds, "rollout_tokens": rollout_tokens}
            metrics |= _rollout_metrics(trials, rows, config.episodes)
            folder.record(metrics, trials, rows)
            display.iteration(metrics, config.iterations)
            for warning in diagnose(metrics, trials, rows, config, policy.kernels.dtype):
                display.warn_once(warning)

    folder.save_model(agent.model)
    if config.eval_trials:
        results = evaluate(agent, display)
        folder.save_evaluation(results)
        display.evaluation(results)
    display.say(f"Saved in {folder.path}")


def _rollout_metrics(trials: list[Trial], rows: list[CreditedRow], episodes: int) -> dict[str, Any]:
    sequences = [credited.row.prompt + credited.row.reply.ids for credited in rows]
    return {
        **summarise(trials, episodes),
        "flat_tokens": sum(map(len, sequences)),
        "unique_tokens": count_distinct_tokens(sequences),
    }
