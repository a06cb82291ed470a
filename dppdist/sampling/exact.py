"""Exact k-DPP draws."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dppdist.sampling.tables import Tables


def _search(table: Array, row: Array, target: Array) -> Array:
    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        below = table[row, middle] < target
        return jnp.where(below, middle + 1, low), jnp.where(below, high, middle)

    low = jnp.zeros(target.shape, int)
    n = table.shape[1]
    return lax.fori_loop(0, n.bit_length(), halve, (low, low + n - 1))[1]


def _draw_one(tables: Tables, key: Array, size: Array) -> Array:
    width = tables.log_prefix.shape[0] - 1
    key, first = jax.random.split(key)
    active = jnp.arange(width) < size

    def pick(end: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        left, noise = step
        column = _search(tables.log_prefix, left, tables.log_prefix[left, end] - noise) - 1
        end = jnp.where(left <= size, column, end)
        return end, column

    steps = jnp.arange(width) + 1, jax.random.exponential(first, (width,))
    flat = lax.scan(pick, tables.log_prefix.shape[1] - 1, steps, reverse=True)[1]
    columns = jnp.unravel_index(flat, [u.shape[1] for u in tables.eigenvectors])

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        turn, count, items, projector = state
        noise = 1 - jax.random.uniform(jax.random.fold_in(key, turn), (len(columns) + 2, 8))
        slot = ((1 - noise[-1]) * size).astype(int)
        item, rows = jnp.zeros(8, int), jnp.ones((8, width))
        for f, (u, cdf) in enumerate(zip(tables.eigenvectors, tables.cdfs, strict=True)):
            part = _search(cdf, columns[f][slot], noise[f])
            item, rows = item * len(u) + part, rows * u[part[:, None], columns[f]]
        rows = jnp.where(active, rows, 0)
        residual = rows @ projector
        accept = (residual**2).sum(1) > noise[-2] * (rows**2).sum(1)
        j, hit = accept.argmax(), accept.any()
        v = jnp.where(hit, residual[j] / jnp.linalg.norm(residual[j]), 0)
        items = jnp.where(hit, items.at[count].set(item[j]), items)
        return turn + 1, count + hit, items, projector - jnp.outer(v, v)

    start = jnp.array(0), jnp.array(0), jnp.full(width, 2**31 - 1), jnp.eye(width)
    _, count, items, _ = lax.while_loop(lambda s: (s[1] < size) & (s[0] < 100 * width), step, start)
    return jnp.where(count == size, jnp.where(active, jnp.sort(items), -1), -2).astype(jnp.int32)


def draw(tables: Tables, key: Array, sizes: Array) -> Array:
    """(B, width) sorted item indices padded with -1; a row that failed is all -2."""
    keys = jax.random.split(key, len(sizes))
    return lax.map(lambda x: _draw_one(tables, *x), (keys, sizes), batch_size=32)
