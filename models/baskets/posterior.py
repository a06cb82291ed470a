"""A fit, read back as a law for each draw."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd
from jax import lax
from numpyro import handlers
from scipy import sparse

from dppdist.diagnostics import groups_of

from ..fitting import as_count
from . import priors
from .data import Baskets, from_lists
from .design import Design, from_dataset, require_sizes_within_limit
from .labels import as_index, locate
from .likelihood import Prior, draw_law

_READ_ALL = "Read all the baskets at once and then split them, so that the fit knows every name."


@eqx.filter_jit
def _over_draws(
    function: Callable[..., Any], prior: Prior, design: Design, draws: Any, args: tuple
) -> Any:
    def one(draw: dict[str, Any]) -> Any:
        return function(handlers.substitute(draw_law, draw)(prior, design), *args)

    return lax.map(one, draws)


class Posterior:
    """Up to ``num_draws`` draws of a fit, spread evenly over its chains."""

    def __init__(self, fit: Any, prior: Prior | None, num_draws: int) -> None:
        groups = groups_of(fit)
        if fit.attrs.get("model") != "baskets":
            raise ValueError("This is not a fit of baskets. Pass what baskets.fit returned.")
        if prior is None and fit.attrs["prior"] != "default":
            raise ValueError(
                f"This fit has a prior of its own, {fit.attrs['prior']}. Pass it here as prior."
            )
        self.prior, self.data = prior or priors.prior, groups["constant_data"]
        self.design = from_dataset(self.data)
        self.items = as_index(self.data.indexes["item"]).rename("item")
        self.groups = as_index(self.data.indexes["group"]) if self.design.num_groups else None
        chains, draws = groups["posterior"]["mean_size"].shape[:2]
        self.count = min(as_count(num_draws, "num_draws", 1), chains * draws)
        chosen = np.divmod(np.arange(self.count) * chains * draws // self.count, draws)
        sites = {**groups["posterior"].data_vars, **groups.get("latent", {})}
        self.draws = {name: values.to_numpy()[chosen] for name, values in sites.items()}

    def map(self, function: Callable[..., Any], *args: Any, draws: slice = slice(None)) -> Any:
        """function(law, *args) for each draw, stacked. Python numbers in ``args`` are static."""
        some = {name: values[draws] for name, values in self.draws.items()}
        return _over_draws(function, self.prior, self.design, some, args)

    def group_codes(self, groups: pd.Index | None, codes: np.ndarray) -> np.ndarray:
        """The fit's number for each basket's group."""
        if self.groups is None:
            return np.zeros_like(codes)
        if groups is None:
            raise ValueError(
                f"This fit has groups, such as {self.groups.tolist()[0]!r}. Say which group each "
                "basket is in."
            )
        return locate(groups[codes], self.groups, "groups", _READ_ALL)

    def read(self, baskets: Any) -> Baskets:
        """`Baskets` or lists of labels, with the fit's numbers for items and groups."""
        data = baskets if isinstance(baskets, Baskets) else from_lists(baskets)
        require_sizes_within_limit(data)
        used, places = np.unique(data.matrix.indices, return_inverse=True)
        fix = f"{_READ_ALL} Or list every item on offer in its `items`."
        columns = locate(data.items[used], self.items, "items", fix)[places]
        parts = data.matrix.data, columns, data.matrix.indptr
        return dataclasses.replace(
            data,
            matrix=sparse.csr_array(parts, (len(data), len(self.items))),
            items=self.items,
            group_codes=self.group_codes(data.groups, data.group_codes),
            groups=self.groups,
        )
