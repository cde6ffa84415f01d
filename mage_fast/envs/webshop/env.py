"""Find and buy the product that an instruction describes."""

import importlib
import random
import re
from dataclasses import replace

from mage_fast.base.errors import UsageError, needs_extra, unknown_name
from mage_fast.envs.protocol import Split, Step
from mage_fast.envs.webshop.expert import Expert, useful_queries
from mage_fast.envs.webshop.files import SMALL_CATALOGUE, find_files
from mage_fast.envs.webshop.nouns import has_spacy
from mage_fast.envs.webshop.pages import Page, buttons, show, show_chosen
from mage_fast.envs.webshop.scoring import score
from mage_fast.envs.webshop.shop import open_shop

WIN_REWARD = 10.0
_GOALS = ("synthetic", "human")
_ACTION = re.compile(r"(search|click)\s*\[\s*(\S.*)\]", re.DOTALL)
_CAVEATS = {  # by whether the catalogue is generated, and whether there is spaCy
    (True, True): "Generated catalogue: these are not WebShop scores.",
    (True, False): "Generated catalogue, and nouns found without spaCy: these are not WebShop scores.",
    (False, True): "",
    (False, False): "Nouns found without spaCy: a purchase may score otherwise than in WebShop.",
}


class WebShop:
    max_turns = 12
    choice_caveat = "The searches are given, which makes this easier than WebShop."
    rules = (
        "You are in an online shop. Buy the one product that meets the whole request: its kind, qualities, "
        "options and price. An action is search[words] or click[label]. Open a product, click a value "
        "for each option that is asked for, then click[buy now], which ends the visit."
    )

    def __init__(
        self,
        data: str | None = None,
        products: int = SMALL_CATALOGUE,
        goals: str = "synthetic",
        partial_credit: bool = False,
    ) -> None:
        if products < 1:
            raise UsageError(f"webshop: products must be at least 1, got {products}")
        if goals not in _GOALS:
            raise unknown_name("kind of webshop goals", goals, _GOALS)
        with needs_extra("webshop", "webshop"):
            for module in ("bm25s", "rapidfuzz"):
                importlib.import_module(module)
        self._size, self._human_goals, self._partial_credit = products, goals == "human", partial_credit
        self._files = None if data is None else find_files(data, products, self._human_goals)
        self.caveat = _CAVEATS[data is None, has_spacy()]

    def reset(self, seed: int, split: Split) -> Step:
        self._shop = open_shop(self._files, self._size, self._human_goals)
        self._goal = self._shop.goals[split].draw(random.Random(seed))
        self._searches = tuple(f"search[{query}]" for query in useful_queries(self._shop, self._goal))
        self._expert: Expert | None = None
        return self.restart()

    def restart(self) -> Step:
        self._page = Page()
        return self._await_action(show(self._page), task=f"Request: {self._goal.text}")

    def step(self, action: str) -> Step:
        if not (parsed := _ACTION.fullmatch(action.strip().lower())):
            return self._await_action("An action is search[words] or click[label].", valid=False)
        verb, argument, before = parsed[1], parsed[2].strip(), self._page
        if verb == "search":  # on any page, as in upstream's text environment
            self._page = Page(argument, self._shop.index.search(argument))
        elif argument in (links := buttons(before)):
            self._page = links[argument]
        else:
            return replace(self._await_action("This page has no such button.", valid=False), well_formed=True)
        page = self._page
        if page.is_bought:
            return self._finish()
        chose_option = bool(page.chosen) and page.section is None and before.section is None
        return self._await_action(show_chosen(page) if chose_option else show(page))

    def expert_action(self) -> str:
        self._expert = self._expert or Expert(self._shop, self._goal)
        return self._expert.action(self._page)

    def expert_note(self) -> str:
        if not self._page.is_bought:
            return "I bought nothing. I need to reach a product and buy it in fewer turns."
        lesson = "I will do the same again." if self._score() == 1 else "It does not meet the whole request."
        return f"After search[{self._page.query}] I bought {self._purchase()}. {lesson}"

    def _await_action(self, text: str, valid: bool = True, task: str = "") -> Step:
        """Any search is valid, but `--actions choice` needs a list."""
        clicks = tuple(f"click[{label}]" for label in buttons(self._page))
        return Step(
            text,
            valid=valid,
            anchor=show(self._page),
            legal_actions=clicks or self._searches,
            hint=f"Actions: {', '.join(clicks) or 'search[words]'}",
            task=task,
        )

    def _finish(self) -> Step:
        earned = self._score()
        reward = WIN_REWARD * (earned if self._partial_credit else earned == 1)
        text = f"You bought {self._purchase()}. Score: {earned:.2f} of 1."
        return Step(text, reward=reward, done=True, success=earned == 1)

    def _score(self) -> float:
        assert self._page.product is not None
        return score(self._goal, self._page.product, self._page.chosen.values(), self._shop.nouns)

    def _purchase(self) -> str:
        assert self._page.product is not None
        options = "".join(f", {name} [{value}]" for name, value in sorted(self._page.chosen.items()))
        return f"[{self._page.product.asin.lower()}]{options}"
