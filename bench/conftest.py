import json
from pathlib import Path

import pytest
import torch

from bench.race import run_race
from bench.results import LATEST, describe_run, table
from bench.setting import Setting
from mage_fast.run.process import freed_memory_kept, own_settings

RACES, NOTES = {}, []


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="the stated models, as in the published figures")
    parser.addoption("--smoke", action="store_true", help="once each at a toy size, to see that they run")
    parser.addoption("--layers", type=int, metavar="N", help="of the default, shallow model")
    parser.addoption("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="as a run's")
    parser.addoption("--ours-only", action="store_true", help="no rivals, as for profiling")
    parser.addoption("--rounds", type=int, metavar="N", help="of every benchmark, in place of its own number")
    parser.addoption("--results", type=Path, default=LATEST, metavar="FILE", help="where the JSON goes")


def pytest_configure(config):
    if sum(bool(config.getoption(name)) for name in ("full", "smoke", "layers")) > 1:
        raise pytest.UsageError("--full, --smoke and --layers each choose the model: give one of them")
    for name in ("layers", "rounds"):
        if (number := config.getoption(name)) is not None and number < 1:
            raise pytest.UsageError(f"--{name} must be at least 1, got {number}")


def chosen_setting(config):
    size = "full" if config.getoption("full") else "smoke" if config.getoption("smoke") else "quick"
    return Setting.here(size, config.getoption("layers"), config.getoption("precision"))


@pytest.fixture(scope="session")
def setting(pytestconfig):
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each of a rival's lengths
    chosen = chosen_setting(pytestconfig)
    with own_settings(), freed_memory_kept(chosen.device):  # as in a run, and for the rivals too
        yield chosen


@pytest.fixture
def race(benchmark, setting, pytestconfig):
    def run(name, contenders, work, rounds=9):
        benchmark.group = name.partition(":")[0]
        if pytestconfig.getoption("ours_only"):
            contenders = contenders[:1]
        RACES[name] = run_race(
            benchmark, setting, contenders, work, pytestconfig.getoption("rounds") or rounds
        )
        benchmark.extra_info.update(RACES[name])
        return RACES[name]["contenders"]

    return run


@pytest.fixture
def note():
    """For a figure that is no time."""
    return NOTES.append


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if NOTES:
        terminalreporter.section("memory and counts")
        terminalreporter.write_line("\n".join(NOTES))
    if RACES:
        results, path = describe_run(chosen_setting(config)) | {"races": RACES}, config.getoption("results")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")
        terminalreporter.section("beside the rivals")
        terminalreporter.write_line(f"{table(results)}\n\nSaved in {path}")
