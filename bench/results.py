"""A run's results: the hardware and versions stored with them, and their table."""

import contextlib
import json
import os
import platform
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mage_fast.base.errors import UsageError
from mage_fast.store.folder import library_versions

if TYPE_CHECKING:
    from bench.setting import Setting

FORMAT = 1
LATEST = Path(__file__).parent / "latest.json"


def describe_run(setting: "Setting") -> dict[str, Any]:
    from bench.setting import bf16_instructions
    from mage_kernels.selection import describe

    versions = library_versions()
    for rival in ("trl", "liger-kernel", "flash-attn", "xformers"):
        with contextlib.suppress(PackageNotFoundError):
            versions[rival] = version(rival)
    return {
        "format": FORMAT,
        "size": setting.size,
        "device": setting.device.type,
        "precision": setting.precision,
        "hardware": f"{_processor()}, {os.cpu_count()} cores",
        "bf16_instructions": bf16_instructions(),
        "kernels": describe(setting.kernels, setting.device),
        "model": setting.model_name,
        "versions": versions,
    }


def read_results(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    if not isinstance(results, dict) or results.get("format") != FORMAT or "races" not in results:
        raise UsageError(f"{path} does not hold benchmark results of format {FORMAT}")
    return {"precision": "fp32" if results.get("device") == "cpu" else "bf16"} | results  # if it names none


def table(results: dict[str, Any]) -> str:
    instructions = ", ".join(results["bf16_instructions"]) or "none"
    lines = [
        f"{results['hardware']}; bf16 instructions: {instructions}",
        results["kernels"],
        results["model"],
    ]
    lines.append(f"\n{'':36}{'time':>11}{'tokens/s':>13}{'peak MiB':>10}{'ratio':>9}{'of floor':>10}")
    for name, race in results["races"].items():
        low, high = (f"{flops / 1e9:,.0f}" for flops in race["rates"]["flops_range"])
        lines.append(f"{name}  [{low} to {high} GFLOP/s, {race['rates']['bytes'] / 1e9:,.0f} GB/s]")
        lines += [f"  {contender:34}{_figures(result)}" for contender, result in race["contenders"].items()]
    return "\n".join(lines)


def _figures(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return f"skipped: {result['skipped']}"
    seconds, peak, share = result["seconds"], result["peak_bytes"], result["share_of_floor"]
    time = f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.2f} ms"
    phases = [f"{phase} {taken:.1f} s" for phase, taken in result["phases"].items()]
    if phases and share:  # the update is three of the floor's four passes
        phases[-1] += f" at {0.75 * share * seconds / result['phases']['update']:.0%} of the GEMM rate"
    if planned := result.get("planned_bytes"):
        phases.append(f"{planned / 2**20:,.0f} MiB planned")
    return (
        f"{time:>11}{result['tokens_per_second']:>13,.0f}{'' if peak is None else f'{peak / 2**20:,.0f}':>10}"
        f"{result['ratio']:>8.2f}x{f'{share:.2f}' if share else '':>10}" + f"  {', '.join(phases)}".rstrip()
    )


def _processor() -> str:
    with contextlib.suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return platform.processor() or platform.machine()
