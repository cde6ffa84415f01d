"""Between text and ids. A marker that outside text quotes, such as a turn's end, stays text."""

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from tokenizers import AddedToken

from mage_fast.base.errors import UsageError
from mage_fast.base.tokens import Tokens

Result = TypeVar("Result")
_UNMERGEABLE = "\ue000"  # a private-use character
_LONG_TEXT = 8192  # characters


class TextCodec:
    """`encode` is for outside text and `encode_markup` for our own. Both go on from within a context."""

    def __init__(self, tokenizer: Any, embeddings: int | None = None, markers: Collection[str] = ()) -> None:
        """`embeddings` is how many the model has. `markers` are any that its template does not show."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UsageError(f"{type(tokenizer).__name__} is not supported: the model needs a tokenizer.json")
        self._embeddings = embeddings
        self._markup = copy.deepcopy(tokenizer.backend_tokenizer)
        self._markup.no_truncation()
        self._markup.no_padding()
        self._markup.encode_special_tokens = False
        self._text = copy.deepcopy(self._markup)
        # Some templates' markers are added tokens that are not flagged as special.
        added = [
            token.content for token in self._text.get_added_tokens_decoder().values() if not token.special
        ]
        template = str(tokenizer.chat_template)
        markers = [each for each in added if each in markers or (each.strip() and each in template)]
        self._text.add_special_tokens(
            [AddedToken(marker, special=True, normalized=False) for marker in markers]
        )
        self._text.encode_special_tokens = True
        # SentencePiece puts a space before whatever it encodes, which is wrong in the middle of a context.
        halves = [self._text.encode(letter, add_special_tokens=False).ids for letter in "ab"]
        self._adds_space = self.decode((*halves[0], *halves[1])) != self.decode(self._ids(self._text, "ab"))
        self._markers = {
            token_id: token.content
            for token_id, token in self._text.get_added_tokens_decoder().items()
            if token.special and token_id != tokenizer.unk_token_id
        }
        self.encode = memoised(self._encode_text)

    def encode_markup(self, text: str, first: bool = False) -> Tokens:
        return self._ids(self._markup, text) if first else self._continue(self._markup, text)

    def decode(self, ids: Tokens) -> str:
        return self._markup.decode(ids, skip_special_tokens=False)

    @functools.cached_property
    def line_ends(self) -> frozenset[int]:
        texts = self._markup.decode_batch([[token] for token in range(self._markup.get_vocab_size())])
        return frozenset(token for token, text in enumerate(texts) if "\n" in text)

    def quoted_markers(self, text: str) -> list[tuple[int, int]]:
        """Where the tokenizer would find a marker in this text."""
        found = self._markup.encode(_encodable(text), add_special_tokens=False)
        if self._markers.keys().isdisjoint(found.ids):
            return []
        return [span for token, span in zip(found.ids, found.offsets, strict=True) if token in self._markers]

    def check_embedded(self, ids: Tokens) -> Tokens:
        if self._embeddings is not None and ids and (highest := max(ids)) >= self._embeddings:
            raise UsageError(
                f"the tokenizer gives {self.decode((highest,))!r} the id {highest}, and the model has only "
                f"{self._embeddings} embeddings: resize them, or use the tokenizer that it came with"
            )
        return ids

    def _encode_text(self, text: str) -> Tokens:
        ids = self._continue(self._text, text)
        if self._markers.keys().isdisjoint(ids):
            return ids
        # A Unigram model has the markers among its own pieces, and finds them without being told to.
        spelt: list[int] = []
        for token in ids:
            letters = self._markers.get(token, "")
            spelt += (
                [i for letter in letters for i in self._continue(self._text, letter)] if letters else [token]
            )
        return tuple(spelt)

    def _continue(self, tokenizer: Any, text: str) -> Tokens:
        if self._adds_space:
            lead, ids = self._ids(tokenizer, _UNMERGEABLE), self._ids(tokenizer, _UNMERGEABLE + text)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self._ids(tokenizer, text)

    def _ids(self, tokenizer: Any, text: str) -> Tokens:
        return self.check_embedded(tuple(tokenizer.encode(_encodable(text), add_special_tokens=False).ids))


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()  # a lone surrogate would raise


def memoised(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function whose first argument is a text. It keeps many short ones, and few long ones."""
    short, long = (functools.lru_cache(maxsize=size)(function) for size in (8192, 32))
    return lambda text, *others: (short if len(text) < _LONG_TEXT else long)(text, *others)
