"""The shop's pages: what each shows, and where its buttons lead."""

from dataclasses import dataclass, field, replace

from mage_fast.envs.webshop.catalogue import Product

RESULTS_PER_PAGE = 10
BACK, PREVIOUS, NEXT, BUY = "back to search", "< prev", "next >", "buy now"
_SECTIONS = ("description", "features", "reviews")


@dataclass(frozen=True, slots=True)
class Page:
    """Each field that is set goes one level deeper: search box, results, product, section."""

    query: str | None = None
    results: tuple[Product, ...] = ()
    first: int = 0  # the place in the results at which this page starts
    product: Product | None = None
    chosen: dict[str, str] = field(default_factory=dict)  # values by their option's name
    section: str | None = None
    is_bought: bool = False

    @property
    def listed(self) -> tuple[Product, ...]:
        return self.results[self.first : self.first + RESULTS_PER_PAGE]


def buttons(page: Page) -> dict[str, Page]:
    """The page behind each label. Labels are in lower case."""
    if page.query is None:
        return {}
    if page.product is None:
        links = {product.asin.lower(): replace(page, product=product) for product in page.listed}
        if page.first + RESULTS_PER_PAGE < len(page.results):
            links[NEXT] = replace(page, first=page.first + RESULTS_PER_PAGE)
        if page.first:
            links[PREVIOUS] = replace(page, first=page.first - RESULTS_PER_PAGE)
    elif page.section is None:
        links = {
            value: replace(page, chosen=page.chosen | {name: value})
            for value, name in option_buttons(page.product).items()
        }
        links |= {section: replace(page, section=section) for section in _SECTIONS}
        links |= {BUY: replace(page, is_bought=True), PREVIOUS: replace(page, product=None, chosen={})}
    else:
        links = {PREVIOUS: replace(page, section=None)}
    return links | {BACK: Page()}


def option_buttons(product: Product) -> dict[str, str]:
    """The option that each value sets. As upstream, a value that two options have sets the later one."""
    names = {value: name for name, values in product.options.items() for value in values}
    taken = ("", BACK, PREVIOUS, BUY, *_SECTIONS)
    return {value: name for value, name in names.items() if value not in taken}


def show(page: Page) -> str:
    product = page.product
    if page.query is None:
        return "Search page."
    if product is None:
        return _show_results(page)
    if page.section is not None:
        # Upstream's files have no reviews, so its page is empty too.
        texts = {"description": product.description, "features": "\n".join(product.features), "reviews": ""}
        return f"{page.section.capitalize()} of {product.asin}:\n{texts[page.section].strip() or 'None.'}"
    options = (f"{name}: {' '.join(f'[{v}]' for v in values)}" for name, values in product.options.items())
    return "\n".join((_headline(product), *options, *([show_chosen(page)] if page.chosen else [])))


def show_chosen(page: Page) -> str:
    return "Chosen: " + ", ".join(f"{name} [{value}]" for name, value in sorted(page.chosen.items()))


def _show_results(page: Page) -> str:
    if not page.results:
        return "No results."
    heading = f"Results {page.first + 1} to {page.first + len(page.listed)} of {len(page.results)}:"
    return "\n".join((heading, *map(_headline, page.listed)))


def _headline(product: Product) -> str:
    return f"[{product.asin.lower()}] {product.title} ({product.price_tag})"
