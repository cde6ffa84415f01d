"""Puts a preset, a config file and the flags on top of each other."""

from typing import Any

from mage_fast.settings.config import ENV_EXPERT, IMITATION_ALGOS, META_ALGOS, SETTINGS, Config
from mage_fast.settings.files import ConfigFile

_LEADING = (
    "model",
    "env",
    "env_option",
    "algo",
    "expert",
    "actions",
    "lora_rank",
)  # most defaults follow these
_FOLLOWING = {name for name, setting in SETTINGS.items() if setting.default is None} - {"out"}


def layer_settings(*layers: dict[str, Any]) -> Config:
    """Later layers win. Options add up, until a layer names another environment."""
    merged: dict[str, Any] = {"env": Config.env, "env_option": {}}
    for layer in layers:
        kept_options = merged["env_option"] if layer.get("env", merged["env"]) == merged["env"] else {}
        merged |= layer | {"env_option": kept_options | layer.get("env_option", {})}
    return Config(**merged)


def layer_training(
    preset: dict[str, Any], file: ConfigFile, flags: dict[str, Any]
) -> tuple[Config, frozenset[str]]:
    """Also returns the settings that nobody chose."""
    stored = file.settings
    if file.defaulted and any(name in flags and flags[name] != stored.get(name) for name in _LEADING):
        # Kept, the old run's defaults would make `--algo gigpo` play three episodes, and so be LaMer.
        stored = {name: value for name, value in stored.items() if name not in file.defaulted}
        if flags.get("algo", stored.get("algo")) != stored.get("algo"):
            stored = _suited_to(flags["algo"], stored)
    given = preset | stored | flags
    preset = _suited_to(given.get("algo", Config.algo), preset)
    if given.get("expert", ENV_EXPERT) != ENV_EXPERT and not {"env", "env_option"} & given.keys():
        preset |= {"actions": "text", "eval_trials": 0}  # a file has nothing to do with the default game
    config = layer_settings(preset, stored, flags)
    left_open = {name for name in _FOLLOWING if getattr(config, name) is None}
    return config, (file.defaulted & stored.keys() - flags.keys()) | left_open


def _suited_to(algo: str, layer: dict[str, Any]) -> dict[str, Any]:
    """Less what it set for meta-RL, or for learning from rewards, if `algo` does not do that."""
    unsuited = () if algo in META_ALGOS else ("memory", "episode_gamma")
    regularisers = ("kl_coef", "entropy_coef") if algo in IMITATION_ALGOS else ()
    return {name: value for name, value in layer.items() if name not in (*unsuited, *regularisers)}
