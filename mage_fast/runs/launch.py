"""From settings to a finished run or evaluation, for the commands and for the Python interface alike.

torch and transformers are imported late: they take seconds, and a wrong setting should not wait for them.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mage_fast import ranks
from mage_fast.envs.loading import EnvSpec
from mage_fast.errors import UsageError
from mage_fast.experts.messages import read_conversations
from mage_fast.runs.claiming import check_available, open_run
from mage_fast.runs.folder import (
    CONFIG_FILE,
    EVAL_FILE,
    METRICS_FILE,
    MODEL_FOLDER,
    has_begun,
    holds_a_run,
    model_iteration,
)
from mage_fast.runs.writing import make_folder, write_json
from mage_fast.settings.config import ENV_EXPERT, Config, flag
from mage_fast.settings.conflicts import unused_settings
from mage_fast.settings.defaults import resolve_env
from mage_fast.settings.files import ConfigFile, read_config_file
from mage_fast.settings.layers import layer_settings, layer_training
from mage_fast.settings.resuming import MAY_CHANGE, resumed_settings

if TYPE_CHECKING:
    from mage_fast.runs.agent import Agent
    from mage_fast.runs.display import Display

_TASK_SETTINGS = (
    *("env", "env_option", "env_workers", "env_timeout"),
    *("memory", "actions", "prompt_format", "thinking", "keep_reasoning"),
    *("stop_on_success", "max_turns", "max_reply_tokens", "max_context_tokens", "seed"),
    *("eval_trials", "eval_episodes", "eval_temperature", "eval_top_p", "eval_top_k"),
)
# The others are not taken from a run, which may come from another machine.
EVALUATION_SETTINGS = (*_TASK_SETTINGS, "backend", "device", "precision", "cuda_graphs", "kv_cache_gb")


class PlannedRun:
    """Has checked all that can be without the model."""

    def __init__(
        self, preset: dict[str, Any], file: ConfigFile, flags: dict[str, Any], implied: Collection[str] = ()
    ) -> None:
        """`implied` are settings whose plain defaults a resumed run must also agree with."""
        config, self._defaulted = layer_training(preset, file, flags)
        if config.resume and config.out is None:
            raise UsageError("--resume needs the run's folder as --out")
        self._resumes = config.resume and holds_a_run(config.out)
        if self._resumes:
            earlier = read_config_file(Path(config.out, CONFIG_FILE))
            named = {*file.settings, *flags} | ({*preset, *implied} - MAY_CHANGE)
            try:
                config, self._defaulted = resumed_settings(earlier, config, named)
            except UsageError:
                # For a run that failed at once, other settings may be the remedy.
                if has_begun(Path(config.out)):
                    raise
        self._config, self._env = resolve_env(config)
        self._unused = sorted(flags.keys() & unused_settings(self._config))
        self._times_nothing = "env_timeout" in flags and not self._config.env_workers
        self._conversations = [] if config.expert == ENV_EXPERT else read_conversations(Path(config.expert))
        self._texts = [text for conversation in self._conversations for text in conversation.texts()]

    def describe(self) -> str:
        from mage_fast.runs.dry_run import describe_run

        with closing(self._env):
            return describe_run(self._config, self._env, self._texts)

    def train(self) -> Path:
        check_available(self._config.out, self._resumes)

        from mage_fast.algorithms.choosing import choose_algorithm
        from mage_fast.runs.training import train

        with _started(self._config, self._env, self._texts) as (agent, display):
            for name in self._unused:
                display.warn_once(f"{flag(name)} has no effect on this run of --algo {self._config.algo}")
            if self._times_nothing:
                display.warn_once("--env-timeout has no effect without --env-workers")
            algorithm = choose_algorithm(agent, self._conversations)
            with open_run(agent.config, self._defaulted, self._resumes) as folder:
                train(agent, algorithm, folder, display)
        return folder.path


def evaluate_source(source: str, flags: dict[str, Any], out: Path | None) -> dict[str, Any]:
    """`source` is a run's folder, or what --model takes."""
    if flags.get("eval_trials") == 0:
        raise UsageError("--eval-trials must be at least 1 here")
    config = layer_settings(_stored_settings(source, flags), flags)
    if out is not None and (out / EVAL_FILE).exists():
        raise UsageError(f"{out / EVAL_FILE} already exists: name another --out")
    config, env = resolve_env(replace(config, episodes=config.eval_episodes))

    from mage_fast.runs.evaluation import evaluate

    with _started(config, env) as (agent, display):
        if out is not None:
            ranks.from_leader(partial(make_folder, out))
        display.introduce(agent, out)
        saved = model_iteration(Path(source))
        if saved is not None and saved != read_config_file(Path(source, CONFIG_FILE)).settings["iterations"]:
            display.warn_once(
                f"this model is from iteration {saved}: the run was extended, and has not ended"
            )
        results = evaluate(agent, display)
        display.evaluation(results)
        if out is not None:
            ranks.from_leader(partial(write_json, out / EVAL_FILE, results))
    return results


@contextmanager
def _started(config: Config, env: EnvSpec, texts: Sequence[str] = ()) -> Iterator[tuple["Agent", "Display"]]:
    from mage_fast.runs.agent import load_agent
    from mage_fast.runs.display import Display

    display = Display()
    with closing(env):
        agent = load_agent(config, env, display.warn_of_own, texts)
        with ranks.joined(agent.model.policy.device):
            yield agent, display


def _stored_settings(source: str, flags: dict[str, Any]) -> dict[str, Any]:
    run = Path(source)
    # A model's folder has a config.json too, but neither of these.
    if not (run / MODEL_FOLDER).is_dir() and not (run / METRICS_FILE).is_file():
        return {"model": source}
    if not (run / MODEL_FOLDER).is_dir():
        raise UsageError(f"run {run} has no {MODEL_FOLDER}/ folder: it did not finish")
    stored, defaulted = read_config_file(run / CONFIG_FILE)
    kept = {name: stored[name] for name in _TASK_SETTINGS if name in stored}
    if not kept.get("eval_trials"):
        kept.pop("eval_trials", None)
    # Another environment, mode or option brings its own.
    for name in ("max_turns", "env_workers", "env_timeout"):
        if flags.get("env", kept.get("env")) != kept.get("env") or name in defaulted:
            kept.pop(name, None)
    return kept | {"model": str(run / MODEL_FOLDER)}
