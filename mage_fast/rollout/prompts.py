"""Our prompts: everything that we say to the model, beside the environment's own text."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from mage_fast.base.errors import UsageError, unknown_name

PLAIN_CUE = " >"  # before a reply, where there is no chat template
_PLACEHOLDER = re.compile(r"\{(\w+)\}")  # other braces are text, as in an example of JSON


class Prompts(NamedTuple):
    """The fields are the names that `--prompts` takes. docs/prompts.md says where each is shown."""

    system: str = ""
    rounds: str = "You play several rounds of the same task. Use the earlier ones to do better."
    reply_in_tags: str = "On each turn, think briefly, then give your move as <action>move</action>."
    reply_with_move: str = "On each turn, reply with your move alone."
    reason_first: str = (
        "On each turn, first work out step by step what to play. Then I will ask for your move."
    )
    ask_for_move: str = "Now reply with your move alone."
    heading: str = "Round {number}:"
    no_action: str = "(no action)"
    no_action_found: str = "No move found. Give it as <action>move</action>."
    out_of_turns: str = "Out of turns."
    outcome: str = "{result} {reward}"
    won: str = "Won"
    lost: str = "Lost"
    no_win: str = "No win"
    reflect_in_tags: str = (
        "What did this round teach you, and what will you do in the next? "
        "Put a short note to yourself in <remark></remark> tags."
    )
    reflect: str = "Write a short note on what this round taught you, and what you will do in the next."
    note: str = "Note: {note}"

    def heading_of(self, episode: int) -> str:
        return _filled(self.heading, number=str(episode + 1))

    def outcome_of(self, reward: float, success: bool) -> str:
        result = self.won if success else self.lost if reward < 0 else self.no_win
        return _filled(self.outcome, result=result, reward=f"{reward:+g}").strip()

    def note_of(self, remark: str) -> str:
        return _filled(self.note, note=remark) if remark else ""


def reworded(texts: Mapping[str, str]) -> Prompts:
    ours = Prompts()._asdict()
    all_known = set(_PLACEHOLDER.findall(" ".join(ours.values())))
    for name, text in texts.items():
        if name not in ours:
            raise unknown_name("prompt", name, ours)
        known, used = _PLACEHOLDER.findall(ours[name]), set(_PLACEHOLDER.findall(text))
        if wrong := sorted(used.difference(known) if known else used & all_known):
            takes = " and ".join(f"{{{each}}}" for each in known) or "none"
            raise UsageError(f"the prompt {name} has no {{{wrong[0]}}}: it takes {takes}")
    if "{note}" not in texts.get("note", "{note}"):
        raise UsageError("the prompt note needs {note}, or the model would never see what it wrote")
    return Prompts(**texts)


def tagged_action(action: str) -> str:
    return f"<action>{action}</action>"


def tagged_remark(remark: str) -> str:
    return f"<remark>{remark}</remark>"


def all_text(prompts: Prompts, reasons: bool) -> list[str]:
    """A sample of the words that a run may say, for tiny's vocabulary. A stored run needs the same again."""
    return [
        *(prompts.rounds, prompts.no_action, prompts.no_action_found, prompts.out_of_turns, PLAIN_CUE),
        *(prompts.note_of("."), tagged_action("move"), prompts.reply_in_tags),
        *(prompts.reflect_in_tags, prompts.reflect),
        *(prompts.outcome_of(reward, reward > 1) for reward in (-10, -2, -1, 0, 1, 2, 10)),
        *map(prompts.heading_of, range(9)),
        *([prompts.system] if prompts.system else []),
        *([prompts.reason_first, prompts.ask_for_move] if reasons else []),
    ]


@functools.lru_cache(maxsize=256)  # every episode has a heading and an outcome
def _filled(text: str, **values: str) -> str:
    return _PLACEHOLDER.sub(lambda found: values[found[1]], text)
