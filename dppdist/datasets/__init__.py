"""Small data sets that ship with the package. README.md in this folder gives credit and terms."""

from __future__ import annotations

from importlib import resources
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["load_groceries"]


def load_groceries() -> pd.DataFrame:
    """10,000 shopping baskets over 36 products: the six best sellers in each of six types.

    The table has a row for each product in each basket, sorted by basket and product:

    - `basket`: 0 to 9999, in random order, so any range of baskets is a random sample.
    - `product`: a unique label that starts with the type, such as "eggs 981760 (1 DZ)".
    - `type`: "bread", "cheese", "eggs", "milk", "orange juice" or "soft drinks".

    No basket is empty, so a model of them should give size zero no weight.

    The source is 84.51°'s Complete Journey 2.0. Its distributors disagree on whether it is real
    or simulated, and on what it may be used for: see README.md in this package's folder.

    >>> groceries = load_groceries()
    >>> groceries.nunique().to_dict()
    {'basket': 10000, 'product': 36, 'type': 6}
    """
    table = _read("grocery_baskets.csv").merge(_read("grocery_products.csv"), on="product_id")
    return table[["basket", "product", "type"]].sort_values(
        ["basket", "product"], ignore_index=True
    )


def _read(name: str) -> pd.DataFrame:
    import pandas as pd

    with resources.files(__name__).joinpath(name).open("rb") as file:
        return pd.read_csv(file)
