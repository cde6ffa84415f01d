"""What `--dry-run` prints: YAML that `--config` takes, with the memory estimate in comments."""

from dataclasses import asdict

import yaml

from mage_fast import ranks
from mage_fast.envs.loading import EnvSpec
from mage_fast.model.device import choose_device, choose_dtype
from mage_fast.model.loading import weightless_policy
from mage_fast.runs.agent import prepare_chat
from mage_fast.runs.estimate import memory_estimate
from mage_fast.settings.config import Config


def describe_run(config: Config, env: EnvSpec, more_text: list[str]) -> str:
    device = choose_device(config.device, config.backend)
    config, source, _ = prepare_chat(config, env, more_text)
    needs = memory_estimate(weightless_policy(source), config, device, choose_dtype(config.precision, device))
    settings = {name: value for name, value in asdict(config).items() if value is not None}
    place = f"on {device}" if ranks.count() == 1 else f"on {device.type}, for each of {ranks.count()} ranks"
    lines = [
        f"#   {purpose:<26}{size:8.2f}" for purpose, size in (needs | {"total": sum(needs.values())}).items()
    ]
    return "\n".join(
        [
            yaml.safe_dump(settings, sort_keys=False),
            f"# Estimated GiB {place}:",
            *lines,
        ]
    )
