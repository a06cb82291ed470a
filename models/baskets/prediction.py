"""What a fit says of new baskets: their likelihood, their missing items, and substitutes."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy import sparse, special

from dppdist import GDPP

from ..fitting import as_count
from .batches import batches, index_vectors
from .data import Baskets, from_lists
from .labels import locate
from .likelihood import Law, Prior, given_size, of_group
from .posterior import Posterior

_BATCH_ENTRIES = 1 << 17
_MAX_SCORES = 1 << 24  # held at once, over draws and sets
_MAX_PAIRED_ITEMS = 1000


def _log_probs(law: Law, sets: Array, least: int, group: Array, with_size: bool) -> Array:
    logs = given_size(of_group(law, group), sets, least)
    return logs + law.log_size[group, (sets >= 0).sum(1)] if with_size else logs


def _scores(
    posterior: Posterior, matrix: sparse.csr_array, groups: np.ndarray, with_size: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some rows at a time, with each draw's log P(S), or log P(S | its size)."""
    sizes = np.diff(matrix.indptr)
    for batch in batches(sizes, groups, posterior.design.max_size, _BATCH_ENTRIES):
        sets = index_vectors(matrix[batch.padded], batch.width)
        logs = posterior.map(_log_probs, sets, batch.least, np.array(batch.group), with_size)
        yield batch.rows, np.asarray(logs)[:, : len(batch.rows)]


def _all_scores(posterior: Posterior, matrix: sparse.csr_array, groups: np.ndarray) -> np.ndarray:
    scores = np.empty((posterior.count, matrix.shape[0]))
    for rows, logs in _scores(posterior, matrix, groups):
        scores[:, rows] = logs
    return scores


def _summary(draws: np.ndarray, name: str, prob: float) -> dict[str, np.ndarray]:
    low, high = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    return {name: draws.mean(0), "low": low, "high": high}


def _require_prob(prob: float) -> None:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9, but is {prob}.")


def _one_basket(posterior: Posterior, basket: Any, group: Any) -> Baskets:
    if group is not None and posterior.groups is None:
        raise ValueError(f"group is {group!r}, but this fit has no groups.")
    return posterior.read(from_lists([basket], groups=None if group is None else {0: [group]}))


def log_likelihood(
    fit: Any, baskets: Any, *, num_draws: int = 200, prior: Prior | None = None
) -> pd.Series:
    """The log of each basket's posterior predictive probability, that of its size included.

    :param baskets: `Baskets`, or lists of labels. Items and groups are matched by name.

    >>> from dppdist.models import baskets
    >>> data = baskets.from_lists([["tea", "jam"], ["coffee", "jam"], ["jam"]] * 30)
    >>> fitted = baskets.fit(data, rank=2, num_chains=1)
    >>> round(float(np.exp(log_likelihood(fitted, [["jam"]])[0])), 1)
    0.3
    """
    posterior = Posterior(fit, prior, num_draws)
    data = posterior.read(baskets)
    if (data.sizes < posterior.design.min_size).any():
        raise ValueError(
            "Some baskets are empty, but the fit is of a long table, which cannot show how often "
            "that happens. Leave them out, or fit baskets from from_lists."
        )
    means = np.empty(len(data))
    for rows, logs in _scores(posterior, data.matrix, data.group_codes, with_size=True):
        means[rows] = special.logsumexp(logs, axis=0) - np.log(len(logs))
    return pd.Series(means, data.ids, name="log_likelihood")


def _next_items(posterior: Posterior, data: Baskets) -> np.ndarray:
    """P(the one missing item is i), of shape (draws, baskets, items)."""
    if (data.sizes >= posterior.design.max_size).any():
        raise ValueError(f"A basket has {data.sizes.max():,} items, so there is no room for more.")
    rows, items = np.nonzero(~data.matrix.toarray())
    added = sparse.eye_array(len(data.items), dtype=bool, format="csr")[items]
    logs = np.full((posterior.count, *data.matrix.shape), -np.inf)
    logs[:, rows, items] = _all_scores(posterior, data.matrix[rows] + added, data.group_codes[rows])
    return special.softmax(logs, axis=-1)


def _item_rates(law: Law, mask: Array, group: Array) -> Array:
    """P(i ∈ S | the items of ``mask`` are in S), whatever the size of S."""
    law = of_group(law, group)
    sizes = (law.log_shares + law.log_size)[:, None]
    segments = GDPP.from_size_marginal(law.kernel, jax.nn.softmax(sizes))
    weights = jax.nn.softmax(jax.nn.logsumexp(sizes, -1) + segments.log_inclusion_prob(mask), 0)
    return jnp.tensordot(weights, segments.condition(mask).mean, 2)


def complete(
    fit: Any,
    basket: Any,
    *,
    missing: str = "one",
    group: Any = None,
    prob: float = 0.9,
    num_draws: int = 200,
    prior: Prior | None = None,
) -> pd.DataFrame:
    """The chance that each other item belongs in an unfinished basket, most likely first.

    The columns are the posterior mean, and the ends of a central interval of probability ``prob``.

    :param basket: the labels of the items so far.
    :param missing: "one" if exactly one item is to come, so that the chances sum to one; or "any".

    >>> from dppdist.models import baskets
    >>> data = baskets.from_lists([["tea", "jam"], ["coffee", "jam"], ["jam"]] * 30)
    >>> complete(baskets.fit(data, rank=2, num_chains=1), ["tea"]).index.tolist()
    ['jam', 'coffee']
    """
    _require_prob(prob)
    if missing not in ("one", "any"):
        raise ValueError(f"missing must be 'one' or 'any', but is {missing!r}.")
    posterior = Posterior(fit, prior, num_draws)
    data = _one_basket(posterior, basket, group)
    mask = data.matrix.toarray()[0]
    if missing == "one":
        draws = _next_items(posterior, data)[:, 0]
    else:
        draws = np.asarray(posterior.map(_item_rates, mask, np.array(data.group_codes[0])))
    table = pd.DataFrame(_summary(draws, "probability", prob), posterior.items)
    return table[~mask].sort_values("probability", ascending=False, kind="stable")


def next_item_probs(
    fit: Any, baskets: Any, *, num_draws: int = 200, prior: Prior | None = None
) -> pd.DataFrame:
    """The means of `complete` for many baskets: a row for each, and a column for each item.

    >>> from dppdist.models import baskets
    >>> data = baskets.from_lists([["tea", "jam"], ["coffee", "jam"], ["jam"]] * 30)
    >>> fitted = baskets.fit(data, rank=2, num_chains=1)
    >>> next_item_probs(fitted, [["tea"], ["coffee"]]).idxmax(axis=1).tolist()
    ['jam', 'jam']
    """
    posterior = Posterior(fit, prior, num_draws)
    data = posterior.read(baskets)
    probs = np.empty(data.matrix.shape)
    # A basket holds a score for each draw and item, and a copy of itself for each item.
    costs = np.cumsum((posterior.count + data.sizes) * len(data.items)) // _MAX_SCORES
    for rows in pd.Series(costs).groupby(costs).indices.values():
        probs[rows] = _next_items(posterior, data[rows]).mean(0)
    return pd.DataFrame(probs, data.ids, posterior.items)


def _pairs(posterior: Posterior, item: Any, among: int) -> np.ndarray:
    """Item numbers of shape (pairs, 2)."""
    if item is not None:
        own = locate([item], posterior.items, "item", "Pass one of them.")[0]
        others = np.delete(np.arange(len(posterior.items)), own)
        return np.column_stack([np.full_like(others, own), others])
    if min(as_count(among, "among", 2), len(posterior.items)) > _MAX_PAIRED_ITEMS:
        raise ValueError(f"among is limited to {_MAX_PAIRED_ITEMS:,}. Ask for one item at a time.")
    frequent = np.sort(np.argsort(-posterior.data["item_count"].to_numpy(), kind="stable")[:among])
    return frequent[np.column_stack(np.triu_indices(len(frequent), 1))]


def substitutes(
    fit: Any,
    item: Any = None,
    *,
    among: int = 200,
    group: Any = None,
    prob: float = 0.9,
    num_draws: int = 200,
    prior: Prior | None = None,
) -> pd.DataFrame:
    """Pairs of items by their lift, the strongest substitutes first.

    The lift is the chance that a basket of two is this pair, over that chance for independent items
    of the same popularity. It is 0 for perfect substitutes, and above 1 for items that go together.

    :param item: pair this one with all the others. By default, all pairs ``among`` so many of the
        most frequent items.
    :param group: by default, the one with most baskets.

    >>> from dppdist.models import baskets
    >>> data = baskets.from_lists([["tea", "jam"], ["coffee", "jam"], ["jam"]] * 30)
    >>> substitutes(baskets.fit(data, rank=2, num_chains=1)).index[0]
    ('coffee', 'tea')
    """
    _require_prob(prob)
    posterior = Posterior(fit, prior, num_draws)
    if group is None and posterior.groups is not None:
        group = posterior.groups[posterior.design.group_sizes.argmax()]
    code = _one_basket(posterior, [], group).group_codes[0]
    pairs = _pairs(posterior, item, among)
    singles = sparse.eye_array(len(posterior.items), dtype=bool, format="csr")
    popularity = posterior.draws["popularity"].reshape(posterior.count, -1, singles.shape[0])[
        :, code
    ]
    log_total = np.log(
        np.sum(popularity[:, 1:] * np.cumsum(popularity, 1)[:, :-1], 1, keepdims=True)
    )

    parts, sets = [], singles[pairs[:, 0]] + singles[pairs[:, 1]]
    for rows, logs in _scores(posterior, sets, np.full(len(pairs), code)):
        independent = np.log(popularity[:, pairs[rows]]).sum(-1) - log_total
        parts.append(pd.DataFrame(_summary(np.exp(logs - independent), "lift", prob), rows))
    index = pd.MultiIndex([posterior.items] * 2, pairs.T, names=["item", "other"])
    table = pd.concat(parts).sort_index().set_axis(index.remove_unused_levels())
    return table.sort_values("lift", kind="stable")
