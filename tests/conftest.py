import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from mage_fast.model.device import keep_sums_in_fp32

keep_sums_in_fp32()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

# Seeded, so that a failure repeats.
settings.register_profile(
    "default", derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("default")


ON_REQUEST = {
    "pretrained": "download a model",
    "packaging": "build and install the package",
    "slow": "compile every Triton kernel, train in its interpreter, or train for long",
    "browser": "open a report in Chromium",
    "engines": "need the environments' extras and Java, and fail without them",
}


def pytest_addoption(parser):
    for marker, purpose in ON_REQUEST.items():
        parser.addoption(f"--{marker}", action="store_true", help=f"also run the tests that {purpose}")


def pytest_collection_modifyitems(config, items):
    for marker in ON_REQUEST:
        for item in items:
            if item.get_closest_marker(marker) and not config.getoption(marker):
                item.add_marker(pytest.mark.skip(reason=f"runs with --{marker}"))
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["native", "reference"])
def backend(request):
    return request.param


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
