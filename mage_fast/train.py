"""Trains an agent to do better in the later episodes of a task. With no arguments: tiny on Kuhn poker."""

from collections.abc import Sequence
from pathlib import Path

from mage_fast.envs.loading import load_env
from mage_fast.errors import run_command, unknown_name
from mage_fast.runs.folder import check_unused
from mage_fast.settings.config import SETTINGS
from mage_fast.settings.defaults import with_env_defaults
from mage_fast.settings.files import read_config_file
from mage_fast.settings.flags import FlagParser, layer_settings
from mage_fast.settings.presets import PRESETS


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("python -m mage_fast.train [PRESET] [flags]", __doc__)
    parser.add_argument("preset", nargs="?", default="tiny-kuhn", metavar="PRESET", help=", ".join(PRESETS))
    parser.add_argument("--config", metavar="FILE", help="YAML, or a run's config.json; flags override it")
    parser.add_settings(SETTINGS)
    flags, others = parser.read(argv)
    if others["preset"] not in PRESETS:
        raise unknown_name("preset", others["preset"], PRESETS)
    from_file = read_config_file(Path(others["config"])) if "config" in others else {}
    config = layer_settings(PRESETS[others["preset"]], from_file, flags)
    check_unused(config.out)
    env = load_env(config.env, config.env_option)
    config = with_env_defaults(config, env)

    # Imported late: torch and transformers take seconds, and a wrong flag should not wait for them.
    from mage_fast.runs.agent import load_agent
    from mage_fast.runs.display import Display
    from mage_fast.runs.training import train

    display = Display()
    train(load_agent(config, env, display.warn_once), display)


if __name__ == "__main__":
    run_command(main)
