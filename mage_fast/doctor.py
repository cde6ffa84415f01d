"""Prints versions and back ends, and checks each kernel against its reference. Status 1 if one fails."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from mage_fast.errors import run_command
from mage_fast.runs.folder import library_versions
from mage_fast.settings.config import Config
from mage_fast.settings.flags import FlagParser

if TYPE_CHECKING:
    from mage_kernels.self_check import Workload


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("python -m mage_fast.doctor [flags]", __doc__)
    parser.add_settings(["device", "precision"])
    config = Config(**parser.read(argv)[0])

    from mage_fast.model.device import choose_device, choose_dtype, unavailable_as_mistake
    from mage_kernels.selection import choose_kernels, describe
    from mage_kernels.self_check import Workload

    device = choose_device(config.device)
    workload = Workload(device, choose_dtype(config.precision, device))
    for name, version in {**library_versions(), "device": device}.items():
        print(f"{name:<14}{version}")
    print()
    with unavailable_as_mistake():
        all_passed = _check_all(workload)
        print(f"\nauto takes {describe(choose_kernels('auto', 'auto', workload).kernels, device)}")
    if not all_passed:
        sys.exit(1)


def _check_all(workload: "Workload") -> bool:
    from mage_kernels.backend import BY_BACKEND, Library
    from mage_kernels.selection import checked, why_absent
    from mage_kernels.self_check import CHECKS

    offered = {
        backend: [name for name in CHECKS if any(getattr(k, name) == backend for k in BY_BACKEND.values())]
        for backend in ("native", "triton", "cuda")
    } | {library: ["tree_attention"] for library in get_args(Library)}
    all_passed = True
    for backend, operations in offered.items():
        if obstacle := why_absent(backend, workload):
            print(f"{backend:<14}not available: {obstacle}")
            continue
        for operation in operations:
            passed, detail = checked(operation, backend, workload)
            print(f"{backend:<14}{operation.replace('_', ' '):<18}{'ok' if passed else 'FAILED':<8}{detail}")
            all_passed &= passed
    return all_passed


if __name__ == "__main__":
    run_command(main)
