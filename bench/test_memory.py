"""Memory against its budgets: traced for GPUs, and measured on this CPU. Only the figures are of interest."""

import re
import shlex
import sys
from itertools import product
from pathlib import Path

import pytest

from bench.measure import peak_resident_size
from bench.setting import SMOL
from bench.trace import QWEN3, save_shape, trace
from mage_fast.memory.machine import GIB
from mage_fast.memory.planner import total
from mage_fast.settings.presets import PRESETS

ROOT = Path(__file__).parent.parent
USABLE_GIB = {24: 22, 80: 74, 141: 132}  # of a card that is sold as so many GB
LORA = "--lora-rank 16 --max-context-tokens 12288"
CARDS = {"0.6B": 24, "4B": 80, "8B": 141}
CASES = list(product(QWEN3, (0, 16), (0.0, 0.1), (1, 8)))
SMOKE_CASES = [("0.6B", 16, 0.0, 8), ("4B", 0, 0.1, 1), ("8B", 0, 0.0, 8)]
LONG_PAGES = (
    f"--env {ROOT}/bench/long_pages.py:LongPages --episodes 1 --groups 1 --group-size 2 --iterations 2 "
    "--max-context-tokens 4096 --max-reply-tokens 16 --eval-trials 2 --device cpu"
)
_traces = {}


@pytest.fixture
def traced(benchmark, note, tmp_path):
    pytest.importorskip("triton")

    def run(size, command, card, ranks=1):
        def work():
            words = [*command.split(), "--model", str(save_shape(size, tmp_path / "model"))]
            return _traces.get(key) or trace(words, USABLE_GIB[card], ranks, tmp_path / "run")

        key = size, command, card, ranks
        is_new, _traces[key] = key not in _traces, benchmark.pedantic(work)
        found = _traces[key]
        plan, on_card = found.plan, found.plan.machine.holding(found.peak("card"))
        if is_new:
            note(
                f"traced Qwen3-{size} on {ranks} x {card} GB, {command}: "
                f"tensors {found.peak('card') / GIB:.1f} GiB, host {found.peak('host') / GIB:.1f}, "
                f"cache {plan.pages - 1:,}; estimated / traced "
                + ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios(found).items())
            )
        assert on_card <= USABLE_GIB[card] * GIB
        return found

    return run


def ratios(found):
    plan = found.plan
    on_card = {name: total(plan.phases()[name]) / found.peaks[name]["card"] for name in ("rollout", "update")}
    return on_card | {"host": total(plan.job.host(plan.offload)) / found.peak("host")}


def gpu_commands():
    """Those in the manual that train a paper's model: (command, card in GB, ranks)."""
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]):
        for line in page.read_text().splitlines():
            match = re.fullmatch(r"\s*(.*) -m mage_fast\.train (\S+)(.*?)(#.*)?", line)
            is_large = match and "Qwen" in PRESETS.get(match[2], {}).get("model", "")
            if is_large and "--model" not in line and "--dry-run" not in line:
                card = re.search(r"(\d+) GB.*traced, not run", match[4] or "")
                ranks = re.search(r"--nproc-per-node (\d+)", match[1])
                flags = re.sub(r"--(out|env-option) \S+|--resume", "", match[3]).split()
                if PRESETS[match[2]]["env"] != "kuhn":  # which stands in for one that needs data
                    flags += ["--env", "kuhn"]
                yield " ".join([match[2], *flags]), card and int(card[1]), int(ranks[1]) if ranks else 1


def test_all_weights_train_on_one_80_gb_card(traced):
    found = traced("4B", "mage-kuhn", 80)
    assert (found.plan.job.context, found.plan.job.has_kl) == (32768, True)
    assert found.plan.pages > 300_000
    assert found.peak("host") <= 52 * GIB


def test_adapters_train_on_one_24_gb_card(traced):
    assert traced("4B", f"mage-kuhn {LORA}", 24).peak("host") <= 16 * GIB


@pytest.mark.parametrize(("command", "card", "ranks"), list(gpu_commands()))
def test_each_gpu_command_of_the_manual_fits_its_card(command, card, ranks, traced):
    assert card, "its comment must name a card, and say `traced, not run`"
    traced("4B", command, card, ranks)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_estimate_is_within_a_tenth_of_the_trace(case, traced, setting):
    if setting.size == "smoke" and case not in SMOKE_CASES:
        pytest.skip("not in a smoke run")
    size, lora_rank, kl_coef, ranks = case
    command = "mage-kuhn" + " --lora-rank 16" * bool(lora_rank) + " --kl-coef 0" * (not kl_coef)
    assert all(0.9 <= ratio <= 1.1 for ratio in ratios(traced(size, command, CARDS[size], ranks)).values())


@pytest.mark.parametrize(
    ("flags", "budget"),
    [(f"--model {SMOL}", 4.5), (f"--model {SMOL.replace('135', '360')} --lora-rank 16 --precision bf16", 4)],
)
def test_a_cpu_run_stays_within_its_budget(flags, budget, benchmark, note, setting, tmp_path):
    if setting.size != "full":
        pytest.skip("runs with --full")
    command = f"-m mage_fast.train {LONG_PAGES} {flags} --max-memory-gb {budget} --out {tmp_path / 'run'}"
    peak = benchmark.pedantic(peak_resident_size, ([sys.executable, *shlex.split(command)],)) / GIB
    note(f"measured {flags} --max-memory-gb {budget}: {peak:.2f} GiB")
    assert peak <= budget
