"""Stochastic variational inference, with an independent normal for each unconstrained parameter."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import util
from scipy import sparse
from tqdm.auto import tqdm

from ..fitting import as_count, as_key
from .batches import batches, index_vectors
from .data import Baskets
from .design import Design
from .likelihood import Law, Prior, draw_law, given_size, of_group, report

Arrays = dict[str, Any]

_MINIBATCH_ENTRIES = 1 << 15
_LEARNING_RATE = 0.05
_FIRST_LOG_SD = -3.0
_FIRST_SCATTER = 0.3


class _Objective:
    """The model on all the data or on a minibatch, and the arguments for each step of an epoch."""

    def __init__(self, prior: Prior, design: Design, data: Baskets) -> None:
        self.prior, self.design, self.data = prior, design, data
        kernels = design.num_segments * max(design.num_groups, 1)
        small = design.num_items <= 128 and kernels * design.num_items**2 <= 1 << 18
        self.whole = small and data.matrix.nnz <= 500_000
        counts = sparse.coo_array((np.ones(len(data)), (data.group_codes, data.sizes)))
        counts.sum_duplicates()
        self.size_counts = counts

    def __call__(self, sets: Any, weights: Any, least: int, group: Any) -> None:
        law, counts = draw_law(self.prior, self.design), self.size_counts
        # The sizes are cheap to take all at once, and a batch has too narrow a view of them.
        numpyro.factor("sizes", counts.data @ law.log_size[counts.row, counts.col])
        numpyro.factor("items", jnp.sum(weights * self._given_size(law, sets, least, group)))

    def _given_size(self, law: Law, sets: Any, least: int, group: Any) -> Array:
        if not self.whole:
            return given_size(of_group(law, group), sets, least)
        # As constants, equal baskets are merged and the rest sorted by size, once.
        sets = index_vectors(self.data.matrix, self.design.largest)
        return given_size(law, sets, least, self.data.group_codes)

    def epoch(self, rng: np.random.Generator) -> list[Callable[[], tuple]]:
        if self.whole:
            return [lambda: (None, 1.0, 0, None)]
        data = self.data[rng.permutation(len(self.data))]
        parts = list(
            batches(data.sizes, data.group_codes, self.design.largest, _MINIBATCH_ENTRIES, True)
        )

        def arguments(number: int) -> tuple:
            batch = parts[number]
            weights = float(len(parts)) * (np.arange(batch.length) < len(batch.rows))
            sets = index_vectors(data.matrix[batch.padded], batch.width)
            return sets, weights, batch.least, np.array(batch.group)

        return [functools.partial(arguments, number) for number in rng.permutation(len(parts))]

    def steps(self, rng: np.random.Generator) -> Iterator[tuple]:
        while True:
            yield from (arguments() for arguments in self.epoch(rng))

    def start(self, rng: np.random.Generator) -> Arrays:
        """Unconstrained values: the popularities from the counts, and the rest near zero."""

        def unconstrained(key: Array) -> Arrays:
            sites = handlers.trace(handlers.seed(draw_law, key)).get_trace(self.prior, self.design)
            return {
                name: biject_to(site["fn"].support).inv(site["value"])
                for name, site in sites.items()
                if site["type"] == "sample" and not site["is_observed"]
            }

        shapes = jax.eval_shape(unconstrained, jax.random.key(0))
        start = {name: rng.normal(0, _FIRST_SCATTER, x.shape) for name, x in shapes.items()}
        logs = np.log(self.data.matrix.sum(0) + 0.5)
        if np.shape(start.get("_popularity", 0)) == logs.shape:
            start["_popularity"] = logs - logs.mean()
        return start


def _stepper(objective: _Objective, like: Arrays, optimizer: Any) -> Callable[..., Any]:
    """One step on a guide, which is a row of means and a row of log standard deviations."""

    def loss(guide: Array, noise: Array, arguments: tuple) -> Array:
        point = ravel_pytree(like)[1](guide[0] + jnp.exp(guide[1]) * noise)
        entropy = guide[1].sum() + len(noise) * np.log(2 * np.pi * np.e) / 2
        return util.potential_energy(objective, arguments, {}, point) - entropy

    @eqx.filter_jit
    def step(guide: Array, state: Any, noise: Array, arguments: tuple) -> tuple[Array, Any, Array]:
        value, slopes = jax.value_and_grad(loss)(guide, noise, arguments)
        finite = jnp.isfinite(slopes).all()
        changes, state = optimizer.update(jnp.where(finite, slopes, 0.0), state)
        return guide + changes, state, jnp.where(finite, -value, jnp.nan)

    return step


def _site_values(prior: Prior, design: Design, like: Arrays, points: np.ndarray) -> Arrays:
    """The value of every site at unconstrained points of shape (chains, draws, parameters)."""

    def reported() -> None:
        report(draw_law(prior, design), design)

    def values(flat: Array) -> Arrays:
        point = ravel_pytree(like)[1](flat)
        return util.constrain_fn(reported, (), {}, point, return_deterministic=True)

    draws = jax.jit(lambda flat: lax.map(values, flat))(np.concatenate(points))
    return {k: np.asarray(x).reshape(points.shape[:2] + x.shape[1:]) for k, x in draws.items()}


def run_svi(
    prior: Prior,
    design: Design,
    data: Baskets,
    *,
    key: Array | int | None = None,
    num_steps: int | None = None,
    num_samples: int = 200,
    num_chains: int | None = None,
    progress_bar: bool | None = None,
) -> tuple[Arrays, np.ndarray]:
    """Draws of every site, with axes for chain and draw, and each chain's ELBO at every step.

    A chain is a run from a start of its own. Runs may end in different modes.
    """
    objective = _Objective(prior, design, data)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    epoch = len(objective.epoch(rng))
    if num_steps is None:
        num_steps = max(1000, 10 * epoch, min(30 * epoch, 10_000))
    if num_chains is None:
        num_chains = 4 if objective.whole else 1
    num_samples = as_count(num_samples, "num_samples", 1)
    elbos = np.empty((as_count(num_chains, "num_chains", 1), as_count(num_steps, "num_steps", 1)))
    starts = [objective.start(rng) for _ in elbos]
    # Adam must remember a gradient's scale for several epochs, or it underrates a rare batch.
    rate = optax.cosine_decay_schedule(_LEARNING_RATE, num_steps)
    optimizer = optax.adam(rate, b2=1 - 1 / max(100, 5 * epoch))
    step, points = _stepper(objective, starts[0], optimizer), []

    hidden = None if progress_bar is None else not progress_bar
    with tqdm(total=elbos.size, desc="SVI", disable=hidden) as bar:
        for start, elbo in zip(starts, elbos, strict=True):
            mean = np.concatenate([x.ravel() for x in jax.tree.leaves(start)])
            guide = jax.device_put(np.stack([mean, np.full_like(mean, _FIRST_LOG_SD)]))
            state = optimizer.init(guide)
            for number, arguments in zip(range(num_steps), objective.steps(rng), strict=False):
                noise = rng.normal(size=len(mean))
                guide, state, elbo[number] = step(guide, state, noise, arguments)
                bar.update()
            _require_finite(elbo)
            mean, log_sd = np.asarray(guide)
            points.append(rng.normal(mean, np.exp(log_sd), (num_samples, len(mean))))
    return _site_values(prior, design, starts[0], np.array(points)), elbos


def _require_finite(elbo: np.ndarray) -> None:
    if np.mean(~np.isfinite(elbo)) > 0.01:
        raise ValueError(
            "The log-density or its gradient is not finite in more than 1% of the steps. Check "
            "that the prior gives every basket a chance: a similarity of low rank needs a diagonal."
        )
