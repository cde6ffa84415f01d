"""All that trials share. It is built once in a process, and never changed."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from mage_fast.base.errors import UsageError
from mage_fast.envs.bm25 import Index
from mage_fast.envs.protocol import Split
from mage_fast.envs.webshop.catalogue import (
    Product,
    human_instructions,
    parse_products,
    synthetic_instructions,
)
from mage_fast.envs.webshop.files import Files, read_by_asin, read_records
from mage_fast.envs.webshop.generated import generate
from mage_fast.envs.webshop.goals import GoalPool, split_goals
from mage_fast.envs.webshop.nouns import NounFinder, noun_finder

_GENERATED = Files(*[Path("the generated catalogue")] * 3)


@dataclass(frozen=True)
class Shop:
    index: Index[Product]
    goals: dict[Split, GoalPool]
    nouns: NounFinder


@lru_cache(maxsize=4)
def open_shop(files: Files | None, size: int, human_goals: bool) -> Shop:
    """The first `size` products of the files, or as many generated ones."""
    nouns = noun_finder()
    records: Any
    if files is None:
        files, (records, annotations, written) = _GENERATED, generate(size)
    else:
        records, annotations = islice(read_records(files.products), size), read_by_asin(files.attributes)
        written = read_by_asin(files.human_instructions) if human_goals else {}
    products = parse_products(records, annotations, files)
    if human_goals:
        goals = split_goals(human_instructions(products, written, files))
    else:
        goals = split_goals(synthetic_instructions(products, annotations, files))
    if empty := [split for split, pool in goals.items() if not pool.instructions]:
        kind, other = ("human", "synthetic") if human_goals else ("synthetic", "human")
        raise UsageError(
            f"webshop: the {len(products)} products of {files.products} have no {kind} goal for the "
            f"{empty[0]} split: use more with --env-option products=N, or try --env-option goals={other}"
        )
    return Shop(Index(products, searched_text), goals, nouns)


def searched_text(product: Product) -> str:
    """The fields of upstream's index."""
    options = (word for name, values in product.options.items() for word in (name, *values))
    return " ".join((product.title, product.description, *product.features[:1], *options))
