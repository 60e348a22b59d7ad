"""Polar Express, NorMuon, PSGD Kron and KL-SOAP against their papers' algorithms in NumPy."""

import jax
import numpy as np
import pytest

import gradtx
from tests.support import assert_close, jitted, outputs

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
GRADIENTS = RNG.standard_normal((7, 3, 5)) * [0.1, 1, 3, 1, 0.5]
START = RNG.standard_normal((3, 5))


def with_spectrum(values, columns):
    left, right = (
        np.linalg.qr(RNG.standard_normal((n, len(values))))[0] for n in (len(values), columns)
    )
    return left * values @ right.T, left @ right.T


@pytest.mark.parametrize(("steps", "bound"), [(5, 0.16), (6, 6e-3), (9, 1e-10)])
def test_polar_express_reaches_the_polar_factor_from_singular_values_of_a_thousandth(steps, bound):
    g, polar = with_spectrum(np.array([1, 0.1, 0.02, 4e-3, 1.1e-3]), 9)
    (result,) = outputs(jitted(gradtx.scale_by_muon("polar_express", steps)), [g])
    assert np.linalg.norm(result - polar, 2) < bound


@pytest.mark.exhaustive
@pytest.mark.parametrize("steps", [5, 8])
def test_polar_express_is_stable_in_float32_on_a_low_rank(steps):
    g, _ = with_spectrum(np.array([1, 0.5, *[0] * 62]), 256)
    (result,) = outputs(jitted(gradtx.scale_by_muon("polar_express", steps)), [np.float32(g)])
    assert np.linalg.norm(result, 2) < 1.15


def orthogonalized(x):
    left, values, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_normuon():
    """Li et al., 2025, with the Nesterov momentum and the scale of the authors' code."""
    mu, nu, expected = 0, 0, []
    for g in GRADIENTS:
        mu = 0.9 * mu + 0.1 * g
        o = orthogonalized(0.9 * mu + 0.1 * g)
        nu = 0.8 * nu + 0.2 * (o**2).mean(0)
        evened = o / (np.sqrt(nu) + 1e-10)
        step = evened * np.linalg.norm(o) / np.linalg.norm(evened) * (5 / 3) ** 0.5
        expected.append(-0.5 * (step + 0.2 * START))
    tx = jitted(gradtx.normuon(0.5, 0.9, 0.8, 0, 0.2, consistent_rms=None, ns_coeffs="standard"))
    assert_close(outputs(tx, list(GRADIENTS), START), expected, 0, 1e-9)


@pytest.mark.exhaustive
def test_normuon_finds_the_neurons_of_a_weight_and_of_stacked_layers():
    def run(name, gradients, **options):
        tx = jitted(gradtx.normuon(0.5, weight_decay=0, **options))
        return np.array([u[name] for u in outputs(tx, [{name: g} for g in gradients])])

    expected = run("kernel", GRADIENTS)
    assert_close(run("weight", GRADIENTS.mT).mT, expected, 0, 1e-9)
    layers = np.stack([GRADIENTS[::-1], GRADIENTS], 1)
    assert_close(run("kernel", layers, stacked=True)[:, 1], expected, 0, 1e-9)


def kron_directions(gradients, is_due):
    """Li, 2018, with the noise averaged out, and the step size of the author's code."""

    def bound(x):
        column = x @ x[:, (x**2).sum(0).argmax()]
        return np.linalg.norm(x @ column) / np.linalg.norm(column)

    mu, sides = 0, [np.eye(n) for n in gradients[0].shape]
    for t, g in enumerate(gradients, 1):
        mu = 0.9 * mu + 0.1 * g
        m = mu / (1 - 0.9**t)
        if is_due(t):
            a, inverses = sides[0] @ m @ sides[1].T, [np.linalg.inv(q @ q.T) for q in sides]
            for n, seen in enumerate([a @ a.T, a.T @ a]):
                wanted = inverses[n] * np.trace(inverses[1 - n])
                sides[n] = sides[n] - 0.3 * np.triu(seen - wanted) @ sides[n] / bound(seen + wanted)
        d = sides[0].T @ sides[0] @ m @ sides[1].T @ sides[1]
        yield d * min(1, 1.1 / np.sqrt(np.mean(d**2)))


@pytest.mark.exhaustive
def test_kl_soap_finds_a_kronecker_covariance_after_a_long_idle_spell():
    left, right = (with_spectrum(np.geomspace(1, 0.2, n), n)[0] for n in (3, 4))
    busy = 1e-2 * left @ RNG.standard_normal((9000, 3, 4)) @ right
    gradients = np.float32(np.concatenate([np.zeros((5000, 3, 4)), busy]))
    tx = gradtx.scale_by_soap(b2=0.997, kl=True)
    end, _ = jax.lax.scan(lambda s, g: (tx.update(g, s)[1], None), tx.init(gradients[0]), gradients)
    expected = 1e-4 * np.kron(left @ left.T, right.T @ right)
    error = np.kron(end.left[0], end.right[0]) - expected
    assert np.linalg.norm(error) < 0.15 * np.linalg.norm(expected)


def test_psgd_kron():
    options = {"precond_lr": 0.3, "relative_eps": 0, "update_every": 3, "initial_steps": 2}
    tx = jitted(gradtx.psgd_kron(0.5, 0.9, eps=0, weight_decay=0.2, **options))
    directions = kron_directions(GRADIENTS, lambda t: t in (1, 2, 3, 6))
    expected = [-0.5 * (d + 0.2 * START) for d in directions]
    assert_close(outputs(tx, list(GRADIENTS), START), expected, 0, 1e-9)


@pytest.mark.exhaustive
def test_kron_whitens_correlated_gradients_and_survives_a_long_idle_spell():
    left, right = (with_spectrum(np.geomspace(1, 0.05, n), n)[0] for n in (6, 8))
    busy = 1e-3 * left @ RNG.standard_normal((3000, 6, 8)) @ right
    gradients = np.float32(np.concatenate([np.zeros((3000, 6, 8)), busy]))
    tx = gradtx.scale_by_kron(b1=0.0, precond_lr=0.05, update_every=1)

    def step(state, g):
        return tx.update(g, state)[::-1]

    late = jax.lax.scan(step, tx.init(gradients[0]), gradients)[1][-1500:].reshape(1500, -1)
    assert np.linalg.cond(np.cov(busy.reshape(3000, -1).T)) > 1e4
    assert np.linalg.cond(np.cov(late.T)) < 5
