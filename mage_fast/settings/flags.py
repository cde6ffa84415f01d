"""The command line: one flag per setting."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import MISSING
from typing import Any, NoReturn, get_args, get_origin

from mage_fast.base.errors import UsageError, unknown_name
from mage_fast.settings.config import HOOKS, MEMORIES, SETTINGS, Given, flag, read_setting, type_of

_HOOK = "file.py:NAME"


class Once(argparse.Action):
    """For a file that a user may expect to add to an earlier one. Of other flags, the last one counts."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, name: str | None = None
    ) -> None:
        if getattr(namespace, self.dest, value) != value:
            raise UsageError(
                f"{name} is given twice, and takes one file: join {getattr(namespace, self.dest)} and {value}"
            )
        setattr(namespace, self.dest, value)


class FlagParser(argparse.ArgumentParser):
    """Returns only what the user gave, since the defaults depend on it."""

    def __init__(self, usage: str, description: str | None) -> None:
        super().__init__(
            usage=usage,
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # a later flag could make an abbreviation ambiguous
        )

    def add_settings(self, names: Iterable[str], **choices: Iterable[str]) -> None:
        """`choices` are the names that other folders define, for the help."""
        forms = {"memory": (*MEMORIES, _HOOK), **dict.fromkeys(HOOKS, (_HOOK,)), **choices}
        for name in names:
            kind, default = type_of(name), SETTINGS[name].default
            text = SETTINGS[name].metadata["help"] + (
                "" if default in (None, "", MISSING) else f" [{default}]"
            )
            if kind is bool:
                self.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
            elif name == "prompts":
                self.add_argument(flag(name), action=Once, metavar="FILE", help=text)
            elif name == "opponent_model":
                self.add_argument(flag(name), action="append", metavar="MODEL", help=text)
            elif get_origin(kind) is dict:
                self.add_argument(flag(name), action="append", metavar="KEY=VALUE", help=text)
            else:
                shown = "|".join(forms.get(name, get_args(kind))) or ("TEXT" if kind is str else "N")
                action = Once if name == "expert" else "store"
                self.add_argument(flag(name), action=action, metavar=shown, help=text)

    def read(self, argv: Sequence[str] | None) -> tuple[Given, dict[str, Any]]:
        """Returns the settings, and the other arguments."""
        namespace, leftover = self.parse_known_args(argv)
        if leftover and leftover[0].startswith("-"):
            flags = [option for action in self._actions for option in action.option_strings]
            raise unknown_name("flag", leftover[0].partition("=")[0], flags)
        if leftover:
            raise UsageError(f"unexpected argument {leftover[0]!r}")
        given = vars(namespace)
        settings = {name: read_setting(name, value) for name, value in given.items() if name in SETTINGS}
        return settings, {name: value for name, value in given.items() if name not in SETTINGS}

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)
