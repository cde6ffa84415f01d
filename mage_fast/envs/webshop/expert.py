"""A shopper who knows the score: it buys the first search result that scores best."""

from dataclasses import dataclass

from mage_fast.envs.webshop.catalogue import Product
from mage_fast.envs.webshop.goals import Goal
from mage_fast.envs.webshop.pages import BACK, BUY, NEXT, PREVIOUS, Page, option_buttons
from mage_fast.envs.webshop.scoring import meets, score
from mage_fast.envs.webshop.shop import Shop


@dataclass(frozen=True, slots=True)
class _Plan:
    query: str
    product: Product
    score: float


def useful_queries(shop: Shop, goal: Goal) -> tuple[str, ...]:
    """The request itself. Only if that finds no winner, the product's title too, which gives it away."""
    request, title = (" ".join(text.lower().split()) for text in (goal.request, goal.product.title))
    results = shop.index.search(request)
    is_found = goal.product in results or any(_best_score(shop, goal, each) == 1 for each in results)
    return (request,) if is_found or not title else (request, title)


class Expert:
    def __init__(self, shop: Shop, goal: Goal) -> None:
        self._shop, self._goal = shop, goal
        self._queries = useful_queries(shop, goal)
        self._plan = self._best_plan()

    def action(self, page: Page) -> str:
        plan = self._plan
        if plan is None:  # no query finds anything, so there is nothing to buy
            return f"search[{self._queries[0]}]" if page.query is None else f"click[{BACK}]"
        if page.query is None:
            return f"search[{plan.query}]"
        return f"click[{self._button(page, plan)}]"

    def _button(self, page: Page, plan: _Plan) -> str:
        if page.product is not None and _best_score(self._shop, self._goal, page.product) >= plan.score:
            if page.section is not None:
                return PREVIOUS
            wanted = _best_options(self._goal, page.product)
            return next((value for name, value in wanted.items() if page.chosen.get(name) != value), BUY)
        if plan.product not in page.results or page.section is not None:
            return BACK
        if page.product is not None or page.results.index(plan.product) < page.first:
            return PREVIOUS
        return plan.product.asin.lower() if plan.product in page.listed else NEXT

    def _best_plan(self) -> _Plan | None:
        best = None
        for query in self._queries:
            for product in self._shop.index.search(query):
                plan = _Plan(query, product, _best_score(self._shop, self._goal, product))
                if plan.score == 1:
                    return plan
                if best is None or plan.score > best.score:
                    best = plan
        return best


def _best_score(shop: Shop, goal: Goal, product: Product) -> float:
    return score(goal, product, _best_options(goal, product).values(), shop.nouns)


def _best_options(goal: Goal, product: Product) -> dict[str, str]:
    """The score takes "large" for "x-large", but a demonstration should choose what was asked for."""
    merits = {
        (name, value): (value in goal.options or (name, value) in goal.options, met)
        for value, name in option_buttons(product).items()
        if (met := sum(meets(value, option) for option in goal.options))
    }
    best: dict[str, str] = {}
    for name, value in sorted(merits, key=merits.__getitem__, reverse=True):
        best.setdefault(name, value)
    return best
