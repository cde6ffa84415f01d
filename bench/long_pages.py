"""An environment whose first prompt nearly fills a context of 4,096 tokens of SmolLM2's."""

import random

from mage_fast import Step

_WORDS = "the of and to in is that it was for on are as with his they at be this from".split()  # noqa: SIM905


class LongPages:
    rules, max_turns = "Read the page.", 1

    def reset(self, seed: int, split: str) -> Step:
        self._page = " ".join(random.Random(seed).choices(_WORDS, k=3950))
        return self.restart()

    def restart(self) -> Step:
        return Step(self._page)

    def step(self, action: str) -> Step:
        return Step("", float(len(action) % 2), done=True)
