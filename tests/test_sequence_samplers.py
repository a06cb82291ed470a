"""The exact sampler and the chain of the sequential models."""

import numpy as np
import pytest
from reference import all_masks, as_masks, check_fit
from sequence_cases import FULL, KEY, LENGTHS, MASKS, RNG, SHIFT, THIN, N, exact, mixture, plain
from sequence_reference import sequence_law, stepper

from dppdist import GDPP, SeqDPP, SeqGDPP, kernels
from dppdist.diagnostics import mixing_report


@pytest.mark.parametrize("case", [mixture, exact, plain])
def test_exact_draws_fit(case):
    d, probs = case()
    check_fit(d.sample(KEY, (60_000,)), probs)


@pytest.mark.parametrize(
    "options",
    [{"target": 2, "alpha": 0.8}, {"target": 2, "alpha": 0.3, "exact": True}, {}],
    ids=str,
)
def test_chains_fit(options):
    matrix, lengths = FULL[:4, :4], (2, 1, 1)
    probs, d = sequence_law(matrix, lengths, **options), SeqDPP(matrix, lengths)
    if options:
        d = SeqGDPP(matrix, lengths, 2, options["alpha"], exact_total="exact" in options)
    # All chains start from one unlikely sequence, so only their moves can give the law.
    start = all_masks(4)[np.where(probs > 0, probs, 1).argmin()]
    draws = d.sample_mcmc(KEY, 60, num_chains=250, num_warmup=100, thinning=24, init=start)
    check_fit(draws.reshape(-1, 4), probs)


def test_exact_draws_fit_in_a_segment_too_long_to_list():
    items, available = np.array([0, 5, 12, 13, 14]), np.zeros(15, bool)
    available[items] = True
    both = np.zeros((2, 15, 15))
    both[:, items[:, None], items] = FULL[:5, :5], THIN[:5, :5]
    d = SeqGDPP(both, (13, 2), 2, 0.5, weights=[0.3, 0.7], available=available)
    probs = sequence_law([FULL[:5, :5], THIN[:5, :5]], (3, 2), 2, 0.5, weights=[0.3, 0.7])
    check_fit(np.asarray(d.sample(KEY, (20_000,)))[:, items], probs)
    best = all_masks(5)[np.argmax(probs * (all_masks(5).sum(1) == 2))]
    assert np.flatnonzero(d.decode()).tolist() == items[best > 0].tolist()


def test_a_chain_outgrows_its_start_in_a_long_segment():
    d = SeqGDPP(np.eye(20), 20, 12, 2.0)
    sizes = d.sample_mcmc(KEY, 100, num_chains=1, init=np.zeros(20)).sum(-1)
    assert abs(sizes.mean() - 12) < 0.25


def test_long_and_short_segments_together():
    lengths, rng = (200, 3, 4), np.random.default_rng(1)
    points = rng.uniform(size=(207, 2))
    matrix = np.exp(-np.sum((points[:, None] - points) ** 2, axis=-1) / 2 / 0.25**2)
    d = SeqGDPP(kernels.RBF(points, 0.25), lengths, 15, size_shift=[5.0, -1, -1])
    draws = np.asarray(d.sample(KEY, (1,)))

    prior = np.exp(-((np.arange(201) - 10.0) ** 2))
    first = GDPP.from_size_marginal(matrix[:200, :200], prior[:30])
    law = stepper(matrix, lengths, 15, 1.0, [5.0, -1, -1])[1]
    given, second, third = (
        tuple(np.flatnonzero(part) + start)
        for part, start in zip(np.split(draws[0], [200, 203]), (0, 200, 203), strict=True)
    )
    later = law(1, given, len(given))[second] * law(2, second, len(given + second))[third]
    np.testing.assert_allclose(d.log_prob(draws[0]), first.log_prob(draws[0, :200]) + np.log(later))


def test_index_vectors_and_the_report():
    d, probs = exact()
    view = d.indexed()
    assert view.event_shape == (3,) and view.log_prob([0, 0, 4]) == -np.inf
    np.testing.assert_allclose(np.exp(view.log_prob([6, 0, 3])), probs[0b1001001])
    draws = view.sample_mcmc(KEY, 500)
    assert (as_masks(draws, N).sum(-1) == 3).all() and mixing_report(view, draws).ok
    wrong = RNG.choice(
        len(MASKS), (4, 500), p=sequence_law(FULL, LENGTHS, 3, 0.5, 0.8 + SHIFT, True)
    )
    assert "marginals differ" in str(mixing_report(d, MASKS[wrong]))
