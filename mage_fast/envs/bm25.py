"""BM25, with the constants of the Lucene indexes that WebShop and open-domain QA use."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

Item = TypeVar("Item")
MAX_RESULTS = 50
_PLURALS = ((re.compile(r"(?<=\w\w)ies$"), "y"), (re.compile(r"(?<=ss|sh|ch|\wx)es$|(?<=\w\w[^su])s$"), ""))


class Index(Generic[Item]):
    def __init__(self, items: Sequence[Item], text_of: Callable[[Item], str]) -> None:
        import bm25s

        self._items = items
        self._bm25 = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
        self._bm25.index(_tokenize(list(map(text_of, items)), as_ids=True), show_progress=False)
        self.search = lru_cache(maxsize=4096)(self._search)  # the trials of a group ask alike

    def _search(self, query: str) -> tuple[Item, ...]:
        """Only items that have one of the words. Equals keep their order."""
        (words,) = _tokenize([query], as_ids=False)
        if not words:
            return ()
        scores = self._bm25.get_scores(words)
        found = np.flatnonzero(scores > 0)
        if len(found) > MAX_RESULTS:
            found = found[scores[found] >= np.partition(scores[found], -MAX_RESULTS)[-MAX_RESULTS]]
        best = found[np.argsort(-scores[found], kind="stable")[:MAX_RESULTS]]
        return tuple(self._items[place] for place in best)


def _tokenize(texts: list[str], as_ids: bool) -> Any:
    import bm25s

    return bm25s.tokenize(
        texts,
        token_pattern=r"\w+",  # the default drops single characters, such as a shoe's size
        stopwords="en",
        stemmer=lambda words: list(map(_singular, words)),
        return_ids=as_ids,
        show_progress=False,
    )


def _singular(word: str) -> str:
    """An instruction asks for "shirts", and a title offers a "shirt"."""
    for ending, replacement in _PLURALS:
        word = ending.sub(replacement, word)
    return word
