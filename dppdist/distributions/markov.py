"""``sample_mcmc``: size the state, check or choose the chain, start it and run it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import logsumexp, softmax

from .._numerics.batching import WORKSPACE, over_batch
from .._numerics.sets import first_places, pack, to_masks
from .._numerics.tracing import compiled, eagerly, is_concrete, round_up
from ..kernels import checks
from ..kernels.structure import Structure
from ..mcmc import Chain, Exchange
from ..mcmc.growth import Growth, grow, start
from ..mcmc.loop import MAX_BLOCK, advance
from ..mcmc.state import State, Target, factorize, is_possible
from .supports import Observed, namespace

if TYPE_CHECKING:
    from .gdpp import GDPP

MAX_WIDTH = 2048
_NEGLIGIBLE = 28.0  # sizes that are this many nats less likely than the best get no slot
_SMALL_WIDTH = 32
_PILOTS = 8
_MAX_SCATTER = 2.0  # in nats. Past it, fewer than about one jump in ten crosses between two modes
_PROGRESS_PARTS = 50


class Batch(NamedTuple):
    """Targets, as a kernel and log-weights with the same batch axes, and a number for each."""

    kernel: Structure
    log_weights: Any
    numbers: Any

    def narrowed(self, width: int) -> "Batch":
        """With ``width`` slots."""
        with eagerly(self.log_weights):
            spare = [(0, 0)] * self.numbers.ndim + [(0, 1)]
            logs = jnp.pad(self.log_weights, spare, constant_values=-jnp.inf)
            return self._replace(log_weights=logs[..., : width + 1])


def _over_targets(function: Any, batch: Batch, key: Array, extra: Any = None) -> Any:
    """function(target, key, extra) for each member, in turn."""

    def apply(one: tuple[Batch, Any]) -> Any:
        (kernel, log_weights, number), extra = lax.stop_gradient(one)
        return function(Target(kernel, log_weights), jax.random.fold_in(key, number), extra)

    return over_batch(apply, (batch, extra), batch.numbers.ndim, WORKSPACE)


@compiled
def _pilots(batch: Batch, *, count: int) -> Growth:
    def growths(target: Target, key: Array, _: None) -> Growth:
        nothing = jnp.full(target.width, -1)
        return lax.map(lambda key: grow(target, key, nothing), jax.random.split(key, count))

    return _over_targets(growths, batch, jax.random.key(0))


def _upper_bounds(gains: np.ndarray, left: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Bounds on log e_k for ``sizes`` past a growth's depth.

    By Hadamard's inequality, e_k R^k <= Π_t (1 + R gains_t) exp(R left) for every R. The best
    R · left lies between k - depth and k.
    """
    grid = 1.05 ** np.arange(int(np.log(sizes.max(initial=1)) / np.log(1.05)) + 2)
    log_radii = np.log(grid) - np.log(np.where(left > 0, left, 1.0))[..., None]
    with np.errstate(divide="ignore"):
        totals = grid + np.logaddexp(0, log_radii[..., None] + np.log(gains)[..., None, :]).sum(-1)
    tried = (np.searchsorted(grid, sizes - share * gains.shape[-1]) for share in (0, 0.5, 0.8, 1))
    bounds = np.min([totals[..., i] - sizes * log_radii[..., i] for i in tried], axis=0)
    return np.where(left[..., None] > 0, bounds, -np.inf)


def _require_room(width: int, num_items: int) -> None:
    if width > MAX_WIDTH or width * num_items > checks.MAX_DENSE**2:
        raise ValueError(
            f"A chain on sets of up to {width:,} out of {num_items:,} items is past the limits of "
            f"{MAX_WIDTH:,} items and {checks.MAX_DENSE**2:,} for the product. Use a GDPP with a "
            "smaller max_size; under tracing, that alone bounds the size."
        )


def rough_log_masses(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Estimates of log π(k) e_k for a concrete batch, up to the last size that may matter.

    With them comes the scatter of one growth's estimate, relative to the likeliest size. It is
    measured only if π has a gap or a dip, behind which a mode could hide.
    """
    log_weights = np.asarray(batch.log_weights)
    largest = log_weights.shape[-1] - 1
    depth = max(min(largest, _SMALL_WIDTH), 1)
    count = 1 if _is_log_concave(log_weights) else _PILOTS
    while True:
        _require_room(depth, batch.kernel.num_items)
        _, logs, gains, left = map(np.asarray, _pilots(batch.narrowed(depth), count=count))
        if not np.isfinite(gains.sum() + left.sum()):
            raise ValueError("The kernel has entries that are NaN or infinite.")
        logs = logs[..., : largest + 1]
        masses = log_weights[..., : depth + 1] + logsumexp(logs, axis=-2) - np.log(count)
        logs = np.ma.masked_invalid(logs)
        likeliest = np.take_along_axis(logs, masses.argmax(-1)[..., None, None], axis=-1)
        scatter = (logs - likeliest).std(-2).filled(0.0)
        # An estimate with a heavy tail is typically too low by half its variance.
        beyond = _upper_bounds(gains, left, np.arange(depth + 1, largest + 1)).min(-2)
        hopes = np.concatenate([masses + scatter**2, log_weights[..., depth + 1 :] + beyond], -1)
        matter = hopes > masses.max(-1, keepdims=True) - _NEGLIGIBLE
        last = int(np.flatnonzero(matter.reshape(-1, largest + 1).any(0)).max(initial=0))
        if last <= depth:
            kept = slice((largest if largest <= _SMALL_WIDTH else last) + 1)
            return masses[..., kept], scatter[..., kept]
        depth = min(2 * depth, largest)


def rough_size_probs(batch: Batch) -> np.ndarray:
    masses, _ = rough_log_masses(batch)
    spare = batch.log_weights.shape[-1] - masses.shape[-1]
    return np.pad(softmax(masses, axis=-1), [(0, 0)] * batch.numbers.ndim + [(0, spare)])


def _check_reach(chain: Chain, possible: np.ndarray, num_items: int) -> None:
    """Refuse a chain that cannot get between all the ``possible`` (..., W + 1) sizes."""
    for row in np.unique(possible.reshape(-1, possible.shape[-1]), axis=0):
        sizes = np.flatnonzero(row)
        gaps = np.flatnonzero(np.diff(sizes) > 1)
        if len(sizes) > 1 and not chain.changes_size:
            reason = f"it never changes the size, and π allows both {sizes[0]} and {sizes[1]}"
        elif len(gaps):
            low, high = sizes[gaps[0] : gaps[0] + 2]
            reason = f"it changes the size by one, and π has a gap between {low} and {high}"
        elif len(sizes) == 1 and 0 < sizes[0] < num_items and not chain.swaps:
            reason = f"each of its moves changes the size, and π allows only {sizes[0]}"
        else:
            continue
        raise ValueError(
            f"{type(chain).__name__} cannot reach the whole support: {reason}. The default of "
            "sample_mcmc, chain=None, can."
        )


def _is_log_concave(log_weights: np.ndarray) -> bool:
    """Whether π has no gap and no dip. Then the size law has neither, since e_k has none."""
    finite = log_weights > -np.inf
    runs = np.diff(finite.astype(int), prepend=0) > 0
    inner = finite[..., :-2] & finite[..., 1:-1] & finite[..., 2:]
    bends = np.diff(np.where(finite, log_weights, 0.0), n=2)
    return bool((runs.sum(-1) <= 1).all() and (bends[inner] <= 1e-9).all())


def _require_steady_jumps(masses: np.ndarray, scatter: np.ndarray) -> None:
    likely = masses + scatter**2 > masses.max(-1, keepdims=True) - 7
    stalling = np.argwhere(likely & (scatter > _MAX_SCATTER))
    if len(stalling):
        raise ValueError(
            f"π has a gap or a dip, and without a spectrum the chain would seldom cross between "
            f"the sizes {masses[tuple(stalling[0, :-1])].argmax()} and {stalling[0, -1]}. Use "
            "kernel.low_rank(tol) or kernel.decompose(), which make the jumps exact."
        )


def _is_smooth(log_weights: Any) -> bool:
    return is_concrete(log_weights) and _is_log_concave(np.asarray(log_weights))


class Setup(NamedTuple):
    batch: Batch
    chain: Chain
    jumps: bool
    sweep: int


def set_up(batch: Batch, min_size: int, chain: Chain | None, init: Observed | None) -> Setup:
    if chain is not None and not isinstance(chain, Chain):
        raise ValueError(f"chain must be a chain such as dppdist.mcmc.Swap(), but is {chain!r}.")
    num_items, width = batch.kernel.num_items, batch.log_weights.shape[-1] - 1
    log_weights = np.asarray(batch.log_weights) if is_concrete(batch.log_weights) else None
    possible: np.ndarray | None
    if log_weights is not None and min_size < width and is_concrete(batch, init):
        masses, scatter = rough_log_masses(batch)
        if chain is None:
            _require_steady_jumps(masses, scatter)
        given = 0 if init is None else int(init.sizes.max())
        width = min(width, round_up(max(masses.shape[-1] - 1, given), 8))
        possible = masses > -np.inf
    else:
        possible = None if log_weights is None else log_weights > -np.inf
    _require_room(width, num_items)
    if chain is not None and possible is not None:
        _check_reach(chain, possible, num_items)
    jumps, chain = chain is None and not _is_smooth(batch.log_weights), chain or Exchange()
    width = max(width, 1)
    return Setup(batch.narrowed(width), chain, jumps, chain.sweep(num_items, width))


@compiled
def _start(batch: Batch, key: Array, init: Observed | None, *, count: int) -> tuple[State, Array]:
    def states(target: Target, key: Array, init: Observed | None) -> tuple[State, Array]:
        if init is None:
            # One chain at a time, since each holds W x N numbers.
            states = lax.map(lambda key: start(target, key), jax.random.split(key, count))
            valid = jnp.array(True)
        else:
            items = first_places(pack(init.sets.present), target.width).T
            if init.sets.labels is not None:
                items = jnp.where(items < 0, -1, jnp.take_along_axis(init.sets.labels, items, 1))
            states = jax.vmap(lambda items: factorize(target, items))(items)
            valid = states.size == init.sizes
        valid &= jnp.isfinite(target.diagonal).all()
        return states, jnp.all(valid & jax.vmap(lambda s: is_possible(target, s))(states))

    return _over_targets(states, batch, key, init)


def start_chains(
    batch: Batch, key: Array, init: Observed | None, count: int
) -> tuple[State, Array]:
    """States with the axes (*batch, chains), and for each member whether all are possible."""
    if init is not None:
        shape = (count, *batch.numbers.shape)
        own = init.sizes.ndim
        if own > len(shape) or any(
            a not in (1, b) for a, b in zip(init.sizes.shape[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(
                f"init has the leading shape {init.sizes.shape}, which does not broadcast to "
                f"(num_chains, *batch_shape) = {shape}."
            )
        with eagerly(init):
            init = jax.tree.map(
                lambda x: jnp.moveaxis(
                    jnp.broadcast_to(x, shape + x.shape[own:]), 0, len(shape) - 1
                ),
                init,
            )
    states, possible = _start(batch, key, init, count=count)
    if is_concrete(possible) and not np.asarray(possible).all():
        if init is not None:
            raise ValueError("init must hold sets of positive probability, but one has none.")
        raise ValueError(
            "Cannot find a set to start from: every size that π allows is above the kernel's "
            "numerical rank, or the kernel is not valid. Use smaller sets, or "
            "kernel.with_ridge(eps)."
        )
    return states, possible


@compiled
def _run(
    batch: Batch, chain: Chain, states: State, key: Array, schedule: Any, *, block: int, jumps: bool
) -> tuple[State, Array]:
    """The items after each of the schedule's (number, steps)."""

    def records(target: Target, key: Array, states: State) -> tuple[State, Array]:
        def record(states: State, entry: tuple[Array, Array]) -> tuple[State, Array]:
            own = jax.random.fold_in(key, entry[0])
            states = advance(chain, target, states, own, entry[1], block, jumps)
            return states, states.items

        return lax.scan(record, states, schedule)

    return _over_targets(records, batch, key, states)


@compiled
def _as_values(items: Array, possible: Array, *, length: int, masks: bool) -> tuple[Array, Array]:
    """(*batch, draws, chains, W) as values (chains, draws, *batch, length), and whether all fit."""
    items = jnp.moveaxis(items, (-2, -3), (0, 1))
    if masks:
        values, fits = to_masks(items, length), jnp.array(True)
    else:
        spare = [(0, 0)] * (items.ndim - 1) + [(0, length)]
        ordered = jnp.sort(jnp.pad(items, spare, constant_values=-1).astype(jnp.uint32))
        values, fits = ordered[..., :length].astype(jnp.int32), (items >= 0).sum(-1) <= length
    return jnp.where((possible & fits)[..., None], values, -2), fits.all()


def sample_mcmc(
    d: "GDPP",
    view: Any,
    key: Array,
    counts: tuple[Any, Any, Any, Any],
    chain: Chain | None,
    init: Any,
    progress_bar: bool,
) -> Array:
    """Draws of ``d`` as values of ``view``, which is ``d`` or its indexed view.

    ``counts`` are num_samples, num_chains, num_warmup and thinning.
    """
    length, init = view.event_shape[0], None if init is None else view.support.read(init)
    draws, chains = (
        checks.as_count(counts[0], "num_samples"),
        checks.as_count(counts[1], "num_chains", 1),
    )
    batch = d._targets()
    if chain is None and not _is_smooth(batch.log_weights) and batch.kernel._affordable:
        # The best jump between sizes is an exact draw, after which steps would add nothing.
        return view.sample(key, (chains, draws))
    batch, chain, jumps, sweep = set_up(batch, d._min_size, chain, init)
    sweeps = 25 if jumps or not chain.rejects else 200
    warmup = sweeps * sweep if counts[2] is None else checks.as_count(counts[2], "num_warmup")
    thinning = sweep if counts[3] is None else checks.as_count(counts[3], "thinning", 1)
    with eagerly(key):
        start_key, key = jax.random.split(key)
    states, possible = start_chains(batch, start_key, init, chains)

    # The warm-up is cut into pieces like the draws, so that one loop serves both.
    pieces = min(-(-warmup // thinning), 1 + draws)
    steps = np.r_[np.diff(np.linspace(0, warmup, pieces + 1).round()), np.full(draws, thinning)]
    parts: Any = range(min(_PROGRESS_PARTS, max(len(steps), 1)) if progress_bar else 1)
    steps = np.pad(steps.astype(int), (0, -len(steps) % len(parts))).reshape(len(parts), -1)
    numbers = np.arange(steps.size).reshape(steps.shape)
    if progress_bar and is_concrete(states, key):
        from tqdm.auto import tqdm

        parts = tqdm(parts, desc="sample_mcmc", unit="part")
    records = []
    block = min(MAX_BLOCK, max(thinning, 16))
    for part in parts:
        states, items = _run(
            batch, chain, states, key, (numbers[part], steps[part]), block=block, jumps=jumps
        )
        records.append(jax.block_until_ready(items))
    items = namespace(records).concatenate(records, axis=-3)[..., pieces : pieces + draws, :, :]
    values, fits = _as_values(items, possible, length=length, masks=view is d)
    if is_concrete(fits) and not fits:
        raise ValueError(f"A draw has more than {length} items. Pass a larger width to indexed.")
    return values
