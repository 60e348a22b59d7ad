"""Runs as people have them: 16-bit params, modules, callbacks, and runs that go on."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import gradtx
from gradtx import meta
from tests.support import assert_close

KEY = jax.random.key(0)


def parabola(p, _):
    return (p.astype(float) - 1) ** 2 / 2


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_run_on_a_curved_loss_has_the_true_derivatives(dtype, differentiate):
    def end(rate, start):
        run = meta.unroll(parabola, gradtx.sgd(rate), start.astype(dtype), steps=1000)
        return run.params.astype(float)

    slopes = jax.jit(differentiate(end, (0, 1)))(1e-3, 0.0)
    assert_close(slopes, (1000 * 0.999**999, 0.999**1000), rtol=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", [gradtx.sgd(0.1), gradtx.flatten(gradtx.sgd(0.1)), optax.sgd(0.1)])
def test_an_equinox_modules_python_floats_are_settings(tx):
    model = eqx.nn.MultiheadAttention(1, 2, dropout_p=0.5, key=KEY)
    x = jnp.arange(6.0).reshape(3, 2)

    def loss(model, _, key):
        return model(x, x, x, key=key).var()

    end = meta.unroll(loss, tx, model, steps=1, key=KEY).params
    grads = eqx.filter_grad(loss)(model, None, jax.random.fold_in(KEY, 0))
    assert end.dropout.p == 0.5
    assert_close(end.value_proj.weight, model.value_proj.weight - 0.1 * grads.value_proj.weight)


def test_an_nnx_module_that_changes_itself_is_refused_with_the_cure():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    x, tx = jnp.arange(4.0).reshape(4, 1), gradtx.sgd(0.1)
    model = nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"changed the params in place.*nnx.split"):
        meta.unroll(lambda model, _: model(x).sum(), tx, model, steps=2)

    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, _, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x).sum(), nnx.split(model, nnx.Param, ...)[2]

    run = meta.unroll(loss, tx, params, steps=2, model_state=rest)
    assert_close(nnx.merge(graph, params, run.model_state).layers[0].mean[0], 1.5 * (1 - 0.99**2))

    model.eval()
    end = meta.unroll(lambda model, _: model(x).sum(), tx, model, steps=2).params.layers[0]
    assert (end.mean[0], end.var[0]) == (0, 1)
    assert_close(end.bias[0], -0.8)


def through(callback):
    def end(rate):
        def loss(p, t):
            return (p - callback(jax.ShapeDtypeStruct((), np.float32), t)) ** 2 / 2

        return meta.unroll(loss, gradtx.sgd(rate), 0.0, jnp.arange(2.0)).params

    return jax.grad(end)


@pytest.mark.parametrize(
    "call",
    [
        lambda draw, shape, t: io_callback(draw, shape, t),
        lambda draw, shape, t: jax.pure_callback(draw, shape),
        lambda draw, shape, t: jax.pure_callback(draw, shape, t),
    ],
    ids=["io", "no arguments", "an argument"],
)
def test_a_callback_that_draws_anew_is_refused(call):
    counter = itertools.count(1)

    def draw(*_):
        return np.float32(next(counter))

    with pytest.raises(Exception, match="gets other values from a callback"):
        jax.block_until_ready(through(lambda *args: call(draw, *args))(0.25))


def test_a_pure_callback_has_its_derivative():
    # The end is r·(1 − r) + 2·r.
    assert through(lambda *args: jax.pure_callback(lambda t: t + 1, *args))(0.25) == 2.5


@pytest.mark.parametrize("tx", [gradtx.sgd(0.1), optax.adam(0.1)])
def test_a_run_that_goes_on_draws_the_noise_of_one_long_run(tx):
    def noisy(p, _, key):
        return p * jax.random.normal(key)

    first = meta.unroll(noisy, tx, 1.0, steps=3, key=KEY)
    second = meta.unroll(noisy, tx, first.params, steps=2, key=KEY, state=first.state)
    assert_close(second.losses, meta.unroll(noisy, tx, 1.0, steps=5, key=KEY).losses[3:])


def test_a_hyperparameter_that_acts_through_init_reaches_every_method():
    # One Adagrad step from 0 ends at p = 0.1/√(1 + s), where s is the first accumulator.
    tx = meta.learnable(gradtx.adagrad(0.1, 1.0, 0.0), "initial_accumulator_value")
    by_log = (0.1 * 2**-0.5 - 1) * -0.05 * 2**-1.5
    estimate = meta.antithetic_es(parabola, tx, 0.0, steps=2, noise_key=KEY, sigma=0.01, pairs=2000)
    tuned = meta.online(parabola, tx, 0.0, steps=2, outer=gradtx.sgd(0.0), discount=1.0)
    assert_close(*jax.tree.leaves(estimate.grad), by_log, rtol=0.1)
    assert_close(jax.tree.leaves(tuned.hypergradients)[0][1], by_log, rtol=1e-4)


def shrink(updates, params):
    moved = params + updates
    return jnp.sign(moved) * jnp.maximum(abs(moved) - 0.005, 0) - params


def fitted(tx, target):
    def loss(p, _):
        return jnp.sum((p - jnp.array([10.0, target])) ** 2) / 2

    return meta.implicit(loss, tx, jnp.ones(2), steps=60).params[1]


BOUNDED = gradtx.chain(gradtx.sgd(0.5), gradtx.keep_params_nonnegative())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        BOUNDED,
        gradtx.chain(gradtx.sgd(gradtx.linear_schedule(0, 0.5, 5)), gradtx.stateless(shrink)),
        optax.chain(optax.add_decayed_weights(0.005), optax.sgd(0.5)),
    ],
    ids=["constraint", "proximal step", "optax's decay"],
)
def test_an_implicit_gradient_refuses_an_end_that_is_not_a_minimum(tx):
    with pytest.raises(Exception, match="does more here than follow the gradient"):
        jax.block_until_ready(jax.grad(fitted, 1)(tx, -0.005))


@pytest.mark.exhaustive
def test_but_not_a_bound_that_is_inactive_or_a_leaf_that_is_held():
    assert_close(jax.grad(fitted, 1)(BOUNDED, 2.0), 1.0)

    def held(target):
        tx = gradtx.partition({0: gradtx.sgd(0.25), 1: gradtx.set_to_zero()}, [0, 1])

        def loss(p, _):
            return (p[0] - target) ** 2 + (p[0] - p[1]) ** 2 / 2

        return meta.implicit(loss, tx, [0.0, 1.0], steps=30).params[0]

    assert_close(jax.grad(held)(1.0), 2 / 3)
