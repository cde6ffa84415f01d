"""Plays one trial by hand, showing each prompt as the model would get it. No weights are loaded."""

import io
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from mage_fast.envs.loading import EnvSpec
from mage_fast.errors import run_command
from mage_fast.settings.config import Config
from mage_fast.settings.defaults import resolve_env
from mage_fast.settings.flags import FlagParser
from mage_fast.settings.layers import layer_settings
from mage_fast.waiting import run_alone

if TYPE_CHECKING:
    from mage_fast.trials.records import Trial

_SETTINGS = (
    *("env", "env_option", "model", "memory", "actions", "prompt_format", "thinking", "keep_reasoning"),
    *("stop_on_success", "episodes", "max_turns", "max_reply_tokens", "max_context_tokens", "seed"),
    *("env_workers", "env_timeout"),
)
_ROOM_TO_TYPE = {"max_reply_tokens": 1024}  # `tiny` spells new words in bytes, and its own limit is 32


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("python -m mage_fast.play --env NAME [flags]", __doc__)
    parser.add_settings(_SETTINGS)
    config, env = resolve_env(layer_settings(_ROOM_TO_TYPE, parser.read(argv)[0]))
    with closing(env):
        _play(config, env)


def _play(config: Config, env: EnvSpec) -> None:
    # Imported late: torch and transformers take seconds, and a wrong flag should not wait for them.
    from mage_fast.runs.agent import prepare_chat
    from mage_fast.trials.person import Person
    from mage_fast.trials.play import play_trial
    from mage_fast.trials.tasks import training_tasks
    from mage_fast.trials.written import answered

    config, _, chat = prepare_chat(config, env)
    (task,) = training_tasks(env, config.seed, iteration=1, groups=1)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a stray byte is a wrong move, not a crash
    if env.caveat:
        print(env.caveat)
    print("The model's prompt follows; after each reply, only what is new. Ctrl-D stops.")
    try:
        person = Person(chat, config.actions)
        trial = run_alone(answered(play_trial(env, chat, config, task, 0, 0), person.answer))
    except EOFError:
        print("\nStopped before the trial's end.")
    else:
        _show_outcome(trial)


def _show_outcome(trial: "Trial") -> None:
    print()
    for number, episode in enumerate(trial.episodes, start=1):
        ending = ", won" if episode.success else ", out of context" if episode.overflowed else ""
        print(f"Episode {number}: reward {episode.reward:+g}{ending}")
    if trial.task.opponent is not None:
        print(f"The opponent was {trial.task.opponent}.")


if __name__ == "__main__":
    run_command(main)
