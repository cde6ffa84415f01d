"""Evaluates a run's model under the run's settings, or any model under the defaults."""

from collections.abc import Sequence
from pathlib import Path

from mage_fast.errors import run_command
from mage_fast.runs.folder import EVAL_FILE
from mage_fast.runs.launch import EVALUATION_SETTINGS, evaluate_source
from mage_fast.settings.flags import FlagParser


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("python -m mage_fast.evaluate RUN_OR_MODEL [flags]", __doc__)
    parser.add_argument("source", metavar="RUN_OR_MODEL", help="a run folder, or what --model takes")
    parser.add_argument("--out", dest="folder", type=Path, metavar="DIR", help=f"where to write {EVAL_FILE}")
    parser.add_argument("--temperature", dest="eval_temperature", metavar="N", help="as --eval-temperature")
    parser.add_argument("--episodes", dest="eval_episodes", metavar="N", help="as --eval-episodes")
    parser.add_settings(EVALUATION_SETTINGS)
    flags, others = parser.read(argv)
    evaluate_source(others["source"], flags, others.get("folder"))


if __name__ == "__main__":
    run_command(main)
