import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.support import assert_close, draw, draws, step, train


def rate_of(tx, state):
    return gradtx.get_hyperparameter(tx, "learning_rate", state)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "direction", [gradtx.identity(), gradtx.trace(0.9), gradtx.scale_by_adam()]
)
def test_unnormalized_it_descends_the_gradient_of_the_loss_by_the_rate(direction):
    def loss(params):
        return sum(jnp.cosh(leaf).sum() for leaf in params.values())

    tx = gradtx.adapt_learning_rate(direction, 0.1, 0.003, normalized=False)
    start = draw(0, float)
    grads = jax.grad(loss)(start)

    def loss_after_a_step(rate):
        plain = gradtx.chain(direction, gradtx.scale_by_learning_rate(rate))
        return loss(train(plain, start, [grads])[0])

    params, state = train(tx, start, [grads])
    _, state = step(tx, params, state, jax.grad(loss)(params))
    assert_close(rate_of(tx, state), 0.1 - 0.003 * jax.grad(loss_after_a_step)(0.1), rtol=1e-12)


@pytest.mark.parametrize("per_leaf", [False, True])
def test_it_follows_caffe2s_formula_on_the_previous_direction(per_leaf):
    tx = gradtx.adapt_learning_rate(gradtx.trace(0.5), 0.1, 0.3, per_leaf=per_leaf)
    params, _ = train(tx, draw(0), draws(5))
    for names in (["b"], ["w"]) if per_leaf else (["b", "w"],):

        def flat(tree, names=names):
            return np.concatenate([np.ravel(tree[name]) for name in names])

        x, rate, previous = flat(draw(0)), 0.1, 0 * flat(draw(0))
        for g in map(flat, draws(5)):
            rate *= 1 + 0.3 * g @ previous / max(np.linalg.norm(g) * np.linalg.norm(previous), 1e-9)
            previous = 0.5 * previous + g
            x = x - rate * previous
        assert_close(flat(params), x)


@pytest.mark.parametrize("normalized", [False, True])
def test_the_rate_never_reaches_zero(normalized):
    tx = gradtx.adapt_learning_rate(gradtx.identity(), 1.0, 5.0, normalized=normalized)
    _, state = train(tx, 0.0, [1.0, -1.0] * 100)
    assert 0 < rate_of(tx, state) < 1e-30


def test_replacing_the_rate_restarts_it_and_a_schedule_scales_it():
    tx = gradtx.adapt_learning_rate(gradtx.identity(), {"a": 1.0, "b": 2.0}, 0.5, per_leaf=True)
    ones = {"a": 1.0, "b": 1.0}
    _, state = train(tx, ones, [ones] * 2)
    assert rate_of(tx, state) == {"a": 1.5, "b": 3}
    tx = gradtx.set_hyperparameter(tx, "learning_rate", {"a": 1.0, "b": 0.5})
    assert rate_of(tx, state) == {"a": 1.5, "b": 0.5}
    assert tx.update(ones, state)[0] == {"a": -2.25, "b": -0.75}

    tx = gradtx.adapt_learning_rate(gradtx.identity(), gradtx.linear_schedule(0, 4, 4), 0.5)
    _, state = train(tx, 0.0, [1.0] * 3)
    assert_close(rate_of(tx, state), 3 * 1.5**2)


def test_a_direction_with_its_own_rate_is_refused():
    with pytest.raises(ValueError, match="adam has a learning rate of its own"):
        gradtx.adapt_learning_rate(gradtx.adam(0.1), 0.1)
