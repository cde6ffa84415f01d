"""From an environment's name and options to the call that makes one."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from mage_fast.errors import UsageError, first_line, unknown_name
from mage_fast.settings.values import convert

BUILT_IN = {
    "kuhn": "mage_fast.envs.kuhn:KuhnPoker",
    "tictactoe": "mage_fast.envs.tictactoe:TicTacToe",
    "sokoban": "mage_fast.envs.sokoban:Sokoban",
    "minesweeper": "mage_fast.envs.minesweeper:MineSweeper",
    "webshop": "mage_fast.envs.webshop.env:WebShop",
    "alfworld": "mage_fast.envs.alfworld.env:AlfWorld",
    "scienceworld": "mage_fast.envs.scienceworld.env:ScienceWorld",
}
# What follows the prefix is the adapter's first argument.
ADAPTERS = {
    "openspiel": "mage_fast.envs.openspiel:OpenSpiel",
    "gem": "mage_fast.envs.gym:Gem",
    "gym": "mage_fast.envs.gym:Gym",
}
OTHER_FORMS = ("openspiel:GAME", "gem:ID", "gym:module:Class", "module:Class", "file.py:Class")
# Users' files as a run first read them, which its workers are sent too: an edit must not reach some trials.
pinned_files: dict[Path, bytes] = {}


def env_factory(name: str, options: Mapping[str, object]) -> Callable[[], Any]:
    prefix, _, rest = name.partition(":")
    if prefix in ADAPTERS and rest:
        env_class = partial(find_class(ADAPTERS[prefix]), rest)
    else:
        env_class = find_class(BUILT_IN.get(name, name))
    return partial(env_class, **typed_options(env_class, options))


def find_class(name: str) -> Any:
    """Reads `module:Class` or `file.py:Class`."""
    source, _, class_name = name.rpartition(":")
    if not source:
        raise unknown_name("environment", name, [*BUILT_IN, *OTHER_FORMS])
    is_file = source.endswith(".py")
    if is_file and (path := Path(source).resolve()) not in pinned_files:
        try:
            pinned_files[path] = path.read_bytes()
        except OSError as error:
            problem = (
                f"cannot read {source}: {error.strerror}" if path.is_file() else f"there is no file {source}"
            )
            raise UsageError(f"environment {name}: {problem}") from error
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"environment {name}: {source} is neither a module's name nor a .py file")
    try:
        names = _run_file(path, pinned_files[path]) if is_file else vars(importlib.import_module(source))
    except (ImportError, SyntaxError) as error:
        raise UsageError(f"cannot import environment {name}: {first_line(error)}") from error
    if not callable(names.get(class_name)):
        raise UsageError(f"environment {name}: {source} has no class {class_name!r}")
    return names[class_name]


@lru_cache(maxsize=8)
def _run_file(path: Path, content: bytes) -> dict[str, Any]:
    if str(path.parent) not in sys.path:  # for the files beside it; last, so that they hide no library
        sys.path.append(str(path.parent))
    module = ModuleType(f"mage_fast_env_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module  # dataclasses look their module up
    exec(compile(content, path, "exec", dont_inherit=True), vars(module))
    return vars(module)


def typed_options(env_class: Any, options: Mapping[str, object]) -> dict[str, object]:
    """Gives each option the type of its parameter's annotation, or else of its default."""
    parameters = inspect.signature(env_class).parameters
    scalars = {kind.__name__: kind for kind in (bool, int, float, str)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    typed = dict(options)
    for key, value in options.items():
        if key not in parameters:
            if takes_any:
                continue
            raise unknown_name("environment option", key, parameters)
        annotation = parameters[key].annotation
        written = annotation.__name__ if annotation in scalars.values() else str(annotation)
        kind = scalars.get(written.removesuffix(" | None"), type(parameters[key].default))
        if kind in scalars.values():
            typed[key] = convert(value, kind, f"environment option {key}")
    return typed
