"""Multi-hop questions behind the protocol."""

import random
import re
from collections.abc import Iterator

from mage_fast.base.errors import UsageError, needs_extra
from mage_fast.envs.bm25 import MAX_RESULTS
from mage_fast.envs.protocol import Split, Step
from mage_fast.envs.qa.library import open_library
from mage_fast.envs.qa.questions import Paragraph
from mage_fast.envs.qa.scoring import exact_match, f1

_ACTION = re.compile(r"\s*(search|finish)\s*\[(.*)\]\s*\.?\s*", re.IGNORECASE | re.DOTALL)


class MultiHop:
    max_turns = 8
    reward_scale = 10.0
    rules = (
        "Answer a question from an encyclopedia. search[words] shows the paragraphs that match best. "
        "finish[answer] gives your answer, in as few words as you can, and ends the round."
    )

    def __init__(self, data: str = "", test_data: str | None = None, results: int = 3) -> None:
        if not data:
            raise UsageError("qa needs --env-option data=FILE, of HotpotQA, 2WikiMultiHopQA or MuSiQue")
        if not 1 <= results <= MAX_RESULTS:
            raise ValueError(f"results must be from 1 to {MAX_RESULTS}, not {results}")
        with needs_extra("qa", "qa"):
            import bm25s  # noqa: F401
        self._library, self._results = open_library(data, test_data), results
        self.cases = len(self._library.questions["test"])
        self.caveat = (
            f"Search covers only the {len(self._library.pool):,} paragraphs that come with the questions, "
            "and not Wikipedia, so these are not the papers' scores."
        )

    def reset(self, seed: int, split: Split) -> Step:
        questions = self._library.questions[split]
        self._question = (
            questions[seed % self.cases] if split == "test" else random.Random(seed).choice(questions)
        )
        return self.restart()

    def restart(self) -> Step:
        self._read: dict[Paragraph, None] = {}
        return Step(f"Question: {self._question.text}")

    def step(self, action: str) -> Step:
        question, command = self._question, _ACTION.fullmatch(action)
        if not command:
            return Step("Write search[words] or finish[answer].", valid=False)
        if command[1].lower() == "finish":
            score = f1(command[2], question.answers, question.is_musique)
            return Step("Answered.", score, done=True, success=exact_match(command[2], question.answers))
        found = self._library.search(command[2], self._results)
        self._read |= dict.fromkeys(found)
        return Step("\n".join(f"{title}: {text}" for title, text in found) or "Nothing matches.")

    def expert_action(self) -> str:
        """Finds each supporting paragraph, and then answers."""
        for paragraph, query in self._queries():
            if paragraph in self._library.search(query, self._results):
                return f"search[{query}]"
        return f"finish[{self._question.answers[0]}]"

    def _queries(self) -> Iterator[tuple[Paragraph, str]]:
        """Those that a player could have thought of come first."""
        question = self._question
        known = " ".join((question.text, *(paragraph.text for paragraph in self._read))).casefold()
        unread = [(paragraph, hop) for paragraph, hop in question.support if paragraph not in self._read]
        for paragraph, hop in unread:
            name = re.sub(r" \([^()]*\)$", "", paragraph.title)  # "Heat (1995 film)" is mentioned as "Heat"
            if name.casefold() in known:
                yield from ((paragraph, name), (paragraph, f"{name} {hop}".strip()))
            if hop:  # it is in the order of the hops, so what this one builds on has been read
                yield paragraph, hop
        yield from ((paragraph, question.text) for paragraph, _ in unread)
        for paragraph, _ in unread:
            yield paragraph, paragraph.title
            yield paragraph, " ".join((paragraph.title, *paragraph.text.split()[:12]))
