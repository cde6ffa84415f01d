"""Trains an agent to do better in the later episodes of a task. With no arguments: tiny on Kuhn poker."""

from collections.abc import Sequence
from pathlib import Path

from mage_fast.algorithms.registry import METHODS
from mage_fast.base import ranks
from mage_fast.base.errors import run_command
from mage_fast.base.terminal import say
from mage_fast.base.user_code import Hook, users_files
from mage_fast.envs.host.finding import ENV_NAMES
from mage_fast.run.plan import Plan, plan_training
from mage_fast.settings.config import SETTINGS
from mage_fast.settings.files import ConfigFile, read_config_file
from mage_fast.settings.flags import FlagParser, Once
from mage_fast.settings.presets import PRESETS, preset_named
from mage_fast.store.claiming import check_available
from mage_fast.store.folder import CONFIG_FILE, holds_a_run, read_stored_config


@users_files()
def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("python -m mage_fast.train [PRESET] [flags]", __doc__)
    parser.add_argument("preset", nargs="?", default="tiny-kuhn", metavar="PRESET", help=", ".join(PRESETS))
    parser.add_argument(
        "--config", action=Once, metavar="FILE", help="YAML, or a run's config.json; flags override it"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the settings and a memory estimate")
    parser.add_settings(SETTINGS, algo=METHODS, env=ENV_NAMES)
    flags, others = parser.read(argv)
    file = _read_config(Path(others["config"])) if "config" in others else ConfigFile()
    plan = plan_training(preset_named(others["preset"]), file, flags)
    if "dry_run" not in others:
        train_plan(plan)
    elif ranks.leads():
        from mage_fast.run.dry_run import describe_run

        say(describe_run(plan))


def train_plan(plan: Plan, on_iteration: Hook | None = None) -> Path:
    check_available(plan.draft.config.out, plan.resumes, plan.draft.config.eval_every > 0)
    # Imported late: torch and transformers take seconds, and a wrong setting should not wait for them.
    from mage_fast.run.launch import run_training

    return run_training(plan, on_iteration)


def _read_config(path: Path) -> ConfigFile:
    if path.name != CONFIG_FILE or not holds_a_run(str(path.parent)):
        return read_config_file(path)
    file = read_stored_config(path.parent)
    file.settings["out"] = str(path.parent)  # a copied run's config still names the original
    return file


if __name__ == "__main__":
    run_command(main)
