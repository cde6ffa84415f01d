"""Exact match and F1, as the scripts of HotpotQA, 2WikiMultiHopQA and MuSiQue define them."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_VERDICTS = (["yes"], ["no"], ["noanswer"])


def exact_match(given: str, answers: Sequence[str]) -> bool:
    return _words(given) in map(_words, answers)


def f1(given: str, answers: Sequence[str], is_musique: bool) -> float:
    """The best over the answers."""
    return max(_overlap(_words(given), _words(answer), is_musique) for answer in answers)


def _overlap(given: list[str], answer: list[str], is_musique: bool) -> float:
    if not given or not answer:
        return float(is_musique and given == answer)
    if not is_musique and given != answer and (given in _VERDICTS or answer in _VERDICTS):
        return 0.0
    return 2 * (Counter(given) & Counter(answer)).total() / (len(given) + len(answer))


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
