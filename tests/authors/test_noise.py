"""What is random has the distribution that its paper gives it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gradtx
from tests.authors.problem import wells, wells_gradient

pytestmark = pytest.mark.usefixtures("x64")
SIZE, STEPS = 20_000, 4


def updates(tx, grads, params, steps=STEPS, **extra):
    def step(state, _):
        return tx.update(grads, state, params, **extra)[::-1]

    return np.asarray(jax.jit(lambda: jax.lax.scan(step, tx.init(params), length=steps)[1])())


def assert_independent_standard_normals(rows):
    # Each bound is five standard errors.
    assert np.abs(rows.std(1) - 1).max() < 5 / np.sqrt(2 * SIZE)
    assert np.abs(np.corrcoef(rows) - np.eye(STEPS)).max() < 5 / np.sqrt(SIZE)
    assert stats.kstest(rows.ravel(), "norm").pvalue > 1e-4


@pytest.mark.parametrize(
    ("tx", "factor"),
    [(gradtx.noisy_sgd(0.1, 0.3, 0.55, key=0), -0.1), (gradtx.add_noise(0.3, 0.55, key=1), 1)],
    ids=["noisy_sgd", "add_noise"],
)
def test_gradient_noise_has_the_variance_of_neelakantan_et_al(tx, factor):
    steps = updates(tx, np.full(SIZE, 2.0), np.zeros(SIZE))
    variances = 0.3 / (1 + np.arange(STEPS)[:, None]) ** 0.55
    assert_independent_standard_normals((steps / factor - 2) / np.sqrt(variances))


def test_dpsgd_adds_the_noise_of_abadi_et_al_to_the_sum():
    steps = updates(gradtx.dpsgd(0.1, 2.0, 1.5, key=0), np.zeros((3, SIZE)), np.zeros(SIZE))
    assert_independent_standard_normals(steps / -0.1 * 3 / (2 * 1.5))


@pytest.mark.exhaustive
def test_hutchinsons_estimates_come_evenly_from_all_vectors_of_signs():
    x, eye = np.array([0.5, -1.0, 2.0]), np.eye(3)
    # A complex step gives a derivative to the last digit.
    hessian = np.array([wells_gradient(x + 1e-20j * e).imag / 1e-20 for e in eye])
    # r and −r give the same estimate.
    signs = np.array([(1, *rest) for rest in itertools.product((1, -1), repeat=2)])
    tx = gradtx.hutchinson_estimator_diag_hessian()
    estimates = updates(tx, x, jnp.asarray(x), 400, obj_fn=wells)
    matches = np.isclose(estimates[:, None], signs * (signs @ hessian), rtol=1e-6).all(2)
    assert (matches.sum(1) == 1).all()
    assert stats.chisquare(matches.sum(0)).pvalue > 1e-4
