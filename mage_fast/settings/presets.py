"""Named starting points. A preset holds choices only; defaults.py supplies the values that suit them."""

from typing import Any

from mage_fast.base.errors import unknown_name

# The papers' rate, entropy bonus, context, turn limits and reward scale are the defaults for these choices.
_PAPERS = {
    "model": "Qwen/Qwen3-4B",
    "actions": "text",
    "memory": "reflection",
    "stop_on_success": True,
    "groups": 16,
    "updates_per_iteration": None,  # it follows the groups
    "eval_trials": 128,
}
_MAGE = _PAPERS | {"algo": "mage", "thinking": None}  # on, wherever the run can think
_MAGE_GAME = _MAGE | {"iterations": 150, "length_penalty": 2.0, "kl_coef": 0.1}
_LAMER = _PAPERS | {"algo": "lamer", "iterations": 300, "max_reply_tokens": 1024}
_WEBSHOP = {"env": "webshop", "groups": 8, "iterations": 150, "max_reply_tokens": 1024}
_ALFWORLD = _WEBSHOP | {"env": "alfworld", "max_turns": 10, "eval_episodes": 10}

_SMOL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# Asked for a note, so small a model writes prose that says nothing of the round. No reward can then tell a
# good note from a bad one. With these examples, which are of no real game, it often quotes what it saw.
_QUOTING = """You play several rounds. After each, note what you were told, as in these other games:
Round 2: Which box? > left It holds a coin.
Quote > It holds a coin.
Round 3: The dog is asleep. Your move? > hide All is quiet.
Quote > The dog is asleep.
Round 4: Dig where? > here You dig all day. The gold is deeper.
Quote > The gold is deeper.
Round 5: Your guess? > 4 Too low.
Quote > Too low.
Round 6: Score 2, your turn > RUN He stops you at 9.
Quote > He stops you at 9.
Round 7: Ask whom? > Ann She points north.
Quote > She points north."""

PRESETS: dict[str, dict[str, Any]] = {
    "tiny-kuhn": {},
    "smol-kuhn": _SMOL,
    "smol-notes": {
        **_SMOL,
        "env": "password",
        "episodes": 2,
        "memory": "reflection",
        "show_outcome": False,  # so the note is all that it remembers
        "prompt_format": "plain",
        "prompts": {"rounds": _QUOTING, "reflect": "Quote"},
        "max_reply_tokens": 12,
        "temperature": 0.6,  # most notes then repeat another's, and cost nothing in the tree
        "lora_rank": 16,
    },
    "smol-alfworld": {
        **_SMOL,
        "env": "alfworld",
        "env_option": {"show_commands": False},  # they would be most of the tokens
        "algo": "sft",
        "prompt_format": "plain",
        "max_turns": 50,
        "groups": 4,
        "iterations": 80,
        "decay_iterations": 80,
        "lr": 2e-4,
        "eval_trials": 140,  # so each game is played once
        "eval_episodes": 1,
        "eval_temperature": 0.0,
    },
    "mage-kuhn": {
        **_MAGE_GAME,
        "env": "kuhn",
        "env_option": {"opponents": "conservative:0.3,aggressive:0.3,intermediate:0.4"},
        "max_reply_tokens": 8192,
        "invalid_penalty": 2.0,
    },
    "mage-tictactoe": {**_MAGE_GAME, "env": "tictactoe", "max_reply_tokens": 3072},
    "mage-sokoban": {
        **_MAGE,
        "env": "sokoban",
        "iterations": 300,
        "max_reply_tokens": 4096,
        "episode_gamma": 0.9,
        "length_penalty": 1.0,
    },
    "lamer-sokoban": {**_LAMER, "env": "sokoban", "episode_gamma": 0.9},
    "lamer-minesweeper": {**_LAMER, "env": "minesweeper"},
    "mage-webshop": {**_MAGE, **_WEBSHOP},
    "lamer-webshop": {**_LAMER, **_WEBSHOP},
    "mage-alfworld": {**_MAGE, **_ALFWORLD},
    "lamer-alfworld": {**_LAMER, **_ALFWORLD, "env_option": {"task_types": "pick,look,clean,heat"}},
}


def preset_named(name: str) -> dict[str, Any]:
    if name not in PRESETS:
        raise unknown_name("preset", name, PRESETS)
    return PRESETS[name]
