"""`--dry-run`: a run's settings, and its memory plan. No weights load, and its GPU need not be here."""

import re
from contextlib import closing
from functools import partial

import torch
import yaml

from mage_fast.base import ranks
from mage_fast.base.errors import UsageError
from mage_fast.base.terminal import say_aside
from mage_fast.memory.machine import machine_for
from mage_fast.memory.wording import summary, table
from mage_fast.model.device import choose_device, choose_dtype
from mage_fast.run.assembly import resolve, tiny_words
from mage_fast.run.fitting import DoesNotFit, fit_into_memory
from mage_fast.run.opponents import find_opponents
from mage_fast.run.plan import Plan
from mage_fast.run.process import own_settings
from mage_fast.settings.config import Config
from mage_fast.settings.files import shown_settings
from mage_kernels.self_check import Workload


@own_settings()
def describe_run(plan: Plan) -> str:
    """YAML that `--config` takes, with the reasons for its defaults and the memory plan in comments."""
    config = plan.draft.config
    workload, is_here = _planned_device(config)
    with closing(plan.env):
        settings, source, schedule = resolve(plan, say_aside)
        rivals = find_opponents(plan, schedule, partial(tiny_words, plan, _warn), _warn)
    machine = machine_for(workload.device, config.max_memory_gb, is_here)
    device, count = workload.device, ranks.count()
    place = f"on {device}" if count == 1 else f"on {device.type}, for each of {count} ranks"
    try:
        memory = fit_into_memory(plan, settings, source, workload, machine, _warn, rivals)
        lines = [*(f"memory: {line}" for line in summary(memory)), f"Estimated GiB {place}:", *table(memory)]
    except DoesNotFit as error:
        if config.max_memory_gb or device.type != "cpu":
            raise
        # Its settings are still of use, as it is most likely meant for another machine.
        lines = [f"memory: on this CPU, {error}", "To plan for a GPU, add --device cuda --max-memory-gb N"]
        _warn(". ".join(lines).removeprefix("memory: "))
    shown = shown_settings(plan.draft.config, {})
    values = {name: value for name, value in shown.items() if value not in (None, "")}
    comments = (f"# {line}" for line in (*plan.draft.explanation(), *lines))
    return "\n".join([yaml.safe_dump(values, sort_keys=False), *comments])


def _warn(text: str) -> None:
    say_aside(f"warning: {text}")


def _planned_device(config: Config) -> tuple[Workload, bool]:
    """And whether what it has free counts. A GPU that is not here is taken to have bf16."""
    if not re.fullmatch(r"cuda(:\d+)?", config.device) or torch.cuda.is_available():
        device = choose_device(config.device, config.backend)
        return Workload(device, choose_dtype(config.precision, device)), not config.max_memory_gb
    if not config.max_memory_gb:
        raise UsageError(f"--device {config.device} is not there: to plan for one, add its --max-memory-gb")
    return Workload(
        torch.device("cuda"), torch.float32 if config.precision == "fp32" else torch.bfloat16
    ), False
