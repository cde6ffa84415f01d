"""Records what a release does, through its commands alone, so that later ones can be held to it.

    python tests/releases/recording.py fixtures FOLDER   makes the stored runs
    python tests/releases/recording.py outcomes FOLDER   prints what short runs, and the stored ones, come to

Both run on the mage_fast that Python finds. docs/developing.md says when to record.
"""

import contextlib
import hashlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# With these, x86 processors of any make round alike.
SAME_ARITHMETIC = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "1"}
SIZES = "--device cpu --groups 2 --group-size 4 --iterations 2 --max-reply-tokens 6 --eval-trials 8"
STORED = {
    "plain": "--memory both",
    "lora": "--model base --lora-rank 2 --kl-coef 0.1 --warmup-iterations 1 --lr 1e-3",
    "stepagent": "--model base --algo stepagent-inverse --env tictactoe --prompt-format plain --lr 1e-4",
    "two-ranks": "--model base --algo lamer --kl-coef 0.1 --warmup-iterations 0 --lr 1e-4",
}
SHORT_RUNS = {
    "default": "",
    "reference-kernels": "--backend reference --memory both --kl-coef 0.1",
    "lamer": "--algo lamer --memory reflection --updates-per-iteration 2 --divide-by-std --anchors episode",
    "text": "--model base --actions text --memory both --length-penalty 1 --micro-batch-tokens 600",
    "overflow": "--memory both --max-context-tokens 134",
    "gigpo": "--algo gigpo --env minesweeper --max-turns 2 --eval-trials 0",
    "grpo": "--algo grpo --mix-opponents",
    "rloo": "--algo rloo --actions text --length-penalty 1",
    "lora": STORED["lora"] + " --gradient-checkpointing",
    "sft": "--algo sft --env tictactoe --episodes 2 --eval-trials 0",
    "sft-file": "--algo sft --model base --expert expert.jsonl --eval-trials 0",
    "implicit": "--algo stepagent-implicit --env tictactoe --updates-per-iteration 2 --eval-trials 0",
    "inverse": "--algo stepagent-inverse --env tictactoe --kl-coef 0.1 --eval-trials 0",
}
# The defaults that 96aea9f chose for those runs, where later ones differ.
TUNED = "--lr 2.5e-3 --entropy-coef 2.5 --decay-iterations 500 --weight-decay 0"
DEFAULTS_THEN = {
    **dict.fromkeys(("default", "grpo"), TUNED),
    **dict.fromkeys(("reference-kernels", "lamer", "overflow"), "--entropy-coef 2"),
    "gigpo": "--lr 5e-4 --entropy-coef 0.5 --decay-iterations 0 --weight-decay 0.01",
    "lora": "--entropy-coef 2",
}
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def train(flags):
    sys.argv[1:] = flags.split()
    with contextlib.redirect_stdout(sys.stderr):
        runpy.run_module("mage_fast.train", run_name="__main__")


def make_fixtures():
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed

    train(f"{SIZES} {STORED['plain']} --out plain")
    tokenizer = AutoTokenizer.from_pretrained("plain/model", chat_template=TEMPLATE)
    tokenizer.add_tokens(["<|turn|>"])
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    set_seed(0)
    config = LlamaConfig(**shape, **ids, initializer_range=0.2, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    with open("expert.jsonl", "w") as file:
        for card, move in (("K", "BET"), ("J", "PASS")):
            said = {"user": f"Card {card}", "assistant": f"<action>{move}</action>"}
            messages = [{"role": role, "content": text} for role, text in said.items()]
            print(json.dumps({"messages": messages}), file=file)

    for name in ("lora", "stepagent"):
        train(f"{SIZES} {STORED[name]} --out {name}")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"{launcher} --local-addr 127.0.0.1 -m mage_fast.train {SIZES} {STORED['two-ranks']}"
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *command.split(), "--out", "two-ranks"], env=loopback, check=True)


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


def outcome(run):
    """All that it leaves which does not depend on the clock."""
    from safetensors.torch import load_file

    def hashed(name):
        return hashlib.sha256((run / name).read_bytes()).hexdigest() if (run / name).exists() else None

    weights = load_file(run / "model/model.safetensors")
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return {
        "weights": digest(weights[name] for name in sorted(weights)),
        "trials": hashed("trials.jsonl"),
        "evaluation": hashed("eval.json"),
        "last_metrics": {name: value for name, value in last.items() if not name.endswith("seconds")},
    }


def arithmetic():
    """A step of plain transformers. Where this differs, the libraries or the processor round otherwise."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("base", attn_implementation="eager")
    tokens = torch.arange(64)[None]
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    torch.manual_seed(0)
    return digest([*model.parameters(), torch.randn(64, 64) @ torch.randn(64, 64)])


def outcomes():
    from mage_fast.settings import config

    # These runs come to the same in revisions 1 and 2. 96aea9f has no such flag.
    found, wording = {}, "--revision 2" if hasattr(config, "REVISION") else ""
    for name, flags in SHORT_RUNS.items():
        train(f"{SIZES} {flags} {DEFAULTS_THEN.get(name, '')} {wording} --log-trials -1 --out short/{name}")
        found[f"short/{name}"] = outcome(Path("short", name))
    for name in STORED:
        train(f"--resume --iterations 4 --out {name}")
        found[f"resumed/{name}"] = outcome(Path(name))
    return {"arithmetic": arithmetic(), "runs": found}


if __name__ == "__main__":
    os.environ.update(SAME_ARITHMETIC)  # before torch is imported
    task, folder = sys.argv[1], Path(sys.argv[2]).resolve()
    if task == "fixtures":
        folder.mkdir(parents=True)
        os.chdir(folder)
        make_fixtures()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(shutil.copytree(folder, Path(scratch, "copy"), symlinks=True))
            print(json.dumps(outcomes(), indent=1))
