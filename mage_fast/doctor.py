"""Prints versions and back ends, and checks each kernel against its reference. Status 1 if one fails."""

import sys
from collections.abc import Sequence

from mage_fast.errors import run_command
from mage_fast.runs.folder import library_versions
from mage_fast.settings.config import Config
from mage_fast.settings.flags import FlagParser


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("python -m mage_fast.doctor [flags]", __doc__)
    parser.add_settings(["device"])
    config = Config(**parser.read(argv)[0])

    from mage_fast.model.device import choose_device
    from mage_kernels.selection import choose_backend, describe, why_absent
    from mage_kernels.self_check import check_kernels

    device = choose_device(config.device)
    for name, version in {**library_versions(), "device": device}.items():
        print(f"{name:<14}{version}")
    all_passed = True
    for backend in ("native", "triton"):
        if obstacle := why_absent(backend, device):
            print(f"\n{backend}: not available: {obstacle}")
            continue
        print(f"\n{describe(backend, device)}")
        for result in check_kernels(backend, device):
            print(f"  {result.kernel:<18}{'ok' if result.passed else 'FAILED':<8}{result.detail}")
            all_passed &= result.passed
    print(f"\n--backend auto takes {choose_backend('auto', device).backend}")
    if not all_passed:
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
