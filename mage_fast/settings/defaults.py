"""Fills in what the user left out, to suit what they chose, and refuses choices that cannot combine."""

from dataclasses import dataclass, replace
from typing import Any

from mage_fast.envs.loading import EnvSpec
from mage_fast.errors import UsageError
from mage_fast.settings.config import Config

MAX_CONTEXT_TOKENS = 32768
TEXT_ENTROPY_COEF = 0.001
_SMALL_WIDTH = 1024  # narrower models are the ones that people run on a CPU


@dataclass(frozen=True)
class ModelFacts:
    """What the defaults depend on. All of it is known before any weights are loaded."""

    is_tiny: bool
    width: int
    has_chat_template: bool
    context_limit: int | None = None
    context_limit_reason: str = ""
    trained_here: bool = False


def with_env_defaults(config: Config, env: EnvSpec) -> Config:
    can_choose = env.offers_legal_actions()
    config = _fill(
        config,
        actions="choice" if can_choose and not config.thinking else "text",
        max_turns=env.max_turns,
        reward_scale=env.reward_scale,
    )
    if config.actions == "choice" and not can_choose:
        raise UsageError(f"--actions choice needs legal actions, and {config.env} lists none: use text")
    if config.actions == "choice" and config.thinking:
        raise UsageError("--thinking needs --actions text: in choice mode a reply is only the action")
    if config.actions == "text" and config.warmup_iterations:
        raise UsageError("--warmup-iterations needs --actions choice")
    if config.temperature == 0:
        raise UsageError("--temperature must be above 0 in training; for evaluation use --eval-temperature 0")
    if config.eval_top_p == 0:
        raise UsageError("--eval-top-p must be above 0")
    return config


def with_model_defaults(config: Config, model: ModelFacts) -> Config:
    """The most specific defaults come first."""
    if model.trained_here:
        config = _fill(config, warmup_iterations=0)  # it would undo what the model has learned
    is_small = model.width < _SMALL_WIDTH
    if is_small and config.env == "kuhn" and config.actions == "choice" and not config.reflects:
        # The two Kuhn presets, as tuned. 2016 trials are 56 of each of the 36 cases.
        config = _fill(config, prompt_format="plain", weight_decay=0.0, eval_trials=2016)
        config = _fill(config, **(_TINY_KUHN if model.is_tiny else _SMALL_KUHN))
    if config.actions == "text":
        config = _fill(config, entropy_coef=TEXT_ENTROPY_COEF, warmup_iterations=0)
    if model.is_tiny:
        config = _fill(config, lr=5e-4, iterations=300, warmup_iterations=0)
        config = _fill(config, max_reply_tokens=32, micro_batch_tokens=16384)
    config = _fill(
        config,
        prompt_format="chat" if model.has_chat_template else "plain",
        lr=3e-5 if is_small and config.actions == "choice" else 1e-6,
        entropy_coef=2.0 if config.env == "kuhn" else 0.5,
        warmup_iterations=8,
        weight_decay=0.01,
        decay_iterations=0,
        groups=16,
        iterations=150,
        eval_trials=144 if config.env == "kuhn" else 128,
        max_reply_tokens=128 if is_small else 1024,
        max_context_tokens=min(MAX_CONTEXT_TOKENS, model.context_limit or MAX_CONTEXT_TOKENS),
        micro_batch_tokens=4096,
    )
    _check_against_model(config, model)
    return config


# The last thing learned is to bluff a jack in the first episode, which pays only in what it reveals.
# With less entropy or fewer iterations some seeds settle on passing, and end at 1/3 of a chip.
_TINY_KUHN = {"groups": 36, "iterations": 500, "decay_iterations": 500, "lr": 2.5e-3, "entropy_coef": 2.5}
_SMALL_KUHN = {
    "groups": 18,
    "iterations": 100,
    "decay_iterations": 100,
    "warmup_iterations": 4,
    "lr": 4e-5,
    "micro_batch_tokens": 1024,  # its paths are short, so little is repeated, and it then fits a laptop
}


def _check_against_model(config: Config, model: ModelFacts) -> None:
    if config.prompt_format == "chat" and not model.has_chat_template:
        raise UsageError(f"{config.model} has no chat template: use --prompt-format plain")
    if config.thinking and config.prompt_format == "plain":
        raise UsageError("--thinking is a mode of a chat template, and this run uses plain text")
    if model.context_limit is not None and config.max_context_tokens > model.context_limit:
        raise UsageError(
            f"--max-context-tokens can be at most {model.context_limit} for {config.model}: "
            f"{model.context_limit_reason}"
        )
    if config.updates_per_iteration > config.groups:
        raise UsageError(
            f"--updates-per-iteration ({config.updates_per_iteration}) cannot exceed --groups "
            f"({config.groups}): each step takes whole groups"
        )


def _fill(config: Config, **defaults: Any) -> Config:
    """The first default that a setting is offered stays."""
    return replace(
        config, **{name: value for name, value in defaults.items() if getattr(config, name) is None}
    )
