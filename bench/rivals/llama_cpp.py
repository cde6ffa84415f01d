"""llama.cpp's own batched benchmark, on random weights of the same shape. It draws no samples."""

import re
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import torch

from bench.race import Phases, Run, unless_installed, unless_on_path
from bench.setting import Setting
from mage_fast.base.tokens import Tokens

PROGRAM = "llama-batched-bench"
_TYPES = {"fp32": ("f32",), "bf16": ("bf16", "f16")}  # of weights and cache; it is tuned more for f16
_ATTENTION = ("-fa on", "-fa off", "-fa on -kvu", "-fa off -kvu")  # flash attention; one cache for all
_TRIES = 10  # it often exits before its logger has printed the result
_best_choice: dict[int, tuple[str, str]] = {}  # by batch size


def why_skipped(setting: Setting) -> str | None:
    return "compared on a CPU only" if setting.on_gpu else unless_installed("gguf") or unless_on_path(PROGRAM)


def llama_cpp(setting: Setting, folder: Path, prompts: list[Tokens], steps: int) -> Run:
    prefix, batch = len(prompts[0]) - 1, len(prompts)
    common = f"-npp {prefix} -npl {batch} -t {torch.get_num_threads()} -pps --output-format jsonl"

    def seconds(steps: int, kind: str, attention: str) -> float:
        if not (model := folder / f"{kind}.gguf").exists():
            _write_model(setting, model, kind)
        context = prefix + batch * (steps + 8) if "-kvu" in attention else batch * (prefix + steps + 8)
        options = f"{common} -ntg {steps} -c {context} -ctk {kind} -ctv {kind} {attention}"
        for _ in range(_TRIES):
            done = subprocess.run(
                [PROGRAM, "-m", model, *options.split()], capture_output=True, text=True, check=True
            )
            if found := re.search(r'"t_tg": ([\d.]+)', done.stdout + done.stderr):
                return float(found[1])
        raise RuntimeError(f"{PROGRAM} {options} printed no time: {done.stderr}")

    if batch not in _best_choice:
        choices = product(_TYPES[setting.precision], _ATTENTION)
        _best_choice[batch] = min(choices, key=lambda choice: seconds(max(4, steps // batch), *choice))
    return lambda: Phases(all=seconds(steps, *_best_choice[batch]))


def _write_model(setting: Setting, path: Path, kind: str) -> None:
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
        numbers = rng.standard_normal(size, dtype=np.float32) / 50 + (len(size) == 1)
        stored = gguf.GGMLQuantizationType[kind.upper() if len(size) == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(numbers, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
