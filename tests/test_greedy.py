"""Greedy MAP against a greedy search that takes every determinant afresh in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KERNELS
from numpy.testing import assert_array_equal

from dppdist import DPP, GDPP, KDPP, kernels
from dppdist.distributions import modes
from dppdist.examples import reranking

N = 12


def log_det(matrix, items):
    return np.linalg.slogdet(matrix[np.ix_(items, items)])[1]


def greedy(factor, k, given=(), window=None, ridge=0.0):
    """The picks for L = factor factorᵀ + ridge I, each by solving with the minor of the others."""
    picks = list(given)
    while len(picks) < k:
        held = factor[picks[-window:] if window else picks]
        border = held @ factor.T
        solved = np.linalg.solve(held @ held.T + ridge * np.eye(len(held)), border)
        gains = (factor**2).sum(1) - (border * solved).sum(0)
        gains[picks] = -np.inf
        picks.append(int(np.argmax(gains >= gains.max() * (1 - 1e-14))))
    return picks


def best_prefix(factor, pi, given=()):
    picks, matrix = greedy(factor, len(pi) - 1, given), factor @ factor.T
    sizes = [size for size in np.flatnonzero(pi) if size >= len(given)]
    return picks[: max(sizes, key=lambda size: np.log(pi[size]) + log_det(matrix, picks[:size]))]


def picks_of(d, **options):
    return [item for item in d.indexed().greedy_map(**options).tolist() if item >= 0]


def embedded(seed, n, d, spread=0.3):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(n, d))
    qualities = np.exp(spread * rng.normal(size=(n, 1)))
    return qualities * vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def weights(seed):
    """Weights on all sizes with gaps and several modes."""
    rng = np.random.default_rng(seed)
    return np.exp(2 * rng.normal(size=N + 1)) * (
        (rng.random(N + 1) < 0.5) | (np.arange(N + 1) == N)
    )


def padded(diagonal):
    """With items of quality zero up to N, so that small cases share their compilation."""
    diagonal = np.asarray(diagonal)
    matrix = np.diag(diagonal) if diagonal.ndim == 1 else diagonal
    return np.pad(matrix, (0, N - len(matrix)))


@pytest.mark.parametrize(
    "name", ["low_rank_diagonal", "rbf_per_dimension", "custom", "kronecker_ridge", "restricted"]
)
def test_any_kernel(name):
    kernel, matrix = KERNELS[name](np.random.default_rng(0), N, (1.0, 1.0))
    values, vectors = np.linalg.eigh(matrix())
    assert picks_of(KDPP(kernel, 4)) == greedy(vectors * np.sqrt(values.clip(0)), 4)


def test_the_best_prefix_under_any_weights():
    sizes = set()
    for seed in range(40):
        factor = 1.3 * embedded(seed, N, 20)
        for pi, d in (weights(seed), GDPP), (np.ones(N + 1), lambda matrix, _: DPP(matrix)):
            picks = picks_of(d(factor @ factor.T, pi))
            assert picks == best_prefix(factor, pi)
            sizes.add(len(picks))
    assert len(sizes) > 8


def test_a_size_marginal_divides_by_the_polynomials():
    factor, law = embedded(0, N, 20), np.ones(N + 1)
    polynomials = np.abs(np.poly(factor @ factor.T))
    d = GDPP.from_size_marginal(factor @ factor.T, law * polynomials**0.9)
    assert picks_of(d) == best_prefix(factor, polynomials**-0.1) != best_prefix(factor, polynomials)


def test_small_cases():
    assert picks_of(DPP(padded([3, 2, 0.5]))) == [0, 1]
    assert picks_of(DPP(padded([0]))) == picks_of(DPP(padded(np.ones((4, 4))))) == []
    assert picks_of(DPP(padded(2 * np.ones((4, 4))))) == [0]
    assert picks_of(KDPP(padded(1e-11 * np.array([3, 2, 1, 1, 1])), 4)) == [0, 1, 2, 3]
    assert picks_of(KDPP(padded([1e-18, 1e-200, 1, 1e-17]), 4)) == [2, 3, 0, 1]
    assert KDPP([[2.0]], 0).greedy_map().tolist() == [0]
    assert KDPP([[2.0]], 1).greedy_map().tolist() == [1]


def test_the_scale_decides_nothing_even_among_ties():
    grid = np.arange(N)
    ring = np.exp(np.cos(2 * np.pi * (grid[:, None] - grid) / N))
    picks = {tuple(picks_of(KDPP(c * ring, 4))) for c in np.geomspace(1e-50, 1e50, 37)}
    assert picks == {(0, 6, 3, 9)}


@pytest.mark.parametrize(("rank", "scale"), [(0, 1), (1, 1), (3, 1), (3, 1e-40), (3, 1e40)])
def test_a_size_above_the_rank_is_refused(rank, scale):
    for seed in range(10):
        factor = embedded(seed, N, 3, spread=5)[:, :rank]
        with pytest.raises(ValueError, match=f"k = 4 .* rank is {rank}.*with_ridge"):
            KDPP(scale * factor @ factor.T, 4).greedy_map()


def test_a_refusal_names_the_size_of_the_row_that_failed():
    matrices = np.stack([np.eye(3), np.diag([1, 0, 0])])
    with pytest.raises(ValueError, match=r"k = 3 .* rank is 1"):
        KDPP(matrices, [2, 3]).greedy_map()
    with pytest.raises(ValueError, match=r"k = 12 .* too near"):
        GDPP.from_size_marginal(np.ones((N, N)), np.eye(N + 1)[N]).greedy_map()


def test_near_the_rank_a_result_has_a_finite_log_prob():
    points, outcomes = np.random.default_rng(0).uniform(size=N), set()
    for lengthscale in np.geomspace(3, 1000, 25):
        d = KDPP(np.exp(-(((points[:, None] - points) / lengthscale) ** 2)), 4)
        try:
            outcomes.add(bool(np.isfinite(d.log_prob(d.greedy_map()))))
        except ValueError as error:
            assert "with_ridge" in str(error)
            outcomes.add("near" if "too near" in str(error) else "beyond")
    assert outcomes == {True, "near", "beyond"}


def test_an_item_that_the_rank_rule_forbids_is_passed_over():
    # Item 2 has the largest gain, but only through a near dependence between 0 and 1.
    factor = np.zeros((5, 5))
    factor[:3, :3] = [[1e20, 0, 0], [1e18, 1e14, 0], [0, 1e12, 1e7]]
    factor[3, 3], factor[4, 4] = 2, 1
    assert picks_of(KDPP(padded(factor @ factor.T), 4)) == [0, 1, 3, 4]


def test_a_users_kernel_that_is_not_valid_is_refused():
    def entry(table, x, y):
        return table[x, y]

    for table in (
        [[1, 0.9, 0], [0.9, 1, 0.9], [0, 0.9, 1]],
        np.triu(np.full((3, 3), 0.2)) + np.eye(3),
    ):
        kernel = kernels.Pairwise(jax.tree_util.Partial(entry, jnp.array(table)), np.arange(3))
        with pytest.raises(ValueError, match="nearest_psd"):
            KDPP(kernel, 2).greedy_map()


def test_shortlists_give_the_picks_of_a_search_over_all_items():
    # From equal qualities, where a shortlist soon runs dry, to ones where the first is enough.
    n, k = 6000, 24
    factors = [embedded(1, n, 32, spread) for spread in (0, 0.01, 0.1, 0.2, 2)]
    factors.append(np.repeat(factors[2][: n // 200], 200, axis=0))
    factors.append(np.eye(32)[np.arange(n) // 150 % 32])
    factors.append(factors[2] * 0.6 ** np.arange(32))  # too near the rank for a shortlist
    given = np.array([[-1, -1], [n - 1, 7]])
    for factor in factors:
        d = KDPP(kernels.LowRank(factor), k)
        items = modes.greedy_items(d, given, swaps=False, window=None)
        assert items.tolist() == [greedy(factor, k), greedy(factor, k, [n - 1, 7])]
    with pytest.raises(ValueError, match="rank is 20"):
        d = KDPP(kernels.LowRank(factors[2][:, :20] @ embedded(0, 20, 32)), k)
        modes.greedy_items(d, given, swaps=False, window=None)


def test_a_free_size_gets_the_room_that_it_needs(monkeypatch):
    factor = embedded(0, 300, 60)
    expected = best_prefix(1.5 * factor, np.ones(61))
    d = DPP(kernels.LowRank(1.5 * factor))
    assert len(expected) > 8
    monkeypatch.setattr(modes, "_RUNGS", (8,))
    monkeypatch.setattr(modes, "_TRACED_RUNGS", (8,))
    assert picks_of(d) == expected
    traced = jax.jit(lambda d: d.greedy_map())(d)
    assert np.flatnonzero(traced).tolist() == sorted(expected)
    monkeypatch.setattr(modes, "MAX_ENTRIES", 8 * 300)
    with pytest.raises(ValueError, match="limit"):
        d.greedy_map()


def test_a_dpp_on_many_items_costs_what_its_answer_needs():
    n = 100_000
    quality = np.where(np.arange(n) % 20_000 == 7, 2.0, 0.9)
    d = DPP(kernels.RBF(np.arange(n), 3.0).with_quality(quality))
    assert d.indexed(6).greedy_map().tolist() == [*range(7, n, 20_000), -1]


def test_swaps_end_at_a_local_optimum_and_never_lose():
    changes = set()
    for seed in range(60):
        factor = 1.6 * embedded(seed, N, 14, spread=0.1) + 0.2
        matrix, given = factor @ factor.T, [[], [3]][seed % 2]
        pi = [weights(seed), 0.7 ** np.arange(N + 1), np.r_[np.eye(N)[5], 1e-99]][seed % 3]

        def score(items, matrix=matrix, pi=pi):
            return np.log(pi[len(items)] + 1e-300) + log_det(matrix, sorted(items))

        first = np.array([*given, -1])[:1]
        items = modes.greedy_items(GDPP(matrix, pi), first, swaps=True, window=None).tolist()
        chosen, before = set(items) - {-1}, best_prefix(factor, pi, given)
        assert items[: len(given)] == given and set(items[len(chosen) :]) <= {-1}
        assert score(chosen) >= score(before) - 1e-12
        for out, new in itertools.product([None, *chosen - set(given)], [None, *range(N)]):
            assert score((chosen - {out} | {new}) - {None}) <= score(chosen) + 1e-9
        changes.add(np.sign(len(chosen) - len(before)) if chosen != set(before) else None)
    assert changes >= {None, 0, 1}


def test_a_window_ranks_more_items_than_the_embeddings_have_dimensions():
    for spread in 0, 1:  # past the shortlist, and within it
        factor = embedded(2, 1500, 8, spread)
        d = KDPP(kernels.LowRank(factor).with_ridge(1e-6), 120).condition([5, 9])
        assert picks_of(d, window=4) == greedy(factor, 120, [5, 9], window=4, ridge=1e-6)


def test_sums_that_xla_hands_to_a_library_still_compile():
    factor = embedded(0, 100, 4096)
    assert picks_of(KDPP(kernels.LowRank(factor), 2)) == greedy(factor, 2)
    factor = factor[:, :80]
    assert picks_of(KDPP(kernels.LowRank(factor), 80), window=64) == greedy(factor, 80, window=64)


def test_a_window_follows_the_rank_and_the_size():
    factor = embedded(0, N, 20)
    assert picks_of(KDPP(factor @ factor.T, 4), window=3) == greedy(factor, 4)
    feed = picks_of(DPP(1.2 * factor @ factor.T), window=3)
    order, matrix = greedy(factor, N, window=3), 1.2 * factor @ factor.T
    held = [order[max(t - 3, 0) : t] for t in range(N)]
    gains = [
        log_det(matrix, [*a, b]) - log_det(matrix, a) for a, b in zip(held, order, strict=True)
    ]
    assert feed == order[: np.argmax(np.array(gains) < 0)] and len(feed) > 4
    with pytest.raises(ValueError, match="rank is 3"):
        KDPP(factor[:, :3] @ factor[:, :3].T, N).greedy_map(window=3)


def test_bad_options():
    d = KDPP(np.eye(N), 4)
    for window in 0, -1, 1.5:
        with pytest.raises(ValueError, match="window must be"):
            d.greedy_map(window=window)
    with pytest.raises(ValueError, match="swaps and window"):
        d.greedy_map(swaps=True, window=2)
    with pytest.raises(ValueError, match="limit"):
        KDPP(kernels.RBF(np.arange(100_000), 1.0), 5000).greedy_map()


def test_batches_groups_and_stock():
    factors = np.stack([embedded(seed, N, 6) for seed in range(2)])
    sizes, stock = np.array([[2], [4], [3]]), np.arange(N) % 3 != np.arange(2)[:, None]
    d = KDPP(kernels.LowRank(factors), sizes, available=stock)
    rows = [greedy(factor * own[:, None], 4) for factor, own in zip(factors, stock, strict=True)]
    expected = np.where(np.arange(4) < sizes[..., None], rows, -1)
    assert_array_equal(d.indexed().greedy_map(), expected)
    assert_array_equal(d.greedy_map(), (expected[..., None] == np.arange(N)).any(-2))
    masks = modes.greedy_items(d, None, swaps=False, window=None, masks=True)
    assert_array_equal(masks, d.greedy_map())
    assert d[:0].greedy_map().shape == (0, 2, N)
    group = np.array([2, 0, 2, 1, 1])
    assert_array_equal(d[group].indexed().greedy_map(), expected[group])
    traced = jax.jit(lambda group: d[group].indexed().greedy_map())(np.array([*group, 3]))
    assert_array_equal(traced, [*expected[group], np.full((2, 4), -2)])


def test_under_vmap_a_row_that_fails_is_outside_the_support():
    def rank(factor, k, first):
        d = KDPP(kernels.LowRank(factor), k, max_size=4)
        return modes.greedy_items(d, first, swaps=False, window=None)

    factor = embedded(0, N, 6)
    factors = np.stack([factor] * 5 + [factor * (np.arange(6) < 2), factor])
    factors[-1, 5, 0] = np.nan
    sizes = np.array([4, 3, 1, 4, 4, 3, 3])
    given = np.array([[-1, -1], [-1, 8], [1, 2], [3, 3], [-2, 1], [-1, -1], [-1, -1]])
    expected = [greedy(factor, 4), [*greedy(factor, 3, [8]), -1]] + [[-2] * 4] * 5
    assert jax.jit(jax.vmap(rank))(factors, sizes, given).tolist() == expected


def test_the_example_trades_score_for_topics(capsys):
    reranking.main()
    table = [line.rstrip("%").split()[-3:] for line in capsys.readouterr().out.splitlines()[1:]]
    scores, topics, repeats = np.array(table, float).T
    assert (np.diff(scores[:4]) < 0).all() and topics[3] >= 3 * topics[0]
    assert repeats[-1] == 0 and repeats[-2] > 10
