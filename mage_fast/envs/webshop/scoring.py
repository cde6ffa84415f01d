"""WebShop's score of a purchase, from 0 to 1. Its quirks are kept, so that results stay comparable."""

import re
from collections.abc import Collection

from mage_fast.envs.webshop.catalogue import Product
from mage_fast.envs.webshop.goals import Goal, WantedOption
from mage_fast.envs.webshop.nouns import NounFinder

_MATCHING_RATIO = 85
# The words that upstream counts as colours. An option is reduced to the first of them that it contains.
_COLOURS = """
    alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy
    camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral
    cranberry cream crystal dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass
    gray green grey heather indigo ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon
    mauve merlot midnight mint mocha multicolor mushroom mustard natural navy nude olive orange peach pewter
    pink plum purple rainbow red rose royal rust sand sapphire seashell silver skull slate steel stone
    stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white wine yellow
""".split()  # noqa: SIM905


def score(goal: Goal, bought: Product, chosen: Collection[str], nouns: NounFinder) -> float:
    """type * (attributes met + options met + price within the cap) / (attributes + options + 1)"""
    met = (
        sum(_has_attribute(bought, attribute) for attribute in goal.attributes)
        + sum(any(meets(value, wanted) for value in chosen) for wanted in goal.options)
        + (bought.price <= goal.price_cap)
    )
    return met / (len(goal.attributes) + len(goal.options) + 1) * _type_factor(goal.product, bought, nouns)


def meets(value: str, wanted: WantedOption) -> bool:
    return _alike(_as_colour(value), _as_colour(wanted))


def _as_colour(option: WantedOption) -> str:
    """`in` finds a colour anywhere in a string, but only as a whole member of a (name, value) pair.

    So "titanium" is chosen as "tan" and wanted as "color titanium", and does not meet a synthetic goal.
    """
    return next((colour for colour in _COLOURS if colour in option), str(option))


def _has_attribute(product: Product, wanted: str) -> bool:
    texts = (product.title, " ".join(product.features), product.description)
    return any(_alike(attribute, wanted) for attribute in product.attributes) or any(
        wanted in text.lower() for text in texts
    )


def _type_factor(wanted: Product, bought: Product, nouns: NounFinder) -> float:
    wanted_nouns = nouns(wanted.title)  # a repeated noun counts once above the line, and each time below
    share = len({*wanted_nouns} & {*nouns(bought.title)}) / len(wanted_nouns) if wanted_nouns else 0.2
    if share < 0.1:
        return 0.1 if share else 0.0
    is_related = bought.query == wanted.query or len({*bought.categories} & {*wanted.categories}) >= 2
    return 1.0 if is_related or share > 0.2 else 0.5


def _alike(first: str, second: str) -> bool:
    from rapidfuzz.fuzz import token_set_ratio

    return round(token_set_ratio(_plain(first), _plain(second))) > _MATCHING_RATIO


def _plain(text: str) -> str:
    """As upstream's matcher, thefuzz, prepares a string: it drops Latin-1 letters and keeps underscores."""
    return re.sub(r"\W", " ", re.sub(r"[\x80-\xff]", "", text)).lower().strip()
