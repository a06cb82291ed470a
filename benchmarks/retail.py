"""The UK online retail table, from read_csv to a fit on all its products, with a fifth held out.

The data (Chen, Sain and Guo, 2012; CC0) are not shipped. DPPDIST_DATA names a folder that holds
retail/uk_online_retail.csv.gz, with the columns InvoiceNo, StockCode and Quantity.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dppdist.models import baskets

from .data import data_file
from .timing import Row, in_own_process, peak_mb

SETTINGS: dict[str, dict[str, Any]] = {
    "independent items": {"rank": 0},
    "default": {},
}


def read() -> baskets.Baskets:
    """Sales only. The products that were only ever returned or written off stay on offer."""
    path = data_file("retail/uk_online_retail.csv.gz", __doc__)
    table = pd.read_csv(path, dtype={"InvoiceNo": str, "StockCode": str})
    sales = table[(table["Quantity"] > 0) & ~table["InvoiceNo"].str.startswith("C")]
    return baskets.from_table(sales, "InvoiceNo", "StockCode", items=table["StockCode"].unique())


def evaluate(name: str) -> Row:
    start, cpu_start = time.perf_counter(), time.process_time()
    train, test = read().split()
    fit = baskets.fit(train, **SETTINGS[name])
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    scores = baskets.log_likelihood(fit, test).to_numpy()
    unseen = train.matrix.sum(0) == 0
    return {
        "model": name,
        **cost,
        "peak_mb": peak_mb(),
        "products": len(train.items),
        "largest_fitted": int(train.sizes.max()),
        "largest_held_out": int(test.sizes.max()),
        "with_new_product": int((test.matrix @ unseen).sum()),
        "impossible": int((~np.isfinite(scores)).sum()),
        "scores": scores,
    }


def run() -> Iterator[Row]:
    baseline = None
    for name in SETTINGS:
        row = in_own_process(evaluate, name)
        scores = row.pop("scores")
        baseline = scores if baseline is None else baseline
        gains = scores - baseline
        error = float(gains.std() / np.sqrt(len(gains)))
        yield {**row, "held_out": float(scores.mean()), "gain": float(gains.mean()), "se": error}


def headline(rows: list[Row]) -> Row:
    default = next(row for row in rows if row["model"] == "default")
    return {name: default[name] for name in ("seconds", "peak_mb", "gain")}
