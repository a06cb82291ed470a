"""Held-out log-likelihood and basket completion on ten categories of Amazon baby registries.

The data (Gillenwater, Kulesza, Fox and Taskar, 2014) state no licence, so they are not shipped.
DPPDIST_DATA names a folder that holds baby_registries/<category>.npz, with the masks under "X".

The test rows are those with row % 5 == 4. The setting, and the default priors, were chosen by
fitting the rows with row % 5 < 3 and scoring those with row % 5 == 3.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from dppdist import DPP
from dppdist.models import baskets

from .data import data_file
from .timing import Row

SEGMENTS = 4
CHAINS = 2
COMPLETION_DRAWS = 40

# Test log-likelihoods of an earlier point estimate: a GDPP with a similarity of rank 10 plus the
# identity, after 400 steps of Adam.
TARGETS = {
    "apparel": -9.751,
    "bath": -8.474,
    "carseats": -4.835,
    "diaper": -10.396,
    "feeding": -11.993,
    "furniture": -4.397,
    "gear": -8.998,
    "health": -7.409,
    "media": -8.226,
    "safety": -4.185,
}


def plain_dpp(design: baskets.Design) -> baskets.Law:
    """The same kernel with a free scale, and the law of the size that follows from it."""
    scale = numpyro.sample("log_scale", dist.Normal(-3.0, 3.0))
    law = baskets.Law(baskets.similarity_prior(design), baskets.popularity_prior(design) + scale, 0)
    return law._replace(log_size=jnp.log(jnp.maximum(DPP(law.kernel).size_probs, 1e-300)))


def hide_one(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The baskets of two or more items, each without a random one, and those items."""
    partial = masks[masks.sum(1) > 1].astype(bool)
    hidden = np.argmax(partial * np.random.default_rng(0).random(partial.shape), axis=1)
    partial[np.arange(len(partial)), hidden] = False
    return partial, hidden


def ranking(scores: np.ndarray, partial: np.ndarray, hidden: np.ndarray) -> tuple[float, float]:
    """The hidden item's mean percentile among the candidates, and how often it is in the top 5."""
    scores = np.where(partial, -np.inf, scores)
    own = scores[np.arange(len(scores)), hidden, None]
    ahead = (scores > own).sum(1) + ((scores == own).sum(1) - 1) / 2
    return 100 * float(np.mean(1 - ahead / (~partial).sum(1))), float(np.mean(ahead < 5))


def completion(fit: Any, train: np.ndarray, test: np.ndarray) -> Row:
    partial, hidden = hide_one(test)
    distinct, inverse = np.unique(partial, axis=0, return_inverse=True)
    probs = baskets.next_item_probs(fit, baskets.from_masks(distinct), num_draws=COMPLETION_DRAWS)
    ours = ranking(probs.to_numpy()[inverse], partial, hidden)
    popular = ranking(train.sum(0), partial, hidden)
    return {"mpr": ours[0], "mpr_popular": popular[0], "p5": ours[1], "p5_popular": popular[1]}


def held_out(
    data: baskets.Baskets, held: np.ndarray, segments: int = 1, prior: Any = baskets.prior
) -> tuple[Any, float]:
    """A fit to the other rows, and its mean log-likelihood on these."""
    fit = baskets.fit(data[~held], segments=segments, prior=prior, num_chains=CHAINS)
    return fit, float(baskets.log_likelihood(fit, data[held], prior=prior).mean())


def evaluate(category: str) -> Row:
    masks = np.load(data_file(f"baby_registries/{category}.npz", __doc__))["X"]
    held = np.arange(len(masks)) % 5 == 4
    data = baskets.from_masks(masks)
    fit, ours = held_out(data, held, segments=SEGMENTS)
    dpp = held_out(data, held, prior=plain_dpp)[1]
    return {
        "category": category,
        "ours": ours,
        "target": TARGETS[category],
        "plain_dpp": dpp,
        "margin": ours - max(TARGETS[category], dpp),
        "one_segment": held_out(data, held)[1],
        **completion(fit, masks[~held], masks[held]),
    }


def run() -> Iterator[Row]:
    return map(evaluate, TARGETS)


def headline(rows: list[Row]) -> Row:
    return {"worst_margin": min(row["margin"] for row in rows)}
