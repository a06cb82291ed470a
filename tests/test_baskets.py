"""The basket models, against enumeration and dense algebra in NumPy. The tutorial runs NUTS."""

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions, handlers
from reference import all_masks, enumerate_law, log_polynomials
from scipy import special, stats

from dppdist.diagnostics import groups_of, load_fit, save_fit
from dppdist.models import baskets
from dppdist.models.baskets import guides, variational
from dppdist.models.baskets.design import describe

ITEMS = [11, 12, 13, 14, 15, 16]
KINDS = np.array([0, 0, 0, 1, 1, 2])
PRICE = np.array([1.0, 4, 2, 5, 3, 6]) * 100
MASKS = all_masks(6)
SIZES = MASKS.sum(1)
DRAWS = 40


def similarity(rho):
    return np.where(np.eye(6), 1, (KINDS[:, None] == KINDS) * np.append(rho, 0)[KINDS])


def enumerated(similarity, log_popularity, sizes):
    quality = np.exp(log_popularity / 2)
    return enumerate_law(quality[:, None] * similarity * quality, sizes, marginal=True)[0]


TRUTH = [
    enumerated(similarity([0.9, 0.0]), -PRICE / 300 + shift, stats.nbinom.pmf(range(7), 8, p))
    for shift, p in ((0, 0.85), (np.eye(6)[5], 0.75))
]


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """A fit with every option, as read back from a file."""
    rng = np.random.default_rng(0)
    masks = np.concatenate([rng.choice(MASKS, 3000, p=law) for law in TRUTH])
    data = baskets.from_masks(masks, items=ITEMS, groups=np.repeat(["east", "west"], 3000))
    options = {"size": "negative_binomial", "segments": 2, "num_chains": 1, "num_samples": DRAWS}
    price = pd.Series(PRICE, ITEMS, name="price")[::-1]
    path = tmp_path_factory.mktemp("baskets") / "fit.nc"
    save_fit(baskets.fit(data, kinds=KINDS, covariates=price, **options), path)
    return load_fit(path)


@pytest.fixture(scope="module")
def laws(fit):
    """P(S) in the west for each draw, from the formulas in the manual."""
    sites = {**groups_of(fit)["posterior"], **groups_of(fit)["latent"]}

    def law(draw):
        x = {name: values.to_numpy()[0, draw] for name, values in sites.items()}
        east, west = x["group_sd_popularity"] * x["_group_popularity"]
        popularity = x["_popularity"] + (west - east) / 2
        level, slope = x["_segment_share"]
        shares = special.softmax(level + 2 * slope * np.log(np.maximum(SIZES, 1) / 6 ** (1 / 3)), 0)
        return sum(
            share * enumerated(similarity(x["rho"]), popularity + own[0], x["size_probs"][1])
            for share, own in zip(shares, x["_segment_popularity"], strict=True)
        )

    return np.array([law(draw) for draw in range(DRAWS)])


def test_the_fit_finds_the_truth_and_keeps_the_names(fit, laws):
    mean = groups_of(fit)["posterior"].mean(["chain", "draw"])
    assert abs(mean["rho"].sel(kind=0) - 0.9) < 0.05 and mean["rho"].sel(kind=1) < 0.45
    assert abs(mean["effect"].sel(covariate="price") * 300 + 1) < 0.6
    assert np.abs(laws.mean(0) - TRUTH[1]).sum() < 0.1 < np.abs(laws.mean(0) - TRUTH[0]).sum() / 4
    assert mean["item"].to_numpy().tolist() == ITEMS
    assert not [name for name in mean if name.startswith("_")]
    singles = laws[:, SIZES == 1][:, ::-1]
    expected = np.mean(singles / singles.sum(1, keepdims=True), 0)
    assert_allclose(mean["popularity"].sel(group="west"), expected)


def test_log_likelihood(fit, laws):
    data = baskets.from_masks(MASKS[:, ::-1], items=ITEMS[::-1], groups=["west"] * 64)
    assert_allclose(baskets.log_likelihood(fit, data), np.log(laws.mean(0)))


@pytest.mark.parametrize("missing", ["one", "any"])
def test_completion(fit, laws, missing):
    weights = laws * (MASKS[:, 1] & ((SIZES == 2) | (missing == "any")))
    draws = np.delete(weights @ MASKS / weights.sum(1, keepdims=True), 1, axis=1)
    table = baskets.complete(fit, [12], missing=missing, group="west", prob=0.5)
    assert table["probability"].is_monotonic_decreasing
    assert_allclose(table.sort_index().T, [draws.mean(0), *np.quantile(draws, [0.25, 0.75], 0)])
    if missing == "one":
        data = baskets.from_lists([[12], [11, 14]], groups=["west", "east"])
        probs = baskets.next_item_probs(fit, data)
        assert_allclose(probs.iloc[0], np.insert(draws.mean(0), 1, 0))


def test_substitutes(fit, laws):
    table = baskets.substitutes(fit, group="west")
    assert set(table.index[:3]) == {(11, 12), (11, 13), (12, 13)}
    pairs, singles = MASKS[SIZES == 2], laws[:, SIZES == 1][:, ::-1]
    independent, found = np.exp(np.log(singles) @ pairs.T), laws[:, SIZES == 2]
    lifts = found / independent * (independent.sum(1) / found.sum(1))[:, None]
    assert_allclose(table["lift"].sort_index(), lifts.mean(0)[::-1])
    assert_allclose(baskets.substitutes(fit, 12, group="west").loc[12, 14], table.loc[12, 14])


def test_replicates_follow_the_law(fit, laws):
    west = baskets.replicate(fit, 4)[:, 3000:].reshape(-1, 6)
    counts = np.bincount(west @ 2 ** np.arange(6)[::-1], minlength=64)
    law = laws[:: DRAWS // 4].mean(0)
    wrong = law * 1.15 ** MASKS[:, 0]

    def p_value(law):
        cells = np.where(law > 1e-3, np.arange(64), 63)
        parts = (np.bincount(cells, x)[np.unique(cells)] for x in (counts, law / law.sum() * 12000))
        return stats.chisquare(*parts).pvalue

    assert p_value(law) > 0.01 > p_value(wrong)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: baskets.complete(fit, [11]), "which group"),
        (lambda fit: baskets.complete(fit, [11], group="north"), "Unknown groups"),
        (lambda fit: baskets.complete(fit, ["11"], group="east"), "Unknown items"),
        (lambda fit: baskets.complete(fit, ITEMS, group="east"), "no room"),
        (lambda fit: baskets.substitutes(fit, prob=90), "between 0 and 1"),
        (lambda fit: baskets.replicate(fit, 10**6), "past the limit"),
    ],
)
def test_bad_questions_are_named(fit, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit)


def test_the_model_for_nuts_with_features_and_a_free_size():
    small = (SIZES > 0) & (SIZES < 4)
    data = baskets.from_masks(MASKS[small])
    design = describe(data, None, PRICE, None, None, "free", 1)[0]
    sizes = np.array([0.1, 0.2, 0.3, 0.25, 0.15])  # the last is that of all sizes above 3
    point = {"_lengthscale": np.zeros(1), "rho": 0.8, "item_sd": 1.0, "_size": sizes}
    model = handlers.substitute(baskets.model, point | {"_popularity": PRICE / 500})

    def log_probs():
        site = handlers.trace(model).get_trace(baskets.prior, design, MASKS[small])["y"]
        return site["fn"].log_prob(site["value"])

    smooth = np.exp(-2 * (PRICE[:, None] - PRICE) ** 2 / PRICE.var())
    expected = enumerated(0.8 * smooth + 0.2 * np.eye(6), PRICE / 500, sizes)
    assert_allclose(jax.jit(log_probs)(), np.log(expected[small]))


@pytest.fixture(scope="module")
def large():
    """260 items, of which the last 60 are never bought, and a fit by minibatches."""
    rng = np.random.default_rng(0)
    chances = np.append(rng.dirichlet(np.ones(200)), np.zeros(60))
    data = baskets.from_masks(rng.random((3000, 260)) < 8 * chances)
    return data, baskets.fit(data, rank=2, num_steps=150, num_samples=2), chances


def test_minibatches_add_up_to_the_data(large):
    data = large[0]
    design = describe(data, None, None, 2, None, "free", 1)[0]
    epoch = variational._Objective(baskets.prior, design, data).epoch(np.random.default_rng(0))
    counts = np.zeros(261)
    for sets, weights, *_ in (arguments() for arguments in epoch):
        np.add.at(counts, sets, weights[:, None] / len(epoch))
    assert len(epoch) > 1
    assert_allclose(counts[:260], data.matrix.sum(0))


def test_groups_that_take_turns_keep_their_spread():
    """In a normal model, where the posterior is known. A plain `Guide` fails this."""
    count, rng = 200, np.random.default_rng(0)
    seen = rng.normal(0, np.hypot(0.4, 0.4), (count, 5))

    def objective(group):
        spread = numpyro.sample("group_sd_popularity", distributions.HalfNormal(0.5))
        units = numpyro.sample("_group_popularity", distributions.Normal(np.zeros(seen.shape)))
        misses = (spread * units - seen)[group] / 0.4
        numpyro.factor("items", -count * (misses**2).sum() / 2)

    start = {
        "group_sd_popularity": np.zeros(()),
        "_group_popularity": rng.normal(0, 0.3, seen.shape),
    }
    guide = guides.choose_guide(start, np.ones(count, int))
    groups = np.concatenate([rng.permutation(count) for _ in range(25)])
    optimizer = variational._adam(len(groups), count)
    step, first = variational._stepper(objective, guide, optimizer), guide.first(start)
    noises = rng.normal(size=(1001, first.shape[1]))

    def advance(state, at):
        return step(*state, jax.numpy.asarray(noises)[at[0]], (at[1],))[:2], None

    order = rng.integers(1001, size=len(groups)), groups
    values = jax.jit(lambda x: jax.lax.scan(advance, (x, optimizer.init(x)), order)[0][0])(first)
    assert abs(np.exp(np.asarray(values)[0, -1]) - np.sqrt(seen.var() - 0.4**2)) < 0.04


def test_a_held_out_basket_of_a_new_size_with_new_items(large):
    data, fit, chances = large
    x = {name: v.to_numpy()[0, 0] for name, v in groups_of(fit)["latent"].items()}
    assert np.corrcoef(fit.posterior["popularity"][0, 0], chances)[0, 1] > 0.95
    factor = (1.5 * x["_direction"] + [8, 0]) * np.exp(x["_strength"])
    scale = np.sqrt(np.exp(x["_popularity"]) / (1 + np.sum(factor**2, 1)))
    matrix = scale[:, None] * (factor @ factor.T + np.eye(260)) * scale
    given_size = np.linalg.slogdet(matrix[110:, 110:])[1]
    given_size -= log_polynomials(np.linalg.eigvalsh(matrix), 150)[150]
    largest = data.sizes.max()
    tail = special.log_softmax(-np.arange(260 - largest) / (1 + largest / 4))
    expected = given_size + np.log(x["_size"][-1]) + tail[149 - largest]
    assert_allclose(baskets.log_likelihood(fit, [range(110, 260)], num_draws=1), expected)
