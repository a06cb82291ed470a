"""Effective samples a second on the quickstart's model, against the same model written by hand.

The peer is too slow for a whole run. So NUTS is adapted once, and every side continues that one
chain with the same key. They must then make the same draws, so chance cannot favour a side.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import potential_energy

from dppdist import encode_long
from dppdist.datasets import load_groceries
from examples import quickstart
from examples.quickstart import MAX_SIZE

from . import hand_written
from .timing import Row, check_agreement

KEY = jax.random.key(0)
TURNS, DRAWS_A_TURN = 10, 20
PEERS = {"hand-written": 20, "hand-written, equal baskets merged": 2}  # and their targets


def by_hand(kinds: np.ndarray, padded: tuple[Array, Array], counts: Any) -> None:
    size = numpyro.sample("size", dist.Dirichlet(jnp.ones(MAX_SIZE)))
    popularity = numpyro.sample("popularity", dist.ZeroSumNormal(1.0, kinds.shape))
    rho = numpyro.sample("rho", dist.Uniform().expand([kinds.max() + 1]).to_event())
    similarity = jnp.where(np.eye(len(kinds)), 1.0, (kinds[:, None] == kinds) * rho[kinds])
    quality = jnp.exp(popularity / 2)
    matrix = quality[:, None] * similarity * quality
    factors = jnp.log(size) - hand_written.log_polynomials(matrix, MAX_SIZE)[1:]
    logs = hand_written.log_minors(matrix, padded) + factors[padded[1].sum(1) - 1]
    numpyro.factor("y", (counts * logs).sum())


class Side:
    """One model's chain, which runs a turn at a time and keeps its own clock."""

    def __init__(self, model: Callable[..., None], args: tuple, state: Any) -> None:
        self.state, self.seconds, self.gradients = state, 0.0, 0
        self.turns: list[Any] = []
        potential = functools.partial(potential_energy, model, args, {})
        self.at_start = jax.jit(jax.value_and_grad(potential))(state.z)

        def turn(state: Any) -> Any:
            sampler = NUTS(potential_fn=potential)
            sampler.init(KEY, 0, state.z)

            def step(state: Any, _: None) -> tuple[Any, Any]:
                state = sampler.sample(state, (), {})
                return state, (state.z, state.num_steps)

            return lax.scan(step, state, length=DRAWS_A_TURN)

        start = time.perf_counter()
        self.turn = jax.jit(turn).lower(state).compile()
        self.compile_seconds = time.perf_counter() - start

    def advance(self) -> None:
        start = time.perf_counter()
        self.state, (z, steps) = jax.block_until_ready(self.turn(self.state))
        self.seconds += time.perf_counter() - start
        self.gradients += int(steps.sum())
        self.turns.append(np.concatenate(list(z.values()), axis=1))

    @property
    def draws(self) -> np.ndarray:
        return np.concatenate(self.turns)

    @property
    def ess_per_second(self) -> float:
        """For the worst of the coordinates that NUTS moves in."""
        return float(effective_sample_size(self.draws[None]).min()) / self.seconds


def run() -> Iterator[Row]:
    table = load_groceries()
    baskets, products = encode_long(table["basket"], table["product"])
    kinds, _ = table.groupby("product")["type"].first()[products].factorize()
    sampler = NUTS(quickstart.gdpp)
    warmup = MCMC(sampler, num_warmup=quickstart.WARMUP, num_samples=1, progress_bar=False)
    warmup.warmup(KEY, kinds, baskets)
    state, width = warmup.post_warmup_state, int(baskets.sum(1).max())

    ours = Side(quickstart.gdpp, (kinds, baskets), state)
    peers = [
        Side(by_hand, (kinds, hand_written.pad(sets, width), counts), state)
        for sets, counts in ((baskets, 1), np.unique(baskets, axis=0, return_counts=True))
    ]
    for _ in range(TURNS):
        for side in (ours, *peers):
            side.advance()

    for (name, target), peer in zip(PEERS.items(), peers, strict=True):
        check_agreement(ours.at_start, peer.at_start)
        check_agreement(ours.draws, peer.draws, 1e-5)
        ratio = ours.ess_per_second / peer.ess_per_second
        yield {
            "peer": name,
            "ess_per_s": ours.ess_per_second,
            "peer_ess_per_s": peer.ess_per_second,
            "ratio": ratio,
            "target": target,
            "met": ratio >= target,
            "gradient_ms": 1e3 * ours.seconds / ours.gradients,
            "peer_gradient_ms": 1e3 * peer.seconds / peer.gradients,
            "compile_s": ours.compile_seconds,
            "peer_compile_s": peer.compile_seconds,
        }


def headline(rows: list[Row]) -> dict[str, float]:
    return {"ratio": rows[0]["ratio"]}
