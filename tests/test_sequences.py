"""SeqDPP and SeqGDPP against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from cases import gram
from numpyro.infer.util import log_density
from reference import all_masks, differences
from sequence_cases import (
    FULL,
    KEY,
    LENGTHS,
    MASKS,
    MATRICES,
    OTHER,
    SHIFT,
    THIN,
    TWINS,
    N,
    exact,
    mixture,
    plain,
)
from sequence_reference import chance, classic, sequence_law, stepper

from dppdist import DPP, GDPP, SeqDPP, SeqGDPP, kernels, mcmc


def check_law(logs, probs):
    np.testing.assert_allclose(np.exp(logs).sum(0), 1, rtol=0, atol=1e-9)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(logs, np.log(probs), rtol=0, atol=1e-9)


def test_seqdpp_equals_enumeration():
    probs = np.stack([sequence_law(matrix, LENGTHS) for matrix in MATRICES], axis=1)
    check_law(SeqDPP(MATRICES, LENGTHS).log_prob(MASKS[:, None]), probs)


@pytest.mark.parametrize("scale", [1.0, 1e-50, 1e50])
def test_seqgdpp_equals_enumeration_at_any_scale(scale):
    probs = np.stack([sequence_law(m, LENGTHS, 3.5, 0.7, SHIFT) for m in MATRICES], axis=1)
    d = SeqGDPP(scale * MATRICES, LENGTHS, 3.5, 0.7, size_shift=SHIFT)
    check_law(d.log_prob(MASKS[:, None]), probs)


@pytest.mark.parametrize("case", [mixture, exact, plain])
def test_variants_equal_enumeration(case):
    d, probs = case()
    check_law(d.log_prob(MASKS), probs)


def test_single_segments_given_another_past():
    d, law = SeqGDPP(FULL, LENGTHS, 4), stepper(FULL, LENGTHS, 4)[1]
    past, laws = [1, 0, 1, 0, 1, 1, 1], [law(0, (), 0), law(1, (0, 2), 2), law(2, (), 2)]
    modes = d.segment_modes(past)
    assert np.flatnonzero(modes).tolist() == [i for p in laws for i in max(p, key=p.get)]
    np.testing.assert_allclose(
        np.exp(d.segment_log_probs(modes, past)), [max(p.values()) for p in laws]
    )


def test_one_segment_is_a_dpp_or_a_gdpp():
    np.testing.assert_allclose(SeqDPP(FULL, N).log_prob(MASKS), DPP(FULL).log_prob(MASKS))
    same = GDPP.from_size_marginal(FULL, np.exp(-0.5 * (np.arange(N + 1) - 3) ** 2))
    np.testing.assert_allclose(SeqGDPP(FULL, N, 3, 0.5).log_prob(MASKS), same.log_prob(MASKS))


def test_sequences_of_different_lengths_share_a_plate():
    available = np.array([[1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0], [0, 1, 1, 0, 1, 1, 0]])
    targets, values = np.array([4, 2, 3]), available * [1, 0, 1, 1, 0, 1, 0]
    values[2, 1] = 1

    def model(available, targets, values):
        with numpyro.plate("sequence", 3):
            d = SeqGDPP(FULL, LENGTHS, targets, exact_total=True, available=available)
            numpyro.sample("y", d[np.array([2, 0, 1])], obs=values[np.array([2, 0, 1])])

    values[1, 2] = 0
    expected = sum(
        np.log(chance(value, *stepper(FULL, LENGTHS, target, exact=True, available=stock)))
        for stock, target, value in zip(available, targets, values, strict=True)
    )
    traced = jax.jit(lambda *args: log_density(model, args, {}, {})[0])
    np.testing.assert_allclose(traced(available, targets, values), expected)
    assert traced(available, np.array([4, 5, 3]), values) == -np.inf
    short = chance(values[1, :4], *stepper(FULL[:4, :4], (3, 1), 2, exact=True))
    assert short == chance(
        values[1], *stepper(FULL, LENGTHS, 2, exact=True, available=available[1])
    )


def test_derivatives_reach_every_parameter():
    points, mask = np.array([0, 0.7, 1.1, 2, 2.4, 3.3, 4]), np.array([1, 1, 1, 1, 1, 0, 1])
    quality = np.array([30, 1e-2, 1e-3, 1, 1, 2, 1])  # the first segment goes by its spectrum

    def log_prob(t):
        both = kernels.RBF(points, t[:2]).with_quality(quality)
        d = SeqGDPP(both, LENGTHS, t[2], t[3], size_shift=t[4] * SHIFT, weights=t[5:])
        return d.log_prob(mask)

    def enumerated(t):
        both = np.exp(-((points[:, None] - points) ** 2) / 2 / t[:2, None, None] ** 2)
        steps = stepper(
            both * np.outer(quality, quality), LENGTHS, *t[2:4], t[4] * SHIFT, weights=t[5:]
        )
        return np.log(chance(mask, *steps))

    at, slope = np.array([0.5, 0.9, 3.0, 0.7, 1.0, 0.4, 0.6]), jax.jit(jax.grad(log_prob))
    np.testing.assert_allclose(slope(at), differences(enumerated, at), rtol=1e-6)


def test_second_derivatives_at_ties():
    mask = np.array([1, 0, 1, 1, 0, 1, 0])

    def enumerated(t):
        return np.log(chance(mask, *stepper(np.eye(N) + t[0] * (FULL - OTHER), LENGTHS, 3)))

    def log_prob(t):
        return SeqGDPP(np.eye(N) + t * (FULL - OTHER), LENGTHS, 3).log_prob(mask)

    expected = differences(lambda t: differences(enumerated, t, 1e-2), [0.0], 1e-2)
    np.testing.assert_allclose(jax.jit(jax.hessian(log_prob))(0.0), expected[0, 0], rtol=1e-5)


def test_traced_values_of_any_size():
    d = SeqGDPP(kernels.RBF(np.arange(600.0), 1.0), 10, 60, 0.2)
    traced, few = jax.jit(d.log_prob), np.arange(600) % 7 == 0
    for mask in few, few | (np.arange(600) < 9):
        np.testing.assert_allclose(traced(mask), d.log_prob(mask))


@pytest.mark.timeout(120)
def test_vectorized_chains_on_a_long_sequence_do_not_deadlock():
    points = np.random.default_rng(0).normal(size=(20_000, 2))
    mask = np.arange(20_000) % 9 == 0

    def log_prob(lengthscale):
        return SeqGDPP(kernels.RBF(points, lengthscale), 10, 2000).log_prob(mask)

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_prob)))(np.array([0.5, 0.5001]))
    np.testing.assert_allclose(slopes.mean(), np.diff(values) / 1e-4, rtol=1e-5)


def test_a_smooth_kernel_does_not_make_the_likelihood_jump():
    mask = np.arange(20) % 10 == 2

    def log_prob(lengthscale):
        return SeqGDPP(kernels.RBF(np.arange(20.0), lengthscale), 10, 2, 0.01).log_prob(mask)

    # The numerical rank falls from 10 to 7 here, and those sizes have a chance of several percent.
    logs = jax.jit(jax.vmap(log_prob))(np.geomspace(5, 60, 200))
    assert np.abs(np.diff(logs, 2)).max() < 1e-3


@pytest.mark.parametrize("case", [mixture, exact, plain])
def test_decoders_on_a_small_case(case):
    d, probs = case()
    sizes = MASKS.sum(1)
    best = probs.max() if case is plain else probs[sizes == 3].max()
    np.testing.assert_allclose(np.exp(d.log_prob(d.greedy_map())), best)


def test_the_lattice_finds_the_enumerated_optimum():
    lengths, matrix = (4, 2, 4, 3), gram(np.random.default_rng(2), 13)
    d = SeqGDPP(matrix, lengths, 4, 0.4)
    probs, sizes = sequence_law(matrix, lengths, 4, 0.4), all_masks(13).sum(1)
    for size in (0, 1, 4, 9, 13):
        assert d.decode(size).tolist() == all_masks(13)[np.argmax(probs * (sizes == size))].tolist()
    assert d.decode_classic().tolist() == classic(matrix, lengths, 4, 0.4).tolist()


def test_long_decodings_have_their_length_and_beat_the_classic_one():
    rng = np.random.default_rng(3)
    kernel = kernels.RBF(rng.normal(size=(200, 3)), 1.5).with_quality(rng.lognormal(0, 0.3, 200))
    d = SeqGDPP(kernel, 8, 6)
    stepwise = np.asarray(d.decode_classic())
    assert stepwise.tolist() == classic(kernel.to_dense(), [8] * 25, 6).tolist()
    for size in (stepwise.sum(), 6, 11):
        assert d.decode(size).sum() == size
    whole = d.decode(stepwise.sum())
    assert d.log_prob(whole) > d.log_prob(stepwise)
    assert np.flatnonzero(whole).min() < np.flatnonzero(stepwise).min()


def test_decoding_finds_the_one_way_through_a_low_rank_kernel():
    # Two neighbours hold at most 4 items, so 20 items need the sizes 4, 0, 4, 0, ...
    d = SeqGDPP(kernels.LowRank(np.random.default_rng(0).normal(size=(90, 4))), 10, 20)
    assert d.greedy_map().reshape(9, 10).sum(1).tolist() == [4, 0] * 4 + [4]


def test_a_long_segment_does_not_widen_many_short_ones():
    assert SeqDPP(
        kernels.RBF(np.arange(5500.0), 1.0), [500] + [50] * 100
    )._model.segments.widths == (50, 500)


def indefinite(x, y):
    return jnp.where(x == y, 1.0, 0.9 * (jnp.abs(x - y) == 1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SeqDPP(FULL, (3, 3)), "add up to 6, but the kernel has 7"),
        (lambda: SeqDPP(FULL, (3, 0, 4)), "whole lengths"),
        (lambda: SeqDPP(kernels.RBF(np.arange(5000.0), 1.0), 2500), "limit is 2,048"),
        (lambda: SeqDPP([FULL, FULL], 3, weights=[1, 1, 1]), "3 entries.*2 kernels"),
        (lambda: SeqDPP(kernels.Pairwise(indefinite, np.arange(7.0)), LENGTHS), "semidefinite"),
        (lambda: SeqGDPP(FULL, 3, 2, -1.0), "alpha must not be negative"),
        (lambda: SeqGDPP(FULL, 3, 2, size_shift=[0, 0]), "each of the 3 segments"),
        (lambda: SeqGDPP(FULL, 3, 8, exact_total=True), "cannot be met"),
        (lambda: SeqGDPP(FULL, 3, 2.5, exact_total=True), "whole number"),
        (lambda: SeqGDPP(FULL, 3, 2, exact_total=True, available=np.arange(N) < 1), "cannot be"),
        (lambda: SeqGDPP(THIN, LENGTHS, 2, exact_total=True), "dead end.*with_ridge"),
        (lambda: SeqGDPP(TWINS, LENGTHS, 2, exact_total=True), "dead end.*with_ridge"),
        (lambda: exact()[0].decode(4), "no size but target_size"),
        (lambda: plain()[0].decode(7), "no possible sequence"),
        (lambda: plain()[0].sample_mcmc(KEY, 1, chain=mcmc.Swap()), "cannot reach"),
        (lambda: plain()[0].sample_mcmc(KEY, 1, init=np.ones(N)), "init must hold"),
    ],
)
def test_faults_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
