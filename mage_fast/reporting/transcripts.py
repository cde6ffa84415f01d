"""A logged trial's rows as text, with the tokens that were trained marked."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from mage_fast.base.tokens import Tokens, shared_length


class ShownRow(NamedTuple):
    row: dict[str, Any]
    repeated_tokens: int  # at the start of its prompt, which the row before it has shown
    prompt: str  # the rest
    reply: list[tuple[str, bool]]  # stretches of text, and whether each had a loss


def shown_rows(trial: dict[str, Any], tokenizer: Tokenizer | None) -> Iterator[ShownRow]:
    earlier: Tokens = ()
    for row in trial["rows"]:
        if tokenizer is None:
            yield ShownRow(row, 0, "(the run's tokenizer.json is missing)", [(row["reply"], False)])
            continue
        prompt, ids = tuple(row["prompt_ids"]), row["reply_ids"]
        repeated, earlier = shared_length(earlier, prompt), (*prompt, *ids)
        is_open = (
            [len(options) != 1 for options in row["allowed_ids"]] if row["allowed_ids"] else [True] * len(ids)
        )
        stretches = groupby(zip(ids, is_open, strict=True), key=lambda pair: pair[1])
        reply = [(_text(tokenizer, [i for i, _ in pairs]), trained) for trained, pairs in stretches]
        yield ShownRow(row, repeated, _text(tokenizer, prompt[repeated:]), reply)


def _text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False)
