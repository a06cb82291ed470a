"""From baskets to a fit, which is ArviZ's container and holds all that prediction needs."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dppdist.diagnostics import groups_of, to_arviz

from .. import fitting
from . import priors
from .data import Baskets
from .design import Design, describe, to_dataset
from .likelihood import Prior, model
from .variational import run_svi

if TYPE_CHECKING:
    import xarray as xr

Groups = dict[str, "xr.Dataset"]

_MAX_SCORES = 50_000_000  # 400 MB of pointwise log-likelihoods
_OPTIONS_OF_SVI = "key", "num_steps", "num_samples", "num_chains", "progress_bar"


def _default_method(design: Design, data: Baskets) -> str:
    """NUTS where it takes minutes at most. Learned similarities and segments have many modes."""
    groups = max(design.num_groups, 1)
    cheap = groups * design.num_items**3 <= 128**3 and groups * design.num_items <= 300
    one_mode = design.rank == 0 and design.num_segments == 1
    return "nuts" if one_mode and cheap and data.matrix.nnz <= 100_000 else "svi"


def _dims(design: Design) -> dict[str, list[str]]:
    group = ["group"] if design.num_groups else []
    return {
        "popularity": [*group, "item"],
        "size_probs": [*group, "size"],
        "mean_size": group,
        "rho": ["kind"] if design.num_kinds else [],
        "lengthscale": [] if design.features is None else ["feature"],
        "effect": [] if design.covariates is None else ["covariate"],
        "y": ["basket", "item"],
    }


def _by_nuts(prior: Prior, design: Design, data: Baskets, names: Any, options: Any) -> Groups:
    if "num_steps" in options:
        raise ValueError("num_steps is an option of SVI. Pass method='svi' with it.")
    # The spread between groups bends the posterior, which then needs shorter steps.
    accept = 0.95 if design.num_groups > 1 else 0.8
    options = {"num_samples": 500, "num_chains": 4, "target_accept_prob": accept, **options}
    draws = [fitting.as_count(options[name], name, 1) for name in ("num_samples", "num_chains")]
    options.setdefault("log_likelihood", len(data) * np.prod(draws) <= _MAX_SCORES)
    arguments = prior, design, data.to_frame().to_numpy(), data.group_codes
    return groups_of(fitting.run_nuts(model, *arguments, **names, **options))


def _by_svi(prior: Prior, design: Design, data: Baskets, names: Any, options: Any) -> Groups:
    import xarray as xr

    if unknown := sorted(set(options) - set(_OPTIONS_OF_SVI)):
        raise ValueError(
            f"This model is fitted by SVI, which takes {_OPTIONS_OF_SVI} and not {unknown}. For "
            "an option of NUTS, pass method='nuts'."
        )
    draws, elbo = run_svi(prior, design, data, **options)
    return {
        "posterior": fitting.named_dataset(draws, ("chain", "draw"), **names),
        "optimization": xr.Dataset({"elbo": (("chain", "step"), elbo)}),
    }


def _constant_data(design: Design, data: Baskets, coords: dict[str, pd.Index]) -> "xr.Dataset":
    return to_dataset(design, coords).assign(
        basket_group=("basket", data.group_codes), item_count=("item", data.matrix.sum(0))
    )


def fit(
    data: Baskets,
    *,
    kinds: Any = None,
    features: Any = None,
    rank: int | None = None,
    covariates: Any = None,
    size: str = "free",
    segments: int = 1,
    method: str | None = None,
    prior: Prior = priors.prior,
    **options: Any,
) -> Any:
    """The posterior, as ArviZ's container. It is hierarchical if the baskets have groups.

    ``kinds``, ``features`` and ``covariates`` are a Series, frame or dict indexed by item, or an
    array in the order of ``data.items``.

    :param kinds: a label for each item. Those of one kind are similar.
    :param features: numbers for each item. Those with close features are similar.
    :param rank: without either, the rank of a learned similarity: 5 by default, and 0 for none.
    :param covariates: numbers for each item, such as its log price, that explain its popularity.
    :param size: "free" or "negative_binomial".
    :param segments: the number of unobserved kinds of shopper, each with its own popularities.
        They let items attract one another, which one DPP hardly can.
    :param method: "nuts" or "svi". By default NUTS, if the model is small and has one mode.
    :param prior: a function like `prior`. The functions that predict then need it too.
    :param options: ``key``, ``num_samples``, ``num_chains`` and ``progress_bar``; ``num_steps``
        for SVI; and for NUTS all of `run_nuts`.

    >>> from dppdist.models import baskets
    >>> data = baskets.from_lists([["tea", "jam"], ["coffee", "jam"], ["jam"]] * 30)
    >>> fitted = baskets.fit(data, rank=2, num_chains=1)
    >>> fitted.posterior["popularity"].mean(["chain", "draw"]).idxmax().item()
    'jam'
    """
    design, coords = describe(data, kinds, features, rank, covariates, size, segments)
    if method not in (None, "nuts", "svi"):
        raise ValueError(f"method must be 'nuts' or 'svi', but is {method!r}.")
    method = method or _default_method(design, data)
    coords |= {"basket": data.ids, "size": pd.RangeIndex(design.min_size, design.largest + 1)}
    run = _by_nuts if method == "nuts" else _by_svi
    groups = run(prior, design, data, {"coords": coords, "dims": _dims(design)}, options)

    sites = groups["posterior"]
    hidden = [name for name in sites.data_vars if str(name).startswith("_")]
    groups |= {"latent": sites[hidden]} if hidden else {}
    groups["posterior"] = sites[[name for name in sites.data_vars if name not in hidden]]
    groups["constant_data"] = _constant_data(design, data, coords)
    if method == "nuts":
        fitting.warn_if_unreliable(groups)
    name = "default" if prior is priors.prior else getattr(prior, "__name__", "custom")
    return to_arviz(groups, {"model": "baskets", "method": method, "prior": name})
