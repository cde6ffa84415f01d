"""The training loop."""

import time
from dataclasses import asdict
from functools import partial

from mage_fast.algorithms.protocol import Algorithm
from mage_fast.credit.advantages import CreditedRow
from mage_fast.runs.agent import Agent
from mage_fast.runs.diagnosis import diagnose
from mage_fast.runs.display import Display
from mage_fast.runs.evaluation import evaluate
from mage_fast.runs.folder import RunFolder
from mage_fast.update.tree import count_distinct_tokens


def train(agent: Agent, algorithm: Algorithm, display: Display, defaulted: frozenset[str]) -> None:
    config, sampler = agent.config, agent.sampler
    folder = RunFolder.create(config, defaulted)
    display.introduce(agent, folder.path)

    with display.progress():
        for iteration in range(1, config.iterations + 1):
            started = time.perf_counter()
            trials = algorithm.collect(iteration, partial(display.phase, f"iteration {iteration}"))
            played, rollout_tokens = time.perf_counter(), sampler.computed_tokens

            sampler.release_memory()
            rows, stats, findings = algorithm.learn(trials, iteration)
            sampler.weights_changed()

            seconds = {"rollout_seconds": played - started, "update_seconds": time.perf_counter() - played}
            metrics = {"iteration": iteration, **asdict(stats), **seconds, "rollout_tokens": rollout_tokens}
            metrics |= findings | _token_counts(rows)
            folder.record(metrics, trials, rows)
            display.iteration(metrics, config.iterations)
            for warning in diagnose(metrics, trials, rows, config, agent.model.policy.kernels.dtype):
                display.warn_once(warning)

    folder.save_model(agent.model)
    if config.eval_trials:
        results = evaluate(agent, display)
        folder.save_evaluation(results)
        display.evaluation(results)
    display.say(f"Saved in {folder.path}")


def _token_counts(rows: list[CreditedRow]) -> dict[str, int]:
    sequences = [credited.row.prompt + credited.row.reply.ids for credited in rows]
    return {"flat_tokens": sum(map(len, sequences)), "unique_tokens": count_distinct_tokens(sequences)}
