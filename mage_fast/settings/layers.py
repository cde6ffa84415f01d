"""Puts a preset, a config file and the flags on top of each other."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mage_fast.base.secrets import without_secrets
from mage_fast.settings.config import ENV_EXPERT, MEMORIES, REVISION, Config, Given
from mage_fast.settings.defaults import FOLLOWERS, Draft, plays_once
from mage_fast.settings.facts import MethodFacts
from mage_fast.settings.files import ConfigFile
from mage_fast.settings.options import as_stored

_FOR_AN_EXPERTS_FILE = {"actions": "text", "eval_trials": 0}  # it has nothing to do with the default game


def layer_settings(*layers: Given) -> Config:
    """Later layers win. Options add up, until a layer names another environment."""
    merged: Given = {"env": Config.env, "env_option": {}}
    for layer in layers:
        kept_options = merged["env_option"] if layer.get("env", merged["env"]) == merged["env"] else {}
        merged |= layer | {"env_option": kept_options | layer.get("env_option", {})}
    return Config(**merged)


def layer_training(
    preset: Given, file: ConfigFile, flags: Given, method_named: Callable[[str], MethodFacts]
) -> Draft:
    outdated = _outdated_defaults(file, flags)
    stored = {name: value for name, value in file.settings.items() if name not in outdated}
    given = preset | stored | flags
    algo = given.get("algo", Config.algo)
    preset = _suited_to(method_named(algo), preset)
    if file.defaulted and algo != stored.get("algo", algo):  # a run's config holds its preset's values too
        stored = _suited_to(method_named(algo), stored)
    has_only_a_file = (
        given.get("expert", ENV_EXPERT) != ENV_EXPERT and not {"env", "env_option"} & given.keys()
    )
    for_file = _FOR_AN_EXPERTS_FILE if has_only_a_file else {}

    config = layer_settings(dict.fromkeys({*outdated, "log_trials"}), preset, for_file, stored, flags)
    config = replace(config, prompts=preset.get("prompts", {}) | config.prompts)
    reasons = {name: "for an expert's file with no --env" for name in for_file if name not in stored | flags}
    if config.kl_coef != given.get("kl_coef", config.kl_coef):  # the other unsuited values are chosen later
        reasons["kl_coef"] = f"for --algo {algo}"
    is_single = plays_once(config) and (method_named(algo).across_episodes or config.eval_episodes == 1)
    if is_single and config.memory not in (None, "none"):
        config, reasons["memory"] = replace(config, memory="none"), "with one episode"
    return Draft(config, set(file.defaulted & stored.keys() - flags.keys()), reasons)


def _outdated_defaults(file: ConfigFile, flags: Given) -> set[str]:
    """A stored run's defaults that followed a setting which a flag, or an edit of its file, has changed.

    Kept, they would make `--algo gigpo` play three episodes, and so be LaMer.
    """
    now = layer_settings(file.settings, flags)
    changed = [
        name for name, was in file.followed.items() if not agrees(getattr(now, name), was, now.revision)
    ]
    changed += {"entropy_coef"} & flags.keys() & file.defaulted  # to give it at all turns --exploration off
    outdated = {each for name in changed for each in FOLLOWERS[name] or file.defaulted} & file.defaulted
    if not now.lora_rank and all(FOLLOWERS[name] for name in changed):  # only its rate follows the optimiser
        outdated -= {"lr"}
    if "entropy_coef" in outdated:  # an earlier release's had no followers, and today's needs them
        outdated |= file.predates & (FOLLOWERS["entropy_coef"] or set())
    return outdated


def agrees(given: Any, stored: Any, revision: int = REVISION) -> bool:
    """Whether a value says nothing that the stored one does not."""
    if not isinstance(given, dict):
        return given == stored
    texts = {key: str(value) for key, value in given.items()}  # as revision 1 stored a program's own objects
    given, stored = (without_secrets(as_stored(each)) for each in (given, stored))
    return all(
        key in stored and (texts[key] == stored[key] or _is_same_option(value, stored[key], revision))
        for key, value in given.items()
    )


def _is_same_option(given: object, stored: object, revision: int) -> bool:
    """An option is a string from a flag, and typed from a file."""
    with suppress(ValueError, TypeError):
        if float(given) == float(stored) and float in (type(given), type(stored)):  # type: ignore[arg-type]
            return True
    readings = [given, _as_revision_1_read(given)] if revision == 1 else [given]
    return str(stored).lower() in (str(each).lower() for each in readings)


def _as_revision_1_read(value: Any) -> Any:
    """It took YAML's `no` for false, and changed the dashes in every key."""
    if isinstance(value, dict):
        return {key.replace("-", "_"): _as_revision_1_read(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_revision_1_read, value))
    return {"yes": True, "on": True, "no": False, "off": False}.get(str(value).lower(), value)


def _suited_to(method: MethodFacts, layer: Given) -> Given:
    """Less what it set for meta-RL, or for learning from rewards, if the method does not do that."""
    for_rewards = {"kl_coef", "entropy_coef", "exploration", "tree_baseline", "prose_kl"}
    unsuited = for_rewards | {"league", "opponent_model"} if method.imitates else set()
    if not method.across_episodes:
        unsuited |= {"episode_gamma", "memory"} if layer.get("memory") in MEMORIES else {"episode_gamma"}
    return {name: value for name, value in layer.items() if name not in unsuited}
