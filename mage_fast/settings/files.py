"""Settings in files: a user's YAML, and a run's config.json."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mage_fast.base.errors import UsageError
from mage_fast.base.nesting import check_depth, parse_json, parse_yaml, unique_keys
from mage_fast.base.secrets import without_secrets
from mage_fast.settings.config import FORMAT, MAY_FOLLOW, Config, Given, read_setting
from mage_fast.settings.defaults import FOLLOWERS, Draft
from mage_fast.settings.options import as_stored
from mage_fast.settings.values import convert

MAX_CONFIG_BYTES = 2**20
# Settings that are newer than some stored runs, with the values that keep such a run as it was.
_BEFORE_THEY_EXISTED = {
    "advantage": "",
    "loss": "",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "revision": 1,
    "date": "",
    "max_memory_gb": 0.0,
    "export_precision": "fp32",
    "eval_every": 0,
    "reasoning_tokens": 0,
    "show_outcome": True,
    "prompts": {},
    "exploration": 0.0,
    "tree_baseline": False,
    "optimiser": "adamw",
    "prose_kl": 0.0,
    "league": 0,
    "league_every": 10,
    "opponent_model": [],
}


@dataclass(frozen=True)
class ConfigFile:
    settings: Given = field(default_factory=dict)
    defaulted: frozenset[str] = frozenset()  # those that a run filled in, and nobody has edited since
    followed: Given = field(default_factory=dict)  # the settings that those followed, as they were then
    is_stored: bool = False  # a run wrote it, perhaps someone else's
    predates: frozenset[str] = frozenset()  # the settings that did not exist when it did
    path: Path = Path()


def shown_settings(config: Config, stored_options: Given) -> dict[str, Any]:
    """Without secrets. `stored_options` are in the run's config.json already, and it would lose them."""
    options = as_stored(config.env_option)
    kept = {key: value for key, value in options.items() if stored_options.get(key) == value}
    return vars(config) | {"env_option": without_secrets(options) | kept}


def stored_settings(draft: Draft, out: Path) -> dict[str, Any]:
    """What a run's config.json says of its settings."""
    values = shown_settings(replace(draft.config, out=str(out), resume=False), draft.stored_options)
    return {
        "format": FORMAT,
        **values,
        "defaults": {name: value for name, value in values.items() if name in draft.defaulted},
        "defaults_follow": {name: values[name] for name in FOLLOWERS},
    }


def read_config_file(path: Path, is_in_a_run: bool = False) -> ConfigFile:
    if path.is_dir():
        raise UsageError(f"{path} is a folder: a run's settings are in {path / 'config.json'}")
    try:
        return replace(_settings_from(_parse(path), is_in_a_run), path=path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (UsageError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from error


def check_format(stored: int, newest: int, name: str) -> None:
    if stored > newest:
        raise UsageError(f"{name} has format {stored}, and this mage_fast reads up to {newest}: upgrade it")


def _parse(path: Path) -> object:
    """Both parsers tell the encoding from the bytes."""
    with open(path, "rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise ValueError(f"a config file can have at most {MAX_CONFIG_BYTES:,} bytes")
    is_json = path.suffix.lower() == ".json"
    parsed = parse_json(content, object_pairs_hook=unique_keys) if is_json else parse_yaml(content)
    check_depth(parsed)
    return parsed


def _settings_from(content: object, is_in_a_run: bool) -> ConfigFile:
    if not isinstance(content, dict):
        raise UsageError("expected settings as `name: value`")
    content = unique_keys([(key.replace("-", "_"), value) for key, value in content.items()])
    check_format(convert(content.pop("format", FORMAT), int, "format"), FORMAT, "it")
    is_stored = content.pop("versions", None) is not None
    filled = {name: old for name, old in _BEFORE_THEY_EXISTED.items() if is_stored and name not in content}
    content |= filled
    # Or someone else's run could name a file of the user's, and so put it into a report.
    if (is_stored or is_in_a_run) and not isinstance(content.get("prompts", {}), dict):
        raise UsageError("a run's `prompts` are the texts themselves: to name a file, use --prompts")
    defaults, followed = (_run_record(content, key) for key in ("defaults", "defaults_follow"))
    settings = {name: read_setting(name, value) for name, value in content.items()}
    then = settings | defaults | followed if defaults else {}
    return ConfigFile(
        settings,
        frozenset(name for name in MAY_FOLLOW & defaults.keys() if defaults[name] == settings.get(name)),
        {name: read_setting(name, then[name]) for name in FOLLOWERS if name in then},
        is_stored,
        frozenset(filled),
    )


def _run_record(content: dict[str, Any], key: str) -> dict[str, Any]:
    record = content.pop(key, {})
    if not isinstance(record, dict):
        raise UsageError(f"`{key}` is a run's record of the settings that it filled in: remove it")
    return record
