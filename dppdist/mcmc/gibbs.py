"""A NumPyro kernel for models in which a DPP is the prior of an unobserved subset."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax, random
from numpyro.handlers import seed, substitute, trace
from numpyro.infer import HMC, init_to_sample
from numpyro.infer.gibbs import Gibbs, GibbsState, conditioned
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import log_density
from numpyro.util import is_prng_key

from .._numerics.sets import to_masks
from .._numerics.tracing import is_concrete
from ..kernels import checks
from .proposals import Proposals

Values = dict[str, Any]

_MAX_DEFAULT_MOVES = 100  # for one subset: beyond that, NUTS should have its turn
_MAX_STARTS = 1000
_NO_START = (
    "The model's density is zero or not finite at the start of a chain. If init_params gives a "
    "subset, check that the prior and the likelihood allow it. If not, no draw from the prior "
    "would do: pass a possible subset in init_params, or see with_ridge."
)


def _subset_support(site: dict) -> Any:
    """The support of one subset of the site, or None if it holds no subsets."""
    support = site["fn"].support
    while hasattr(support, "base_constraint"):  # from to_event
        support = support.base_constraint
    marks = ("num_items", "min_size", "max_size", "read")
    return support if all(hasattr(support, mark) for mark in marks) else None


def _check_sites(model_trace: dict, names: Sequence[str]) -> None:
    samples = {name: site for name, site in model_trace.items() if site["type"] == "sample"}
    for name in names:
        if name not in samples:
            raise ValueError(f"The model has no sample site {name!r}. It has {list(samples)}.")
        if samples[name]["is_observed"]:
            raise ValueError(f"The site {name!r} is observed. Leave it out of `sites`.")
        if _subset_support(samples[name]) is None:
            raise ValueError(
                f"The site {name!r} is not a subset: its support is {samples[name]['fn'].support}. "
                "`sites` takes those with a DPP, KDPP or GDPP prior."
            )
    for name, site in samples.items():
        if name not in names and not site["is_observed"] and site["fn"].support.is_discrete:
            fix = "Add it to `sites`" if _subset_support(site) else "Sum it out in the model"
            raise ValueError(f"NUTS cannot sample the discrete site {name!r}. {fix}.")


def _require(values: Values, valid: Array, message: str) -> Values:
    """Raise now if the verdict is known, and otherwise when ``values`` are computed."""
    if not is_concrete(valid):
        return eqx.error_if(values, ~valid.all(), message)
    if not valid.all():
        raise ValueError(message)
    return values


def _metropolis(
    key: Array, site: dict, density: Callable[[Array], Array], num_moves: int | None
) -> tuple[Array, Array]:
    """The site's value after moves on its subsets in turn, and the share that changed it."""
    support, value = _subset_support(site), site["value"]
    n, width = support.num_items, value.shape[-1]
    if value.size == 0:
        return value, jnp.zeros(())
    present, labels = support.read(value.reshape(-1, width)).sets
    proposals = Proposals(n, support.min_size, min(support.max_size, width))
    items = jnp.where(present, jnp.arange(n, dtype=jnp.int32) if labels is None else labels, n)
    items = jnp.sort(items)[:, : max(proposals.max_size, 1)]
    count = len(items) * min(2 * n, _MAX_DEFAULT_MOVES) if num_moves is None else num_moves

    def as_value(items: Array) -> Array:
        if labels is None:
            return to_masks(items, n).reshape(value.shape)
        padded = jnp.pad(items, [(0, 0), (0, width - items.shape[1])], constant_values=n)
        return jnp.where(padded < n, padded, -1).reshape(value.shape)

    first_key, accept_key, move_key = random.split(key, 3)
    # The first row is random so that all are reached, even with fewer moves than rows.
    rows = (random.randint(first_key, (), 0, len(items)) + jnp.arange(count)) % len(items)

    def move(state: tuple[Array, Array], turn: tuple[Array, ...]) -> tuple[tuple, Array]:
        (items, current), (row, slack, key) = state, turn
        members, log_hastings = proposals.draw(key, items[row])
        candidate = items.at[row].set(members)
        # XLA takes what no move changes, such as the prior's normalizer, out of this loop.
        proposed = density(as_value(candidate))
        accept = (proposed - current + log_hastings > -slack) & (members != items[row]).any()
        return (jnp.where(accept, candidate, items), jnp.where(accept, proposed, current)), accept

    turns = rows, random.exponential(accept_key, (count,)), random.split(move_key, count)
    (items, _), accepted = lax.scan(move, (items, density(value)), turns)
    return as_value(items), accepted.mean(dtype=float)


class _MovesState(NamedTuple):
    z: Values
    accept_rate: Array
    rng_key: Array


class _SubsetMoves(MCMCKernel):
    """The block of `Gibbs` that owns the subsets."""

    sample_field = "z"

    def __init__(self, model: Callable, num_moves: int | None) -> None:
        self.model, self.num_moves = model, num_moves

    def init(self, rng_key: Array, num_warmup: int, init_params: Values, *_: Any) -> _MovesState:
        return _MovesState(init_params, jnp.zeros(()), rng_key)

    def sample(self, state: _MovesState, model_args: tuple, model_kwargs: dict) -> _MovesState:
        z, rates = dict(state.z), []

        def evaluate(values: Values) -> tuple[Array, dict]:
            model = seed(self.model, 0)  # a param site may need a key
            return log_density(model, model_args, model_kwargs, z | values)

        def density(name: str, value: Array) -> Array:
            return evaluate({name: value})[0]

        rng_key, *keys = random.split(state.rng_key, len(z) + 1)
        # The supports are read here, where they hold for all values of the prior's parameters.
        _, sites = evaluate({})
        for name, key in zip(state.z, keys, strict=True):
            joint = functools.partial(density, name)
            z[name], rate = _metropolis(key, sites[name], joint, self.num_moves)
            rates.append(rate)
        return _MovesState(z, jnp.stack(rates).mean(), rng_key)

    def refresh(self, state: _MovesState, *_: Any) -> _MovesState:
        return state

    def wrap_model(self, wrapper: Callable) -> Self:
        other = copy.copy(self)
        other.model = wrapper(self.model)
        return other

    def get_diagnostics_str(self, state: _MovesState) -> str:
        return f"subset moves accepted={state.accept_rate:.2f}"


def _started(model: Callable, /, *args: Any, _subsets: Values | None = None, **kwargs: Any) -> Any:
    """The model with given subsets. `Gibbs.init` would draw them, which can fail by chance."""
    with substitute(data=_subsets or {}):
        return model(*args, **kwargs)


class SubsetGibbsState(GibbsState):
    """NumPyro's `GibbsState`, with names for what ``extra_fields`` is most often asked for."""

    __slots__ = ()

    subset_accept_rate = property(lambda self: self.block_states[0].accept_rate)
    diverging = property(lambda self: self.block_states[1].diverging)
    accept_prob = property(lambda self: self.block_states[1].accept_prob)
    num_steps = property(lambda self: self.block_states[1].num_steps)
    potential_energy = property(lambda self: self.block_states[1].potential_energy)


class SubsetGibbs(Gibbs):
    """Metropolis-Hastings moves on latent subsets, and NUTS on the model's other latent sites.

    A move adds or deletes an item, swaps two, or jumps to any other size that the site's support
    allows. Each chain starts from its own draw from the prior, or from ``init_params``.

    :param inner_kernel: ``NUTS(model)`` or ``HMC(model)``, even if only subsets are latent.
    :param sites: the names of the sites with a DPP, KDPP or GDPP prior, or their indexed views.
    :param num_moves: proposals for each site at each step. The subsets of a batched site take
        turns. The default gives each of them 2N, and at most 100.

    >>> import numpyro
    >>> from numpyro.infer import MCMC, NUTS
    >>> from dppdist import KDPP
    >>> def model():
    ...     chosen = numpyro.sample("chosen", KDPP(jnp.eye(4), 2))
    ...     numpyro.factor("evidence", 30.0 * chosen[3])
    >>> kernel = SubsetGibbs(NUTS(model), ["chosen"])
    >>> mcmc = MCMC(kernel, num_warmup=20, num_samples=50, progress_bar=False)
    >>> mcmc.run(random.key(0))
    >>> float(mcmc.get_samples()["chosen"][:, 3].mean())
    1.0
    """

    def __init__(
        self, inner_kernel: HMC, sites: str | Sequence[str], *, num_moves: int | None = None
    ) -> None:
        if not isinstance(inner_kernel, HMC) or inner_kernel.model is None:
            raise ValueError("inner_kernel must be NUTS(model) or HMC(model).")
        if num_moves is not None:
            num_moves = checks.as_count(num_moves, "num_moves", least=1)
        self.sites = (sites,) if isinstance(sites, str) else tuple(dict.fromkeys(sites))
        self._user_model = inner_kernel.model
        inner = inner_kernel.wrap_model(lambda model: functools.partial(_started, model))
        super().__init__([(_SubsetMoves(inner.model, num_moves), self.sites), (inner, None)])

    @property
    def model(self) -> Callable:
        return self._user_model

    @property
    def default_fields(self) -> tuple[str, ...]:
        return ("z", "diverging")

    def _find_start(self, key: Array, given: Values, args: tuple, kwargs: dict) -> tuple:
        """The given subsets, draws of the others, and whether the given are in their supports."""
        model = conditioned(self.model)

        def draw(key: Array, given: Values) -> Callable:
            return substitute(substitute(seed(model, key), given), substitute_fn=init_to_sample)

        supports = {}

        def survey(key: Array) -> Values:
            sites = trace(draw(key, {})).get_trace(*args, **kwargs)
            _check_sites(sites, self.sites)
            supports.update({name: _subset_support(sites[name]) for name in self.sites})
            return {name: sites[name]["value"] for name in self.sites}

        shapes, inside = jax.eval_shape(survey, key), jnp.array(True)
        for name, value in given.items():
            if jnp.shape(value) != shapes[name].shape:
                raise ValueError(
                    f"init_params[{name!r}] has shape {jnp.shape(value)} for each chain, but the "
                    f"site has shape {shapes[name].shape}."
                )
            inside &= supports[name](value).all()
        given = {name: jnp.asarray(value, jnp.int32) for name, value in given.items()}
        if len(given) == len(self.sites):
            return given, inside

        def attempt(state: tuple) -> tuple:
            log_joint, sites = log_density(
                draw(random.fold_in(key, state[0]), given), args, kwargs, {}
            )
            subsets = {name: jnp.asarray(sites[name]["value"], jnp.int32) for name in self.sites}
            return state[0] + 1, jnp.isfinite(log_joint), subsets

        state = 0, False, {name: jnp.zeros(x.shape, jnp.int32) for name, x in shapes.items()}
        if is_concrete(key):
            # This spares most chains the compilation of the loop. An eager draw raises where a
            # traced one is merely impossible, as when a random lengthscale is too long.
            with contextlib.suppress(ValueError):
                state = attempt(state)
            if is_concrete(state) and state[1]:
                return state[2], inside
        return lax.while_loop(lambda s: ~s[1] & (s[0] < _MAX_STARTS), attempt, state)[2], inside

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Values | None = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> SubsetGibbsState:
        """The first state, of one chain or of one for each key in a batch."""
        kwargs, init_blocks = model_kwargs or {}, super().init
        over_chains = (lambda function: function) if is_prng_key(rng_key) else jax.vmap

        def find_start(key: Array, params: Values) -> tuple:
            given = {name: params[name] for name in self.sites if name in params}
            return self._find_start(random.split(key)[0], given, model_args, kwargs)

        def start(key: Array, params: Values, subsets: Values) -> GibbsState:
            started = kwargs | {"_subsets": subsets}
            key = random.split(key)[1]
            return init_blocks(key, num_warmup, params | subsets, model_args, started)

        subsets, inside = over_chains(find_start)(rng_key, init_params or {})
        subsets = _require(
            subsets, inside, "A subset in init_params is outside its site's support."
        )
        try:
            z, (moves, inner), key = over_chains(start)(rng_key, init_params or {}, subsets)
        except RuntimeError as error:
            if "Cannot find valid initial parameters" not in str(error):
                raise
            raise ValueError(_NO_START) from error
        possible = jnp.isfinite(inner.potential_energy)
        moves = moves._replace(z=_require(moves.z, possible, _NO_START))
        # Under jax.vmap a constant flag has no chain axis, and MCMC warns as it collects it.
        return SubsetGibbsState(z, (moves, inner._replace(diverging=~possible)), key)

    def sample(self, state: Any, model_args: tuple, model_kwargs: dict | None) -> Any:
        """Move the subsets, then take one step of the inner kernel."""
        sweep = super().sample

        def step(state: SubsetGibbsState) -> GibbsState:
            # The blocks take their keys from the state's, which is the one that `MCMC.run` sets.
            key, *keys = random.split(state.rng_key, 3)
            blocks = (b._replace(rng_key=k) for b, k in zip(state.block_states, keys, strict=True))
            return sweep(SubsetGibbsState(state.z, tuple(blocks), key), model_args, model_kwargs)

        return step(state) if is_prng_key(state.rng_key) else jax.vmap(step)(state)
