"""Refuses choices that cannot combine, before any weights are loaded."""

from typing import TYPE_CHECKING

from mage_fast.envs.loading import EnvSpec
from mage_fast.errors import UsageError
from mage_fast.settings.config import ENV_EXPERT, IMITATION_ALGOS, Config

if TYPE_CHECKING:
    from mage_fast.settings.defaults import ModelFacts

MAX_TRIALS = 2**18  # in an iteration, whose rows all stay in memory


def check_algo(config: Config) -> None:
    if config.expert != ENV_EXPERT and not config.imitates:
        raise UsageError(f"--algo {config.algo} uses no --expert: choose {' or '.join(IMITATION_ALGOS)}")
    if config.imitates and config.warmup_iterations:
        raise UsageError(f"--warmup-iterations is for learning from rewards, not for --algo {config.algo}")
    if config.imitates and config.mix_opponents:
        raise UsageError(f"--mix-opponents is for learning from rewards, not for --algo {config.algo}")
    if config.divide_by_std and config.algo in ("rloo", "sft", "stepagent-implicit"):
        raise UsageError(f"--algo {config.algo} has no centred term for --divide-by-std to divide")
    if config.temperature == 0:
        raise UsageError("--temperature must be above 0 in training; for evaluation use --eval-temperature 0")
    if config.eval_top_p == 0:
        raise UsageError("--eval-top-p must be above 0")


def unused_settings(config: Config) -> set[str]:
    """They are not refused, so that one command can be run with each --algo."""
    unused = set() if config.algo == "stepagent-implicit" else {"round_iterations"}
    if config.algo in ("grpo", "rloo") or config.imitates:
        unused |= {"step_gamma", "episode_gamma", "anchors"}
    if config.episodes == 1:
        unused |= {"episode_gamma", "anchors"}
    if config.imitates:
        unused |= {"reward_scale", "invalid_penalty", "length_penalty"}
    return unused | {"group_size"} if config.algo == "sft" else unused


def options_against_choice(config: Config, env: EnvSpec) -> list[str]:
    """Such as several moves a turn, where each legal action is one move."""
    chosen = {key: config.env_option.get(key, needed) for key, needed in env.choice_options.items()}
    return [f"{key}={value}" for key, value in chosen.items() if str(value) != str(env.choice_options[key])]


def check_env_use(config: Config, env: EnvSpec, can_choose: bool) -> None:
    if config.actions == "choice" and not can_choose:
        raise UsageError(f"--actions choice needs legal actions, and {config.env} lists none: use text")
    if config.actions == "choice" and (options := options_against_choice(config, env)):
        raise UsageError(f"--env-option {options[0]} needs --actions text")
    if config.actions == "choice" and config.thinking:
        raise UsageError("--thinking needs --actions text: in choice mode a reply is only the action")
    if config.actions == "text" and config.warmup_iterations:
        raise UsageError("--warmup-iterations needs --actions choice")
    if config.mix_opponents and len(env.population) < 2:
        raise UsageError(f"--mix-opponents needs several opponents, and this run has {len(env.population)}")
    if config.imitates and config.expert == ENV_EXPERT:
        _check_env_expert(config, env)


def _check_env_expert(config: Config, env: EnvSpec) -> None:
    if not env.has_expert:
        raise UsageError(
            f"--algo {config.algo} needs an expert, and {config.env} has none: "
            "give --expert FILE, or an --env that has one, such as tictactoe or sokoban"
        )
    if config.reflects and config.episodes > 1 and not env.has_expert_notes:
        raise UsageError(f"the expert of {config.env} writes no reflections: use --memory history or none")
    if config.thinking:
        raise UsageError(f"the expert of {config.env} gives no reasoning to imitate: use --no-thinking")


def check_model_use(config: Config, model: "ModelFacts") -> None:
    if config.prompt_format == "chat" and not model.has_chat_template:
        raise UsageError(f"{config.model} has no chat template: use --prompt-format plain")
    if config.thinking and config.prompt_format == "plain":
        raise UsageError("--thinking is a mode of a chat template, and this run uses plain text")
    if model.context_limit is not None and config.max_context_tokens > model.context_limit:
        raise UsageError(
            f"--max-context-tokens can be at most {model.context_limit} for {config.model}: "
            f"{model.context_limit_reason}"
        )
    if (trials := config.groups * config.group_size) > MAX_TRIALS:
        raise UsageError(f"--groups times --group-size can be at most {MAX_TRIALS:,}, and is {trials:,}")
    if config.updates_per_iteration > config.groups:
        raise UsageError(
            f"--updates-per-iteration ({config.updates_per_iteration}) cannot exceed --groups "
            f"({config.groups}): each step takes whole groups"
        )
