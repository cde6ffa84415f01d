"""Trains an agent to do better in the later episodes of a task. With no arguments: tiny on Kuhn poker."""

from collections.abc import Sequence
from pathlib import Path

from mage_fast.errors import run_command
from mage_fast.experts.messages import read_conversations
from mage_fast.runs.folder import check_unused
from mage_fast.settings.config import ENV_EXPERT, SETTINGS, flag
from mage_fast.settings.conflicts import unused_settings
from mage_fast.settings.defaults import resolve_env
from mage_fast.settings.files import ConfigFile, read_config_file
from mage_fast.settings.flags import FlagParser
from mage_fast.settings.layers import layer_training
from mage_fast.settings.presets import PRESETS, preset_named


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("python -m mage_fast.train [PRESET] [flags]", __doc__)
    parser.add_argument("preset", nargs="?", default="tiny-kuhn", metavar="PRESET", help=", ".join(PRESETS))
    parser.add_argument("--config", metavar="FILE", help="YAML, or a run's config.json; flags override it")
    parser.add_settings(SETTINGS)
    flags, others = parser.read(argv)
    file = read_config_file(Path(others["config"])) if "config" in others else ConfigFile({})
    config, defaulted = layer_training(preset_named(others["preset"]), file, flags)
    check_unused(config.out)
    config, env = resolve_env(config)
    conversations = [] if config.expert == ENV_EXPERT else read_conversations(Path(config.expert))

    # Imported late: torch and transformers take seconds, and a wrong flag should not wait for them.
    from mage_fast.algorithms.choosing import choose_algorithm
    from mage_fast.runs.agent import load_agent
    from mage_fast.runs.display import Display
    from mage_fast.runs.training import train

    display = Display()
    for name in sorted(flags.keys() & unused_settings(config)):
        display.warn_once(f"{flag(name)} has no effect on this run of --algo {config.algo}")
    texts = (text for conversation in conversations for text in conversation.texts())
    agent = load_agent(config, env, display.warn_once, texts)
    train(agent, choose_algorithm(agent, conversations), display, defaulted)


if __name__ == "__main__":
    run_command(main)
