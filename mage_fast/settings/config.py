"""Every setting, once: flags, config keys, help and bounds all come from this class."""

import math
import os
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from mage_fast.envs.finding import BUILT_IN, OTHER_FORMS
from mage_fast.errors import UsageError, unknown_name
from mage_fast.settings.values import convert

FORMAT = 1  # of config.json and the run folder around it

Algo = Literal["mage", "lamer", "gigpo", "grpo", "rloo", "sft", "stepagent-implicit", "stepagent-inverse"]
META_ALGOS = ("mage", "lamer")  # these learn across episodes
IMITATION_ALGOS = ("sft", "stepagent-implicit", "stepagent-inverse")  # these learn from an expert
ENV_EXPERT = "env"
Memory = Literal["history", "reflection", "both", "none"]


def _setting(default: object, text: str, low: float = -math.inf, high: float = math.inf) -> Any:
    """A default of None follows the other settings: see defaults.py."""
    return field(default=default, metadata={"help": text, "bounds": (low, high)})


@dataclass(frozen=True)
class Config:
    model: str = _setting("tiny", "tiny (built in, random weights), a Hugging Face name, or a folder")
    env: str = _setting("kuhn", ", ".join([*BUILT_IN, *OTHER_FORMS]))
    env_option: dict[str, object] = field(
        default_factory=dict, metadata={"help": "an option of the environment; may be repeated"}
    )
    env_workers: int = _setting(None, "processes that each run one trial's environment; 0: this one", 0, 512)
    env_timeout: float = _setting(None, "seconds that a worker may take over one call", 0.01, 10**6)
    algo: Algo = _setting("mage", "how the model learns, from rewards or from an expert")
    expert: str = _setting(ENV_EXPERT, "whom to imitate: env, or a JSON Lines file of chat messages")

    memory: Memory = _setting(None, "what an episode is shown of earlier ones")
    actions: Literal["text", "choice"] = _setting(None, "a tagged action in free text, or a legal action")
    prompt_format: Literal["chat", "plain"] = _setting(None, "the model's chat template, or plain text")
    thinking: bool = _setting(False, "turn on the chat template's thinking mode")
    keep_reasoning: bool = _setting(False, "keep whole replies in the context, not only their actions")
    stop_on_success: bool = _setting(False, "end a trial at its first win")
    episodes: int = _setting(None, "episodes per trial", 1, 1000)
    max_turns: int = _setting(None, "turns per episode", 1, 10_000)
    max_reply_tokens: int = _setting(None, "limit of a free-text reply", 1, 2**20)
    max_context_tokens: int = _setting(None, "limit of a prompt plus its reply", 2, 2**20)
    temperature: float = _setting(1.0, "of sampling and of the trained log-probs", 0)

    groups: int = _setting(None, "tasks, or an expert's trajectories, per iteration", 1, 2**16)
    group_size: int = _setting(None, "trials per task, or StepAgent's samples per step", 2, 2**12)
    mix_opponents: bool = _setting(False, "draw an opponent for each trial, not one for its group")
    iterations: int = _setting(None, "length of the run", 0, 10**9)
    updates_per_iteration: int = _setting(1, "optimiser steps per iteration, each on whole groups", 1)
    warmup_iterations: int = _setting(None, "first iterations, which even out the choice of actions", 0)
    round_iterations: int = _setting(10, "iterations that stepagent-implicit keeps one reference for", 1)

    reward_scale: float = _setting(None, "multiplies rewards, but not penalties")
    step_gamma: float = _setting(0.95, "discount between turns", 0, 1)
    episode_gamma: float = _setting(None, "discount between episodes", 0, 1)
    invalid_penalty: float = _setting(0.5, "cost of an invalid row", 0)
    length_penalty: float = _setting(0.0, "cost of a reply at its limit; free up to half of it", 0)
    divide_by_std: bool = _setting(None, "divide each advantage term by its deviation")
    anchors: Literal["pooled", "episode"] = _setting("pooled", "compare a state across episodes, or in each")

    lr: float = _setting(None, "AdamW's learning rate", 0)
    lora_rank: int = _setting(0, "train adapters of this rank; 0 trains all the weights", 0, 1024)
    weight_decay: float = _setting(None, "AdamW's weight decay", 0)
    entropy_coef: float = _setting(None, "entropy bonus", 0)
    kl_coef: float = _setting(0.0, "weight of the KL from the initial model", 0)
    decay_iterations: int = _setting(None, "the rate and entropy bonus fall to 4%% over these; 0: never", 0)

    eval_trials: int = _setting(None, "trials in each evaluation; 0 turns it off", 0, 2**20)
    eval_episodes: int = _setting(None, "episodes per trial in evaluation: the k of pass@k", 1, 1000)
    eval_temperature: float = _setting(0.7, "temperature in evaluation; 0 is greedy", 0)
    eval_top_p: float = _setting(0.8, "top-p in evaluation; 1 turns it off", 0, 1)
    eval_top_k: int = _setting(20, "top-k in evaluation; 0 turns it off", 0)

    backend: Literal["auto", "native", "triton", "reference"] = _setting("auto", "which kernels run")
    attention: Literal["auto", "varlen", "flash-attn", "xformers"] = _setting(
        "auto", "the update's attention on a GPU: the back end's own, or a library's"
    )
    device: str = _setting("auto", "auto, cpu, cuda or cuda:N")
    precision: Literal["auto", "bf16", "fp32"] = _setting("auto", "of matrix products; weights stay fp32")
    cuda_graphs: bool = _setting(True, "replay decode steps as CUDA graphs")
    kv_cache_gb: float = _setting(0.0, "the sampler's cache in GiB; 0: 4, or 70%% of a GPU's free memory", 0)
    micro_batch_tokens: int = _setting(None, "tokens in one forward and backward pass", 1, 2**24)
    gradient_checkpointing: bool = _setting(False, "recompute each layer in the backward pass")
    seed: int = _setting(0, "decides the tasks, the samples and tiny's weights", 0)
    log_trials: int = _setting(4, "trials written per iteration; -1 for all", -1)
    out: str = _setting(None, "the run folder; by default a new one under runs/")
    resume: bool = _setting(False, "go on with the run in --out, or start it if nothing was saved")
    save_every: int = _setting(None, "iterations between checkpoints; 0: only at the end or a stop", 0)
    tensorboard: bool = _setting(False, "also write the metrics for TensorBoard")
    wandb: bool = _setting(False, "also send the metrics to Weights & Biases")

    @property
    def reflects(self) -> bool:
        return self.memory in ("reflection", "both")

    @property
    def imitates(self) -> bool:
        return self.algo in IMITATION_ALGOS


SETTINGS = {setting.name: setting for setting in fields(Config)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_setting(name: str, value: object) -> Any:
    if name not in SETTINGS:
        raise unknown_name("setting", name, SETTINGS)
    typed = convert(value, SETTINGS[name].type, flag(name))
    if SETTINGS[name].type in (int, float):
        low, high = SETTINGS[name].metadata["bounds"]
        if not low <= typed <= high:
            allowed = f"at least {low}" if typed < low else f"at most {high:,}"
            raise UsageError(f"{flag(name)} must be {allowed}, got {value}")
    return os.path.expanduser(typed) if name in ("model", "env", "expert", "out") else typed
