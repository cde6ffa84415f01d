"""llama.cpp's own batched benchmark, on random fp32 weights of the same shape. It draws no samples."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch

from bench.race import Phases, Run, unless_installed
from bench.setting import Setting

PROGRAM = "llama-batched-bench"
_CHOICES = ("-fa on", "-fa off", "-fa on -kvu", "-fa off -kvu")  # flash attention; one cache for all
_best_choice: dict[int, str] = {}  # by batch size


def why_skipped(setting: Setting) -> str | None:
    if setting.on_gpu:
        return "compared on a CPU only"
    return unless_installed("gguf") or (None if shutil.which(PROGRAM) else f"{PROGRAM} is not on the PATH")


def llama_cpp(setting: Setting, folder: Path, prefix: int, batch: int, steps: int) -> Run:
    model = folder / "model.gguf"
    if not model.exists():
        _write_model(setting, model)
    common = f"-npp {prefix} -npl {batch} -t {torch.get_num_threads()} -pps -ctk f32 -ctv f32"

    def seconds(steps: int, choice: str) -> float:
        context = prefix + batch * (steps + 8) if "-kvu" in choice else batch * (prefix + steps + 8)
        options = f"{common} -ntg {steps} -c {context} {choice} --output-format jsonl"
        done = subprocess.run(
            [PROGRAM, "-m", model, *options.split()], capture_output=True, text=True, check=True
        )
        line = next(line for line in (done.stdout + done.stderr).splitlines() if '"t_tg"' in line)
        return json.loads(line[line.index("{") :])["t_tg"]

    if batch not in _best_choice:
        _best_choice[batch] = min(_CHOICES, key=lambda choice: seconds(4, choice))
    return lambda: Phases(all=seconds(steps, _best_choice[batch]))


def _write_model(setting: Setting, path: Path) -> None:
    import gguf

    config, shape = setting.model_config, setting.attention
    width, inner, keys = config.hidden_size, config.intermediate_size, shape.key_heads * shape.key_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    per_layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width)),
        "ffn_down": (width, inner),
    }
    shapes = {"token_embd": (config.vocab_size, width), "output_norm": (width,)} | {
        f"blk.{layer}.{name}": size
        for layer in range(config.num_hidden_layers)
        for name, size in per_layer.items()
    }
    rng = np.random.default_rng(0)
    for name, size in shapes.items():
        writer.add_tensor(
            f"{name}.weight", rng.standard_normal(size, dtype=np.float32) / 50 + (len(size) == 1)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
