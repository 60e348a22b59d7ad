"""The estimates' means are the exact gradient, within their standard errors."""

import functools

import jax
import numpy as np
import pytest

import gradtx
from gradtx.meta import antithetic_es, learnable, persistent_es
from tests.meta.problems import data, loss, network, plain, score
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("x64")

OPTIONS = {"sigma": 1e-3, "pairs": 4000}


def optimizer():
    return learnable(gradtx.sgd(0.05, momentum=0.7), "learning_rate", "momentum")


def errors(estimate, exact):
    """The distances from the exact gradient in standard errors, which must themselves be small."""
    found, error, exact = (
        np.array(jax.tree.leaves(x)) for x in (estimate.grad, estimate.standard_error, exact)
    )
    assert (error < 0.05 * abs(exact).max()).all()
    return abs(found - exact) / error


@pytest.mark.exhaustive
def test_antithetic_pairs():
    def exact(tx):
        return score(plain(loss, tx, network(), data(12))[0])

    options = OPTIONS | {"noise_key": jax.random.key(0), "outer_loss": lambda r: score(r.params)}
    estimate = antithetic_es(loss, optimizer(), network(), data(12), **options)
    assert errors(estimate, jax.grad(exact)(optimizer())).max() < 3
    assert_close(estimate.value, exact(optimizer()), rtol=1e-4)
    in_turns = antithetic_es(loss, optimizer(), network(), data(12), pairs_at_once=1500, **options)
    assert_close(in_turns, estimate, rtol=1e-8)


@pytest.mark.exhaustive
def test_persistent_pairs_see_past_the_window():
    @jax.jit
    def window(start, batches, key, particles=None, state=None):
        options = OPTIONS | {"noise_key": key, "particles": particles, "state": state}
        return persistent_es(loss, optimizer(), start, batches, **options)

    particles = None
    for n in range(4):
        batches = [x[3 * n : 3 * n + 3] for x in data(12)]
        estimate = window(network(), batches, jax.random.key(n), particles)
        particles = estimate.particles

    exact = jax.grad(lambda tx: plain(loss, tx, network(), data(12))[2][9:].sum())(optimizer())
    assert errors(estimate, exact).max() < 3
    params, state, _ = plain(loss, optimizer(), network(), [x[:9] for x in data(12)])
    truncated = window(params, batches, jax.random.key(9), state=state)
    assert errors(truncated, exact).max() > 10


def test_any_pytree_is_perturbed_and_diverged_runs_are_counted_and_left_out():
    def inner(p, _, hyper):
        return p * jax.numpy.where(hyper["cliff"] > 1, np.nan, hyper["slope"])

    options = {"noise_key": jax.random.key(0), "sigma": 0.5, "pairs": 4000, "steps": 2}
    options |= {"hyper": {"slope": 1.0, "cliff": 0.0}, "outer_loss": lambda run: run.params}
    estimate = antithetic_es(inner, gradtx.sgd(0.5), 0.0, **options)
    assert errors(estimate, {"slope": -1.0, "cliff": 0.0}).max() < 3
    assert_close(estimate.value, -1.0)
    # A pair has a run beyond two standard deviations with a chance of 4.55%.
    assert abs(estimate.diverged - 182) < 40


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"sigma": 0}, "sigma must be positive"),
        ({"pairs": 1}, "pairs must be at least 2"),
        ({"pairs_at_once": -1}, "pairs_at_once must be at least 1"),
        ({"sigmas": 1}, "no option 'sigmas'.*'sigma'"),
        ({"particles": None}, "no option 'particles'"),
        ({"tx": gradtx.adam(0.1)}, "say what to perturb"),
        ({"hyper": 1.0}, "with hyper, pass an outer_loss"),
        ({"hyper": {"n": np.arange(2)}}, r"hyper\['n'\] must hold floats"),
        ({"outer_loss": lambda r: r.losses}, "outer_loss must return a real scalar"),
    ],
)
def test_bad_input_is_named(changes, complaint):
    run = functools.partial(antithetic_es, loss, params=network(), batches=data(2))
    with pytest.raises((TypeError, ValueError), match=complaint):
        run(**{"tx": optimizer(), "noise_key": jax.random.key(0)} | changes)
