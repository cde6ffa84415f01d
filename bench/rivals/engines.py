"""OpenVINO GenAI and vLLM. Each pins its own libraries, so it is a script, run in its own environment."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from bench.race import Phases, Run, unless_on_path
from bench.setting import Setting
from mage_fast.base.tokens import Tokens

_OPENVINO, _VLLM = "optimum-cli", "vllm"  # programs that lie beside that environment's python


def why_no_openvino(setting: Setting) -> str | None:
    if setting.on_gpu:
        return "compared on a CPU only"
    if setting.why_torch_crawls:
        return "without bf16 instructions it would run in fp32"
    if setting.precision == "bf16" and torch.get_num_threads() == 1:
        return "with one thread, its bf16 crashes on AMX"
    return unless_on_path(_OPENVINO)


def why_no_vllm(setting: Setting) -> str | None:
    return unless_on_path(_VLLM) if setting.on_gpu else "compared on a GPU only"


def openvino(setting: Setting, folder: Path, prompts: list[Tokens], steps: int) -> Run:
    if not (model := folder / "pretrained").exists():
        setting.new_model("sdpa").save_pretrained(model)
    options = {"precision": setting.precision.replace("fp", "f"), "threads": torch.get_num_threads()}
    return _script("on_openvino.py", _OPENVINO, model=str(model), prompts=prompts, steps=steps, **options)


def vllm(setting: Setting, folder: Path, prompts: list[Tokens], steps: int) -> Run:
    config = type(setting.model_config).from_dict(setting.model_config.to_dict())
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(model := folder / "config")
    dtype = str(setting.dtype).removeprefix("torch.")
    return _script("on_vllm.py", _VLLM, model=str(model), prompts=prompts, steps=steps, dtype=dtype)


def _script(name: str, program: str, **job: Any) -> Run:
    """It reads the job, warms up, and prints the seconds that it then took."""
    python = Path(str(shutil.which(program))).resolve().with_name("python")

    def run() -> Phases:
        command = [str(python), "-I", str(Path(__file__).with_name(name))]
        output = subprocess.check_output(command, input=json.dumps(job), text=True)
        return Phases(all=float(output.rpartition("seconds:")[2].split()[0]))

    return run
