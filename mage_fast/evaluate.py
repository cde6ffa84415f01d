"""Evaluates a run's model under the run's settings, or any model under the defaults."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mage_fast.errors import UsageError, run_command
from mage_fast.runs.folder import CONFIG_FILE, EVAL_FILE, MODEL_FOLDER, make_folder, write_json
from mage_fast.settings.defaults import resolve_env
from mage_fast.settings.files import read_config_file
from mage_fast.settings.flags import FlagParser
from mage_fast.settings.layers import layer_settings

_TASK_SETTINGS = (
    *("env", "env_option", "memory", "actions", "prompt_format", "thinking", "keep_reasoning"),
    *("stop_on_success", "max_turns", "max_reply_tokens", "max_context_tokens", "seed"),
    *("eval_trials", "eval_episodes", "eval_temperature", "eval_top_p", "eval_top_k"),
)
# Not taken from a run, which may come from another machine.
_MACHINE_SETTINGS = ("backend", "device", "precision", "cuda_graphs", "kv_cache_gb")


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("python -m mage_fast.evaluate RUN_OR_MODEL [flags]", __doc__)
    parser.add_argument("source", metavar="RUN_OR_MODEL", help="a run folder, or what --model takes")
    parser.add_argument("--out", dest="folder", metavar="DIR", help=f"where to write {EVAL_FILE}")
    parser.add_argument("--temperature", dest="eval_temperature", metavar="N", help="as --eval-temperature")
    parser.add_argument("--episodes", dest="eval_episodes", metavar="N", help="as --eval-episodes")
    parser.add_settings(_TASK_SETTINGS + _MACHINE_SETTINGS)
    flags, others = parser.read(argv)
    if flags.get("eval_trials") == 0:
        raise UsageError("--eval-trials must be at least 1 here")
    config = layer_settings(_stored_settings(others["source"], flags), flags)
    out = Path(others["folder"]) if "folder" in others else None
    if out is not None and (out / EVAL_FILE).exists():
        raise UsageError(f"{out / EVAL_FILE} already exists: name another --out")
    config, env = resolve_env(replace(config, episodes=config.eval_episodes))

    # Imported late: torch and transformers take seconds, and a wrong flag should not wait for them.
    from mage_fast.runs.agent import load_agent
    from mage_fast.runs.display import Display
    from mage_fast.runs.evaluation import evaluate

    display = Display()
    agent = load_agent(config, env, display.warn_once)
    if out is not None:
        make_folder(out)
    display.introduce(agent, out)
    results = evaluate(agent, display)
    display.evaluation(results)
    if out is not None:
        write_json(out / EVAL_FILE, results)


def _stored_settings(source: str, flags: dict[str, Any]) -> dict[str, Any]:
    run = Path(source)
    # A model's folder has a config.json too, but neither of these.
    if not (run / MODEL_FOLDER).is_dir() and not (run / "metrics.jsonl").is_file():
        return {"model": source}
    if not (run / MODEL_FOLDER).is_dir():
        raise UsageError(f"run {run} has no {MODEL_FOLDER}/ folder: it did not finish")
    stored, defaulted = read_config_file(run / CONFIG_FILE)
    kept = {name: stored[name] for name in _TASK_SETTINGS if name in stored}
    if not kept.get("eval_trials"):
        kept.pop("eval_trials", None)
    if flags.get("env", kept.get("env")) != kept.get("env") or "max_turns" in defaulted:
        kept.pop("max_turns", None)  # another environment, mode or option brings its own
    return kept | {"model": str(run / MODEL_FOLDER)}


if __name__ == "__main__":
    run_command(main)
