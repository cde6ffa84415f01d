"""The training loop."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from mage_fast import ranks
from mage_fast.algorithms.protocol import Algorithm
from mage_fast.credit.advantages import CreditedRow
from mage_fast.errors import Stopped, UsageError
from mage_fast.reporting.page import write_report
from mage_fast.runs.agent import Agent
from mage_fast.runs.checkpoints import Checkpoints
from mage_fast.runs.diagnosis import diagnose
from mage_fast.runs.display import Display
from mage_fast.runs.evaluation import evaluate
from mage_fast.runs.folder import REPORT_FILE, RunFolder, model_iteration
from mage_fast.runs.inputs import run_inputs
from mage_fast.runs.sinks import Sinks
from mage_fast.settings.config import ENV_EXPERT
from mage_fast.stopping import signals_held
from mage_fast.trials.records import Trial
from mage_fast.update.tree import count_distinct_tokens


@torch.enable_grad()
def train(agent: Agent, algorithm: Algorithm, folder: RunFolder, display: Display) -> None:
    config = agent.config
    display.introduce(agent, folder.path)
    checkpoints = Checkpoints(folder, algorithm.state, run_inputs(agent), display.warn_once)
    if done := checkpoints.restore(config.iterations):
        agent.sampler.weights_changed()
        display.say(f"Resumed  after iteration {done}")
    ranks.from_leader(partial(folder.describe, agent.model.tokenizer))

    with Sinks(folder.path, config, done + 1, display.warn_once) as sinks, signals_held():
        with display.progress(done), _old_objects_unscanned():
            for iteration in range(done + 1, config.iterations + 1):
                started, failed_before = time.perf_counter(), agent.failures.count
                try:
                    trials = algorithm.collect(iteration, partial(display.phase, f"iteration {iteration}"))
                except (Exception, Stopped):  # the weights are still those of the last iteration
                    _save_and_stop(iteration - 1, checkpoints, folder, display)
                    raise
                metrics, rows = _learn(agent, algorithm, trials, iteration, time.perf_counter() - started)
                metrics["failed_trials"] = agent.failures.count - failed_before
                if agent.env.caveat and config.expert == ENV_EXPERT:
                    metrics["caveat"] = agent.env.caveat

                ranks.from_leader(partial(folder.record, metrics, trials, rows))
                sinks.log(metrics)
                display.iteration(metrics, config.iterations)
                for warning in diagnose(metrics, trials, rows, config, agent.model.policy.kernels.dtype):
                    display.warn_once(warning)
                if config.save_every and iteration % config.save_every == 0:
                    checkpoints.save(iteration)

        checkpoints.save(config.iterations)
        _finish(agent, folder, display, is_new=done < config.iterations)


@contextmanager
def _old_objects_unscanned() -> Iterator[None]:
    """Trials make Python collect garbage often, and each full pass would visit all of torch's objects."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _learn(
    agent: Agent, algorithm: Algorithm, trials: Sequence[Trial], iteration: int, rollout_seconds: float
) -> tuple[dict[str, Any], list[CreditedRow]]:
    started, rollout_tokens = time.perf_counter(), sum(ranks.gather(agent.sampler.computed_tokens))
    agent.sampler.release_memory()
    rows, stats, findings = algorithm.learn(trials, iteration)
    agent.sampler.weights_changed()

    seconds = {"rollout_seconds": rollout_seconds, "update_seconds": time.perf_counter() - started}
    sequences = [credited.row.prompt + credited.row.reply.ids for credited in rows]
    tokens = {"flat_tokens": sum(map(len, sequences)), "unique_tokens": count_distinct_tokens(sequences)}
    metrics = {"iteration": iteration, **asdict(stats), **seconds, "rollout_tokens": rollout_tokens}
    return metrics | findings | tokens, rows


def _save_and_stop(iteration: int, checkpoints: Checkpoints, folder: RunFolder, display: Display) -> None:
    if iteration:
        checkpoints.save(iteration)
        _report(folder, display)
    if checkpoints.newest:
        display.say(f"Iteration {checkpoints.newest} is saved. To go on, add --resume --out {folder.path}")


def _finish(agent: Agent, folder: RunFolder, display: Display, is_new: bool) -> None:
    if is_new or ranks.from_leader(partial(model_iteration, folder.path)) != agent.config.iterations:
        ranks.from_leader(partial(folder.save_model, agent.model))
    try:
        ranks.stop_if_asked()
        if agent.config.eval_trials:
            results = evaluate(agent, display)
            ranks.from_leader(partial(folder.save_evaluation, results))
            display.evaluation(results)
    finally:
        _report(folder, display)
        display.say(f"Saved in {folder.path}: open {folder.path / REPORT_FILE}")


def _report(folder: RunFolder, display: Display) -> None:
    """The report command can make it later, so a failure must not hide how the run ended."""
    try:
        ranks.from_leader(partial(write_report, [folder.path], folder.path / REPORT_FILE))
    except UsageError as error:
        display.warn_once(str(error))
