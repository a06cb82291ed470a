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
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import util
from scipy import sparse
from tqdm.auto import tqdm

from ..fitting import as_count, as_generator
from .batches import Batch, batches, index_vectors
from .data import Baskets
from .design import Design
from .guides import Arrays, Guide, choose_guide
from .likelihood import Law, Prior, draw_law, given_size, of_group, report

_MINIBATCH_ENTRIES = 1 << 15
_LEARNING_RATE = 0.05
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

    def _batches(self, data: Baskets) -> list[Batch]:
        largest = self.design.largest
        return list(batches(data.sizes, data.group_codes, largest, _MINIBATCH_ENTRIES, True))

    def turns(self) -> np.ndarray | None:
        """The number of each group's minibatches in an epoch, if there are minibatches."""
        if self.whole:
            return None
        groups = [batch.group for batch in self._batches(self.data)]
        return np.bincount(groups, minlength=self.design.num_groups)

    def epoch(self, rng: np.random.Generator) -> list[Callable[[], tuple]]:
        if self.whole:
            return [lambda: (None, 1.0, 0, None)]
        data = self.data[rng.permutation(len(self.data))]
        parts = self._batches(data)

        def arguments(number: int) -> tuple:
            batch = parts[number]
            weights = float(len(parts)) * (np.arange(batch.length) < len(batch.rows))
            sets = index_vectors(data.matrix[batch.padded], batch.width)
            return sets, weights, batch.least, np.array(batch.group)

        return [functools.partial(arguments, int(number)) for number in rng.permutation(len(parts))]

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


def _adam(num_steps: int, epoch: int) -> Any:
    # It must remember a gradient's scale for several epochs, or it underrates a rare batch.
    rate = optax.cosine_decay_schedule(_LEARNING_RATE, num_steps)
    return optax.adam(rate, b2=1 - 1 / max(100, 5 * epoch))


def _stepper(objective: _Objective, guide: Guide, optimizer: Any) -> Callable[..., Any]:
    """One step on the guide's parameters."""

    def loss(values: Array, noise: Array, arguments: tuple) -> Array:
        point = guide.point(values, noise)
        entropy = guide.entropy(values, point, group=arguments[-1])
        return util.potential_energy(objective, arguments, {}, point) - entropy

    @eqx.filter_jit
    def step(values: Array, state: Any, noise: Array, arguments: tuple) -> tuple[Array, Any, Array]:
        value, slopes = jax.value_and_grad(loss)(values, noise, arguments)
        finite = jnp.isfinite(slopes).all()
        changes, state = optimizer.update(jnp.where(finite, slopes, 0.0), state)
        return values + guide.pace * changes, state, jnp.where(finite, -value, jnp.nan)

    return step


def _site_values(prior: Prior, design: Design, guide: Guide, runs: list[tuple]) -> Arrays:
    """Every site, with axes for chain and draw, from each run's parameters and rows of noise."""

    def reported() -> None:
        report(draw_law(prior, design), design)

    @jax.jit
    def draw(values: Array, noises: Array) -> Arrays:
        def one(noise: Array) -> Arrays:
            point = guide.point(values, noise)
            return util.constrain_fn(reported, (), {}, point, return_deterministic=True)

        return lax.map(one, noises)

    return jax.tree.map(lambda *parts: np.stack(parts), *(draw(*run) for run in runs))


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
    rng = as_generator(key)
    epoch = len(objective.epoch(rng))
    if num_steps is None:
        num_steps = max(1000, 10 * epoch, min(30 * epoch, 10_000))
    if num_chains is None:
        num_chains = 4 if objective.whole else 1
    num_samples = as_count(num_samples, "num_samples", 1)
    elbos = np.empty((as_count(num_chains, "num_chains", 1), as_count(num_steps, "num_steps", 1)))
    starts = [objective.start(rng) for _ in elbos]
    guide, optimizer = choose_guide(starts[0], objective.turns()), _adam(num_steps, epoch)
    step, runs = _stepper(objective, guide, optimizer), []

    hidden = None if progress_bar is None else not progress_bar
    with tqdm(total=elbos.size, desc="SVI", disable=hidden) as bar:
        for start, elbo in zip(starts, elbos, strict=True):
            values = jax.device_put(guide.first(start))
            state = optimizer.init(values)
            for number, arguments in zip(range(num_steps), objective.steps(rng), strict=False):
                noise = rng.normal(size=values.shape[1])
                values, state, elbo[number] = step(values, state, noise, arguments)
                bar.update()
            _require_finite(elbo)
            runs.append((values, rng.normal(size=(num_samples, values.shape[1]))))
    return _site_values(prior, design, guide, runs), elbos


def _require_finite(elbo: np.ndarray) -> None:
    if np.mean(~np.isfinite(elbo)) > 0.01:
        raise ValueError(
            "The log-density or its gradient is not finite in more than 1% of the steps. Check "
            "that the prior gives every basket a chance: a similarity of low rank needs a diagonal."
        )
