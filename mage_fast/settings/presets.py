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
    "updates_per_iteration": None,  # one step per group, however many there are
    "eval_trials": 128,
}
_MAGE = _PAPERS | {"algo": "mage", "thinking": None}  # on, wherever the run can think
_MAGE_GAME = _MAGE | {"iterations": 150, "length_penalty": 2.0, "kl_coef": 0.1}
_LAMER = _PAPERS | {"algo": "lamer", "iterations": 300, "max_reply_tokens": 1024}
_WEBSHOP = {"env": "webshop", "groups": 8, "iterations": 150, "max_reply_tokens": 1024}
_ALFWORLD = _WEBSHOP | {"env": "alfworld", "max_turns": 10}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny-kuhn": {},
    "smol-kuhn": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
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
