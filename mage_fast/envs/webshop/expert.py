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
    """The request itself. Only if that misses the goal's product, its title too, which gives it away."""
    request, title = (" ".join(text.lower().split()) for text in (goal.request, goal.product.title))
    is_found = any(product is goal.product for product in shop.index.search(request))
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
        if page.product is not None and self._best_score(page.product) >= plan.score:
            if page.section is not None:
                return PREVIOUS
            wanted = self._best_options(page.product)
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
                plan = _Plan(query, product, self._best_score(product))
                if plan.score == 1:
                    return plan
                if best is None or plan.score > best.score:
                    best = plan
        return best

    def _best_score(self, product: Product) -> float:
        return score(self._goal, product, self._best_options(product).values(), self._shop.nouns)

    def _best_options(self, product: Product) -> dict[str, str]:
        """The score takes "large" for "x-large", but a demonstration should choose what was asked for."""
        wanted = self._goal.options
        merits = {
            (name, value): (value in wanted or (name, value) in wanted, met)
            for value, name in option_buttons(product).items()
            if (met := sum(meets(value, option) for option in wanted))
        }
        best: dict[str, str] = {}
        for name, value in sorted(merits, key=merits.__getitem__, reverse=True):
            best.setdefault(name, value)
        return best
