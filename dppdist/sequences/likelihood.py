"""log P of whole sequences. Given the data, the segments are independent, so there is no loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._numerics.tracing import compiled, is_concrete, round_up
from .factors import log_factors
from .model import Model, before
from .segments import Segments

_MIN_WORK = 5000  # below this, a second route is not worth its compilation


def room_for(segments: Segments, sizes: np.ndarray) -> tuple[int, ...]:
    """For each group, a size that no choice in it is above: one of few, to share compilations."""
    pairs = zip(segments.largest(sizes), segments.widths, strict=True)
    return tuple(min(round_up(max(size, 2), 2), width) for size, width in pairs)


def segment_logs(
    model: Model, cells: Array, masks: Array, past: Array | None, tops: tuple[int, ...]
) -> Array:
    """(B, T): log P(x_t | the choices of ``past``, or else of ``masks``, before t)."""
    chosen, course = model.segments.table(masks), model.course(cells)
    earlier = chosen if past is None else model.segments.table(past)
    sizes, counts = chosen.sum(-1), before(earlier.sum(-1))
    enough = sizes if course is None else jnp.maximum(sizes, course.last_relevant(counts))
    logs, reach = log_factors(model, cells, chosen[:, :, None], enough, tops, earlier[:, :, None])
    logs = logs[..., 0, 0]
    if course is not None:
        table = course.log_probs(counts, reach[..., 0], model.segments.longest)
        own = sizes[..., None] == jnp.arange(model.segments.longest + 1)
        logs += jnp.where(own, table, 0.0).sum(-1)
    return jnp.where(logs > -jnp.inf, logs, -jnp.inf)


@compiled
def _known_logs(
    model: Model, cells: Array, masks: Array, past: Array | None, *, tops: tuple[int, ...]
) -> Array:
    return segment_logs(model, cells, masks, past, tops)


@compiled
def _traced_logs(model: Model, cells: Array, masks: Array, past: Array | None) -> Array:
    """Most choices are far smaller than their segments, which is then known only at run time."""
    segments = model.segments
    narrow = tuple(min(width, max(4, width // 8)) for width in segments.widths)
    wide = functools.partial(segment_logs, tops=segments.widths)
    if 2 * max(narrow) > segments.longest or masks.size * segments.longest < _MIN_WORK:
        return wide(model, cells, masks, past)
    sizes = segments.table(jnp.stack(jax.tree.leaves((masks, past)))).sum(-1)
    usual = functools.partial(segment_logs, tops=narrow)
    fits = jnp.all(sizes <= segments.room(narrow))
    return lax.cond(fits, usual, jax.checkpoint(wide), model, cells, masks, past)


def log_probs(model: Model, cells: Array, masks: Array, past: Array | None = None) -> Array:
    """`segment_logs` for boolean ``masks`` (B, N). Concrete ones show how large the choices are."""
    if not is_concrete(masks, past):
        return _traced_logs(model, cells, masks, past)
    sizes = model.segments.sizes(np.stack(jax.tree.leaves((masks, past))))
    return _known_logs(model, cells, masks, past, tops=room_for(model.segments, sizes))
