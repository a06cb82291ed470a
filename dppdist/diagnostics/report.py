"""A verdict on whether chains have mixed, with the reasons."""

import dataclasses
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from .._numerics.sets import host_indices
from ..distributions.indexed import Indexed
from ..distributions.sequential import Sequential
from ..kernels import checks
from . import comparisons
from .comparisons import LEVEL, ExactLaw, Law, ess, holds, sizes_of, varies
from .containers import to_arviz

if TYPE_CHECKING:
    import pandas as pd

_MIN_DRAWS = 20
_MIN_ESS = 200
_MIN_ITEM_ESS = 100  # lower, since the least of many noisy estimates is far below the truth
_MAX_MONITORED = 200
_COMMON = 0.05  # the rate from which one of many items is worth watching alone
_NEARLY_CERTAIN = 0.99
_OVERALL = ["size", "log_density"]

_RUN_LONGER = "Raise num_samples or thinning, and num_warmup if the chains start far apart."
_JUMP = "Use sample_mcmc with chain=None, which jumps between sizes, and the default init."
_WRONG_LAW = "Check that the draws come from this kernel and size law; if so, raise num_warmup."


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MixingReport:
    """What `mixing_report` returns. Print it for the verdict.

    :param problems: what failed and what to try, one entry for each failed check.
    :param notes: which comparisons were made, and which were skipped.
    :param summary: one row for each monitored statistic. A constant has NaN for R-hat and ESS.
    :param marginals: ``estimate``, its standard ``error`` and the ``exact`` value of P(i ∈ S), by
        item. None if the exact values are out of reach.
    :param idata: the monitored statistics, as ArviZ's ``InferenceData`` or ``DataTree``.

    >>> from dppdist import KDPP
    >>> report = mixing_report(KDPP(np.eye(3), 1), np.tile([1, 0, 0], (4, 500, 1)))
    >>> report.ok, report.marginals["estimate"].tolist()
    (False, [1.0, 0.0, 0.0])
    """

    problems: list[str]
    notes: list[str]
    summary: "pd.DataFrame"
    marginals: "pd.DataFrame | None"
    idata: Any

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.problems

    def __repr__(self) -> str:
        shape = self.idata.posterior.sizes
        slowest = self.summary.drop(_OVERALL).dropna(subset="ess").nsmallest(3, "ess").index
        table = self.summary.loc[[*_OVERALL, *slowest], ["mean", "exact", "r_hat", "ess"]]
        formats = {"mean": "{:.4g}", "exact": "{:.4g}", "r_hat": "{:.3f}", "ess": "{:.0f}"}
        lines = [
            f"Mixing report: {'passed' if self.ok else 'FAILED'} ({shape['chain']} x "
            f"{shape['draw']} draws, {len(self.summary)} statistics)",
            table.to_string(formatters={k: v.format for k, v in formats.items()}, na_rep="-"),
            *(textwrap.fill(f"* {text}", 88, subsequent_indent="  ") for text in self.problems),
            *(textwrap.fill(text, 88) for text in self.notes),
        ]
        return "\n".join(lines)


class _Monitor(NamedTuple):
    """The items that are watched alone, and the groups of consecutive items that hold the rest."""

    items: np.ndarray
    edges: np.ndarray  # group g is edges[g] <= i < edges[g + 1], less the items above
    columns: np.ndarray  # for each of the N items, the column that counts it

    @classmethod
    def choose(cls, rates: np.ndarray) -> "_Monitor":
        everything, half = np.arange(len(rates)), _MAX_MONITORED // 2
        if len(rates) <= _MAX_MONITORED:
            return cls(everything, everything[:0], everything)
        common = np.flatnonzero(rates >= _COMMON)
        items = np.sort(common[np.argsort(-rates[common])[:half]])
        pooled = np.delete(everything, items)
        # About one item in five draws for each group: R-hat is blind to rarer events.
        groups = int(np.clip(np.round(5 * rates[pooled].sum()), 10, half))
        edges = np.append(0, [*pooled[np.arange(1, groups) * len(pooled) // groups], len(rates)])
        columns = len(items) + np.searchsorted(edges, everything, side="right") - 1
        columns[items] = np.arange(len(items))
        return cls(items, edges, columns)

    @property
    def groups(self) -> list[str]:
        return [f"{a}:{b}" for a, b in zip(self.edges[:-1], self.edges[1:], strict=True)]

    @property
    def names(self) -> list[str]:
        return [f"item[{i}]" for i in self.items] + [f"group[{g}]" for g in self.groups]

    def tally(self, indices: np.ndarray) -> np.ndarray:
        """How many items of each draw fall in each column."""
        chains, draws, places = np.nonzero(indices >= 0)
        counts = np.zeros((*indices.shape[:2], len(self.names)), np.int32)
        np.add.at(counts, (chains, draws, self.columns[indices[chains, draws, places]]), 1)
        return counts


def _read(d: Law | Indexed, draws: ArrayLike) -> tuple[Law, np.ndarray, np.ndarray]:
    """The distribution over masks, the draws as sorted index vectors, and which are sets at all."""
    if not isinstance(d, Law | Indexed):
        raise TypeError(
            f"d must be a distribution of dppdist, such as a GDPP, but is a {type(d).__name__}."
        )
    if d.batch_shape:
        raise ValueError(
            f"d has the batch shape {d.batch_shape}. Index it, as in d[0], and pass the draws of "
            "that member."
        )
    values, length = np.asarray(checks.as_array(draws, "draws")), d.event_shape[0]
    if values.ndim not in (2, 3) or values.shape[-1] != length:
        raise ValueError(
            f"draws must have the shape (chains, draws, {length}), or (draws, {length}) for one "
            f"chain, but has shape {values.shape}. Masks go with d, and index vectors with "
            "d.indexed(width)."
        )
    shape = values.shape[:-1] if values.ndim == 3 else (1, len(values))
    if shape[0] == 0 or shape[1] < _MIN_DRAWS:
        raise ValueError(
            f"Too few draws: the report needs a chain of at least {_MIN_DRAWS}, but got "
            f"{shape[0]} of {shape[1]}. The axes are (chains, draws, {length})."
        )
    observed = d.support.read(values.reshape(-1, length))
    indices = host_indices(observed.sets)
    base = d.base_dist if isinstance(d, Indexed) else d
    return base, indices.reshape(*shape, indices.shape[1]), observed.sizes.reshape(shape) >= 0


def _r_hat(series: np.ndarray, methods: Iterable[str]) -> float:
    import arviz as az

    if not varies(series):
        return np.nan
    if len(series) == 1:  # ArviZ wants two chains
        series = series[0, series.shape[1] % 2 :].reshape(2, -1)
    # Chains that are constant at different values divide by a variance of zero.
    with np.errstate(divide="ignore", invalid="ignore"):
        values = [float(az.rhat(series.astype(float), method=method)) for method in methods]
    return float(np.fmax.reduce(values))


def _r_hat_limit(chains: int, draws: int, statistics: int) -> float:
    """What the largest R-hat stays below, if each half of a chain is worth 50 independent draws."""
    freedom = 2 * max(chains, 2) - 1
    spread = stats.chi2.isf(LEVEL / statistics, freedom) / freedom
    return float(np.sqrt(1 + spread / min(50, chains * draws // (freedom + 1))))


def _summarize(
    overall: list[np.ndarray], counts: np.ndarray, monitor: _Monitor, law: ExactLaw | None
) -> "pd.DataFrame":
    import pandas as pd

    # Ranks suit the size and the log-density. They change nothing for an indicator.
    rows = [(x.mean(), _r_hat(x, ["z_scale", "folded"]), ess(x, "bulk")) for x in overall]
    rows += [(x.mean(), _r_hat(x, ["split"]), ess(x)) for x in np.moveaxis(counts, -1, 0)]
    summary = pd.DataFrame(rows, _OVERALL + monitor.names, ["mean", "r_hat", "ess"])
    summary.insert(1, "exact", np.nan)
    if law is not None:
        size = law.size_probs @ np.arange(len(law.size_probs))
        summary["exact"] = [size, np.nan, *np.bincount(monitor.columns, law.mean)]
    summary["r_hat_limit"] = _r_hat_limit(counts.shape[0], counts.shape[1], len(summary))
    summary["ess_limit"] = np.where(summary.index.isin(_OVERALL), _MIN_ESS, _MIN_ITEM_ESS)
    return summary


def _container(overall: list[np.ndarray], counts: np.ndarray, monitor: _Monitor) -> Any:
    import xarray as xr

    axes = ("chain", "draw")
    variables: dict[str, Any] = {name: (axes, x) for name, x in zip(_OVERALL, overall, strict=True)}
    coords: dict[str, Any] = {axis: np.arange(counts.shape[i]) for i, axis in enumerate(axes)}
    items, groups = np.split(counts, [len(monitor.items)], axis=-1)
    for name, labels, part in ("item", monitor.items, items), ("group", monitor.groups, groups):
        if part.size:
            variables[name], coords[f"{name}_id"] = ((*axes, f"{name}_id"), part), labels
    posterior = xr.Dataset(variables, coords)
    return to_arviz({"posterior": posterior})


def _effective(summary: "pd.DataFrame", counts: np.ndarray) -> tuple[np.ndarray, float]:
    """The ESS to trust for each column of ``counts``, and the least of any statistic.

    A column that seldom changes says little about its own autocorrelation, so it gets the least.
    """
    total = counts.shape[0] * counts.shape[1]
    least = float(np.fmin.reduce(summary["ess"].to_numpy(), initial=total))
    own = np.minimum(summary["ess"].drop(_OVERALL).to_numpy(), total)
    known = own * counts.var((0, 1)) >= 10
    typical = np.median(own[known]) if known.any() else least
    return np.where(known, np.minimum(own, typical), least), least


def _listed(values: Iterable[Any]) -> str:
    names = [str(value) for value in values]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def _impossible(logs: np.ndarray) -> Iterator[str]:
    where = np.argwhere(np.isnan(logs))
    if len(where):
        yield (
            f"{len(where)} of {logs.size} draws are outside the support or have probability zero, "
            f"first draw {where[0, 1]} of chain {where[0, 0]}. Check that the draws come from this "
            "distribution, with the same sizes and available items."
        )


def _frozen(d: Law, indices: np.ndarray, logs: np.ndarray, normalized: bool) -> Iterator[str]:
    def excused(chain: int) -> bool:
        items = indices[chain, 0][indices[chain, 0] >= 0]
        # Without a normalizer, the mass at other sizes is left to the check of the sizes.
        chance = np.exp(logs[chain, 0]) if normalized else comparisons.least_probability(d, items)
        return chance >= min(_NEARLY_CERTAIN, (LEVEL / len(logs)) ** (1 / logs.shape[1]))

    still = np.flatnonzero((indices == indices[:, :1]).all((1, 2))).tolist()
    if frozen := [chain for chain in still if not excused(chain)]:
        yield (
            f"{len(frozen)} of {len(logs)} chains are frozen at one set (chain {_listed(frozen)}), "
            "although other sets are likely. Use sample_mcmc with chain=None or chain=DownUp(), "
            "and raise thinning."
        )


def _unconverged(summary: "pd.DataFrame") -> Iterator[str]:
    apart = summary[summary["r_hat"] > summary["r_hat_limit"]].sort_values("r_hat", ascending=False)
    if len(apart):
        worst = apart.iloc[0]
        yield (
            f"The chains disagree, or drift, in {_listed(apart.index)}: R-hat is up to "
            f"{worst['r_hat']:.4g}, and the limit is {worst['r_hat_limit']:.3f}. "
            + (f"{_JUMP} " if "size" in apart.index else "")
            + _RUN_LONGER
        )
    slow = summary[summary["ess"] < summary["ess_limit"]].sort_values("ess")
    if len(slow):
        worst = slow.iloc[0]
        yield (
            f"The effective sample size is too small for {_listed(slow.index)}: as low as "
            f"{worst['ess']:.0f}, where {worst['ess_limit']:.0f} is needed. Raise num_samples or "
            "thinning."
        )


def _missed_sizes(d: Any, sizes: np.ndarray, effective: float) -> Iterator[str]:
    missed = np.array(d._rough_size_probs())
    missed[sizes] = 0
    # Even if the estimate is five times too high, ten independent visits were due.
    if missed.sum() > max(0.02, 50 / effective) or missed.sum() > 0.5:
        yield (
            f"No chain visits sizes such as {missed.argmax()}, which together hold roughly "
            f"{missed.sum():.0%} of the probability. {_JUMP}"
        )


def _wrong_sizes(law: ExactLaw, sizes: np.ndarray, effective: float) -> Iterator[str]:
    rates = np.bincount(sizes.ravel(), minlength=len(law.size_probs)) / sizes.size
    # Single sizes show a gap. Cumulative ones show a small shift, or a missing broad mode.
    rates, exact = (np.append(p, np.cumsum(p)) for p in (rates, law.size_probs))

    def series(event: int) -> np.ndarray:
        cumulative, size = divmod(event, len(law.size_probs))
        return sizes <= size if cumulative else sizes == size

    for event in comparisons.wrong_rates(rates, law.resolved(exact), effective, series)[:1]:
        cumulative, size = divmod(event, len(law.size_probs))
        yield (
            f"The size has the wrong law: it is {'at most ' if cumulative else ''}{size} in "
            f"{rates[event]:.3g} of the draws, but the exact chance is {exact[event]:.3g}. "
            f"{_JUMP} {_WRONG_LAW}"
        )


def _wrong_items(
    law: ExactLaw, rates: np.ndarray, indices: np.ndarray, effective: np.ndarray
) -> Iterator[str]:
    exact = law.resolved(law.mean)
    wrong = comparisons.wrong_rates(rates, exact, effective, lambda item: holds(indices, item))
    for item in wrong[:1]:
        yield (
            f"The marginals differ from the exact ones for item {_listed(wrong)}: item {item} is "
            f"in {rates[item]:.3g} of the draws, but its exact chance is {exact[item]:.3g}. "
            f"{_WRONG_LAW}"
        )


def _wrong_groups(
    summary: "pd.DataFrame", counts: np.ndarray, monitor: _Monitor, effective: np.ndarray
) -> Iterator[str]:
    if not monitor.groups:
        return
    start = len(monitor.items)
    groups, members = summary.drop(_OVERALL)[start:], np.bincount(monitor.columns)[start:]
    exact = groups["exact"].to_numpy()
    wrong = groups.iloc[
        comparisons.wrong_groups(counts[..., start:], exact, members, effective[start:])
    ]
    for name, row in wrong[:1].iterrows():
        yield (
            f"The pooled marginals differ from the exact ones for {_listed(wrong.index)}: a draw "
            f"has {row['mean']:.3g} items of {name}, but should have {row['exact']:.3g}. "
            f"{_WRONG_LAW}"
        )


def _wrong_density(
    d: Law, sizes: np.ndarray, logs: np.ndarray, reference: np.ndarray
) -> Iterator[str]:
    exact = comparisons.log_densities(d, reference, normalized=True)
    if shift := comparisons.density_shift(logs, sizes, exact, sizes_of(reference)):
        yield (
            f"The log-density is {'higher' if shift > 0 else 'lower'} than that of exact draws of "
            f"the same size, as when items repel too {'much' if shift > 0 else 'little'} or the "
            f"qualities are off. {_WRONG_LAW}"
        )


def mixing_report(d: Law | Indexed, draws: ArrayLike) -> MixingReport:
    """Check whether ``draws`` can stand for independent draws from ``d``.

    R-hat and the ESS cover the size, the log-density and the items. Where the kernel's spectrum is
    affordable, the draws are also tested against the exact law, with a false-alarm rate of 1%.

    :param d: any distribution of dppdist with no batch axes. For a sequential model, the exact
        values are estimated from exact draws.
    :param draws: values of ``d``, of shape (chains, draws, ...), or (draws, ...) for one chain.

    >>> import jax
    >>> from dppdist import KDPP
    >>> d = KDPP(np.eye(3), 1)
    >>> mixing_report(d, d.sample(jax.random.key(0), (4, 500))).ok
    True
    """
    import pandas as pd

    base, indices, readable = _read(d, draws)
    found = comparisons.exact_law(base)
    law = found if isinstance(found, ExactLaw) else None
    sizes = sizes_of(indices)
    normalized = law is not None or isinstance(base, Sequential)
    logs = comparisons.log_densities(base, indices, normalized=normalized)
    logs = np.where(readable & np.isfinite(logs), logs, np.nan)
    rates = np.bincount(indices[indices >= 0], minlength=base.event_shape[0]) / sizes.size
    monitor = _Monitor.choose(rates if law is None else law.mean)
    counts = monitor.tally(indices)
    summary = _summarize([sizes, logs], counts, monitor, law)
    effective, least = _effective(summary, counts)

    marginals = None
    if law is not None:
        # The larger variance, so that an item that was never drawn does not look certain.
        variance = np.maximum(rates * (1 - rates), law.mean * (1 - law.mean)).clip(0)
        error = np.sqrt(variance / effective[monitor.columns])
        marginals = pd.DataFrame({"estimate": rates, "error": error, "exact": law.mean})
        marginals = marginals.rename_axis("item")

    problems = list(_impossible(logs))
    if problems:
        notes = ["Skipped the other checks, since some draws are impossible."]
    else:
        problems += [*_frozen(base, indices, logs, normalized), *_unconverged(summary)]
        if law is None:
            problems += [] if normalized else _missed_sizes(base, sizes, least)
            notes = [f"Skipped the comparisons with the exact law: {found}."]
        else:
            effective, least = law.allowing_for_noise(effective), law.allowing_for_noise(least)
            problems += _wrong_sizes(law, sizes, least)
            problems += _wrong_items(law, rates, indices, effective[monitor.columns])
            problems += _wrong_groups(summary, counts, monitor, effective)
            source = "their exact laws" if law.draws is None else "those of exact draws"
            notes = [f"Compared the marginals and the size with {source}."]
            try:
                reference = comparisons.exact_draws(base, law)
            except ValueError as refusal:
                notes.append(f"Skipped the comparison with exact draws. {refusal}")
            else:
                problems += _wrong_density(base, sizes, logs, reference)
                notes.append(f"Compared the log-density with {len(reference)} exact draws.")
    if len(indices) == 1:
        notes.append("One chain cannot show a mode that it never found. Run several.")
    idata = _container([sizes, logs], counts, monitor)
    return MixingReport(problems, notes, summary, marginals, idata)
