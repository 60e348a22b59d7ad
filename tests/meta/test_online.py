import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx.meta import learnable, online
from tests.meta.problems import data, loss, network, plain, score, temporary_bytes
from tests.support import assert_close, central_differences

pytestmark = pytest.mark.usefixtures("x64")


def adam():
    return learnable(gradtx.adam(0.02, eps=1e-3), "learning_rate", "b1", "b2")


@pytest.mark.exhaustive
@pytest.mark.parametrize("validate", [False, True])
def test_without_discount_or_updates_the_gradient_is_exact(validate):
    def last_loss(tx):
        if validate:
            return score(plain(loss, tx, network(), [x[:-1] for x in data(9)])[0])
        return plain(loss, tx, network(), data(9))[2][-1]

    options = {"outer_loss": (lambda p, _: score(p)) if validate else None, "discount": 1}
    result = online(loss, adam(), network(), data(9), outer=gradtx.sgd(0), **options)
    last = jax.tree.map(lambda x: x[-1], result.hypergradients)
    assert_close(last, central_differences(jax.jit(last_loss), adam()), rtol=1e-5, atol=1e-9)
    assert_close(result[:3], plain(loss, adam(), network(), data(9)), rtol=1e-9)


@pytest.mark.parametrize("discount", [0, 0.5])
def test_a_quadratic_by_hand(discount):
    p, log_rate, influence, rates = 1.0, np.log(0.1), 0.0, []
    for _ in range(6):
        rates.append(rate := np.exp(log_rate))
        log_rate -= 2 * p * influence
        p, influence = (1 - rate) * p, discount * (1 - rate) * influence - rate * p

    tx = learnable(gradtx.sgd(0.1), "learning_rate")
    result = online(lambda p, _: p**2 / 2, tx, 1.0, steps=6, outer=gradtx.sgd(2), discount=discount)
    assert_close((result.params, result.history["learning_rate"]), (p, np.array(rates)), 1e-12)


@pytest.mark.exhaustive
def test_a_run_in_two_calls_is_the_same_run():
    run = functools.partial(online, loss, outer=gradtx.adam(0.1))
    whole = run(adam(), network(), data(8))
    half = run(adam(), network(), [x[:4] for x in data(8)])
    rest = run(half.tx, half.params, [x[4:] for x in data(8)], state=half.state, tuner=half.tuner)
    assert_close((rest.params, rest.tx), (whole.params, whole.tx), rtol=1e-12)


@pytest.mark.exhaustive
def test_memory_does_not_grow():
    def tuned(start, steps):
        return online(lambda p, _: p.var(), adam(), start, steps=steps, outer=gradtx.sgd(1)).tx

    short, long = (
        temporary_bytes(functools.partial(tuned, steps=n), jnp.ones(999)) for n in (10, 10_000)
    )
    assert long == short


@pytest.mark.exhaustive
def test_any_pytree_is_learned_beside_the_optimizer():
    def weighted(params, batch, hyper):
        return hyper["weight"] * loss(params, batch) + hyper["penalty"] @ params["v"] ** 2

    def last_loss(pair):
        inner = functools.partial(weighted, hyper=pair[1])
        return score(plain(inner, pair[0], network(), [x[:-1] for x in data(6)])[0])

    hyper = {"weight": 1.5, "penalty": np.full(3, 0.1)}
    options = {"outer_loss": lambda p, _: score(p), "discount": 1, "outer": gradtx.sgd(0)}
    result = online(weighted, adam(), network(), data(6), hyper=hyper, **options)
    last = jax.tree.map(lambda x: x[-1], result.hypergradients)
    assert_close(last, central_differences(jax.jit(last_loss), (adam(), hyper)), 1e-5, 1e-9)
    assert_close((result.hyper, result.history["hyper"]["weight"]), (hyper, np.full(6, 1.5)))


def test_a_gradient_that_is_not_finite_is_counted_and_left_out():
    options = {"hyper": 1, "outer": gradtx.sgd(1.0), "outer_loss": lambda p, scale: scale * p}
    scales = np.array([1, np.inf, 1])
    result = online(lambda p, _, slope: slope * p, gradtx.sgd(0.1), 0.0, scales, **options)
    assert result.diverged == 1
    assert_close(result.hyper, 1.1)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="say what to tune"):
        online(loss, gradtx.adam(0.1), network(), data(2), outer=gradtx.sgd(1))
    with pytest.raises(ValueError, match="discount must be"):
        online(loss, adam(), network(), data(2), outer=gradtx.sgd(1), discount=2)
    with pytest.raises(TypeError, match="online: outer must be a transformation"):
        online(loss, adam(), network(), data(2), outer=gradtx.sgd)
