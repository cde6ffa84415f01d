"""What can be known of the Triton kernels from their machine code, without a GPU."""

import json
import os
import subprocess
import sys

import pytest

from places import SUPPORT

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # for 80, what consumer cards of that generation allow
TRAINING_ATTENTION = {"_forward", "_query_gradient", "_key_gradient"}
LAYER_STEPS = {step + way for step in ("_add_norm", "_norm_rotate", "_gate") for way in ("", "_backward")}
# query heads, key heads, head size, soft cap
SHAPES = {"Qwen3-0.6B": "16 8 128 0", "Qwen3-4B": "32 8 128 0", "Gemma2-2B": "8 4 256 50"}


def compiled_kernels(capability, dtype, model):
    program = SUPPORT / "compile_triton.py"
    command = [sys.executable, program, str(capability), dtype, *SHAPES[model].split()]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert len(set(report["compiled_so_far"])) == 1, "a new token count compiled a kernel"
    others = {"_attend", "_merge", "_write_pages", "_head_rows", "_sample"}
    expected = TRAINING_ATTENTION | others | (LAYER_STEPS if dtype == "bfloat16" else set())
    assert {kernel["name"] for kernel in report["kernels"]} == expected
    assert max(kernel["shared"] for kernel in report["kernels"]) <= SHARED_MEMORY[capability]
    return report["kernels"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("model", ["Qwen3-0.6B", "Qwen3-4B"])
def test_bf16_kernels_spill_nothing_and_use_hoppers_matrix_instructions(capability, model):
    kernels = compiled_kernels(capability, "bfloat16", model)
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert all(
        kernel["hgmma"] == (capability == 90) for kernel in kernels if kernel["name"] in TRAINING_ATTENTION
    )


@pytest.mark.parametrize(("capability", "model"), [(90, "Qwen3-4B"), (80, "Gemma2-2B")])
def test_fp32_kernels_compile_and_fit(capability, model):
    assert not any(kernel["hgmma"] for kernel in compiled_kernels(capability, "float32", model))  # no TF32
