"""Fills in what the user left out, to suit what they chose."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from mage_fast.envs.loading import EnvSpec, load_env
from mage_fast.envs.probing import offers_legal_actions
from mage_fast.settings.config import ENV_EXPERT, META_ALGOS, Config
from mage_fast.settings.conflicts import check_algo, check_env_use, check_model_use, options_against_choice

MAX_CONTEXT_TOKENS = 32768
TEXT_ENTROPY_COEF = 0.001
_LORA_RATE_FACTOR = 10  # adapters start at zero, and need larger steps
_SMALL_WIDTH = 1024  # narrower models are the ones that people run on a CPU


@dataclass(frozen=True)
class ModelFacts:
    """What the defaults depend on. All of it is known before any weights are loaded."""

    is_tiny: bool
    width: int
    has_chat_template: bool
    context_limit: int | None = None
    context_limit_reason: str = ""
    trained_with: dict[str, str] = field(default_factory=dict)  # settings of the run that saved it, if any


def with_algo_defaults(config: Config) -> Config:
    if config.algo not in META_ALGOS:
        config = _fill(config, episodes=1, episode_gamma=0.0)
        if config.episodes == 1:  # trained on single episodes, and tested with repeated attempts
            config = _fill(config, memory="none", eval_episodes=3)
        if config.imitates:
            config = _fill(config, entropy_coef=0.0, warmup_iterations=0)
        elif config.episodes == 1:
            config = _fill(config, group_size=24)  # as many episodes as 8 trials of 3
    config = _fill(config, episodes=3, episode_gamma=0.6, memory="history", group_size=8)
    config = _fill(config, eval_episodes=config.episodes, divide_by_std=config.algo == "grpo")
    check_algo(config)
    return config


def resolve_env(config: Config) -> tuple[Config, EnvSpec]:
    """Loads the environment, and fills in all that does not depend on the model."""
    config = with_algo_defaults(config)
    with closing(load_env(config.env, config.env_option, config.env_workers, config.env_timeout)) as env:
        can_choose = offers_legal_actions(env)
    config = _fill(config, env_workers=env.default_workers, env_timeout=float(env.default_timeout))
    is_easier = env.choice_caveat and config.model != "tiny"  # which could not write an action
    needs_text = config.thinking or is_easier or options_against_choice(config, env)
    config = _fill(config, actions="choice" if can_choose and not needs_text else "text")
    if config.actions == "choice":
        config = _fill(config, thinking=False)
        if env.choice_options:
            options = env.choice_options | config.env_option
            env = load_env(config.env, options, config.env_workers, config.env_timeout)
        env = replace(env, caveat=f"{env.caveat} {env.choice_caveat}".strip())
    if config.imitates and config.expert == ENV_EXPERT:
        config = _fill(config, thinking=False)
    config = _fill(config, max_turns=env.max_turns, reward_scale=env.reward_scale)
    check_env_use(config, env, can_choose)
    return config, env


def with_model_defaults(config: Config, model: ModelFacts) -> Config:
    """The most specific defaults come first."""
    if model.trained_with:  # a warm-up, or another format, would undo what the model has learned
        config = _fill(config, warmup_iterations=0, prompt_format=model.trained_with["prompt_format"])
    scales_rate = config.lora_rank and config.lr is None and not model.is_tiny
    is_small = model.width < _SMALL_WIDTH
    plays_kuhn = config.env == "kuhn" and not config.imitates
    if is_small and plays_kuhn and config.actions == "choice" and not config.reflects:
        # The two Kuhn presets, as tuned. 2016 trials are 56 of each of the 36 cases.
        config = _fill(config, prompt_format="plain", weight_decay=0.0, eval_trials=2016)
        config = _fill(config, **(_TINY_KUHN if model.is_tiny else _SMALL_KUHN))
    if config.actions == "text":
        config = _fill(config, entropy_coef=TEXT_ENTROPY_COEF, warmup_iterations=0)
    if model.is_tiny:
        config = _fill(config, lr=5e-4, iterations=300, warmup_iterations=0)
        config = _fill(config, max_reply_tokens=32, micro_batch_tokens=16384, save_every=100)
    if config.imitates and (is_small or config.algo == "sft"):
        config = _fill(config, lr=3e-5 if is_small else 1e-5)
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
        save_every=10,
    )
    # Only a preset leaves these two open.
    config = _fill(config, thinking=config.prompt_format == "chat", updates_per_iteration=config.groups)
    check_model_use(config, model)
    return replace(config, lr=float(f"{_LORA_RATE_FACTOR * config.lr:g}")) if scales_rate else config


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


def _fill(config: Config, **defaults: Any) -> Config:
    """The first default that a setting is offered stays."""
    return replace(
        config, **{name: value for name, value in defaults.items() if getattr(config, name) is None}
    )
