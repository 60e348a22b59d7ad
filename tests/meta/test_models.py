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


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:scatter inputs")  # NNX keeps its statistics in float32.
def test_an_nnx_model_with_batch_statistics_dropout_and_tied_weights_trains_as_in_its_own_loop(x64):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    batches = np.random.default_rng(0).normal(size=(10, 6, 2))

    def build():
        options = {"param_dtype": float, "rngs": nnx.Rngs(0)}
        first, last = nnx.Linear(2, 2, **options), nnx.Linear(2, 2, **options)
        last.kernel = first.kernel
        norm, dropout = (
            nnx.BatchNorm(2, momentum=0.8, **options),
            nnx.Dropout(0.3, rngs=nnx.Rngs(1)),
        )
        return nnx.Sequential(first, norm, dropout, last)

    def loss(model, x):
        return jnp.mean((model(x) - jnp.sin(x)) ** 2)

    def score(model):
        return loss(model, batches[0])

    gradient = nnx.jit(nnx.grad(loss))

    def own_loop(rate):
        model = build()
        for x in batches:
            step = jax.tree.map(
                lambda p, g: p - rate * g, nnx.state(model, nnx.Param), gradient(model, x)
            )
            nnx.update(model, step)
        return model

    def unrolled(rate):
        return score(meta.unroll(loss, gradtx.sgd(rate), build(), batches).params)

    slope = (score(own_loop(0.101)) - score(own_loop(0.099))) / 0.002
    assert_close(jax.grad(unrolled)(0.1), slope, rtol=1e-3)

    model = build()
    end = meta.unroll(loss, gradtx.sgd(0.1), model, batches).params
    kept = nnx.Param, nnx.BatchStat
    assert_close(nnx.state(end, *kept), nnx.state(own_loop(0.1), *kept), rtol=1e-5, atol=1e-7)
    assert end.layers[0].kernel is end.layers[3].kernel
    assert (end.layers[2].rngs.count[...], model.layers[2].rngs.count[...]) == (10, 0)


def test_a_loss_that_changes_a_parameter_in_place_is_refused():
    def loss(params, _):
        params["w"] *= 2
        return params["w"]

    with pytest.raises(ValueError, match="changed the params in place"):
        meta.unroll(loss, gradtx.sgd(0.1), {"w": 1.0}, steps=2)


@pytest.mark.exhaustive
def test_an_equinox_model_with_batch_statistics_and_dropout(x64):
    layers = [
        eqx.nn.Linear(2, 2, key=KEY),
        eqx.nn.BatchNorm(2, "n", mode="ema"),
        eqx.nn.Dropout(0.3),
    ]
    model, statistics = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    batches = np.random.default_rng(0).normal(size=(3, 6, 2))

    def loss(model, x, statistics, key):
        each = jax.vmap(lambda x, key: model(x, statistics, key=key), 0, (0, None), "n")
        y, statistics = each(x, jax.random.split(key, len(x)))
        return jnp.mean((y - jnp.sin(x)) ** 2), statistics

    def own_loop(rate, model=model, statistics=statistics):
        gradient = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))
        for t, x in enumerate(batches):
            (value, statistics), grads = gradient(model, x, statistics, jax.random.fold_in(KEY, t))
            model = eqx.apply_updates(model, jax.tree.map(lambda g: -rate * g, grads))
        return value

    def unrolled(rate):
        options = {"model_state": statistics, "key": KEY}
        return meta.unroll(loss, gradtx.sgd(rate), model, batches, **options).losses[-1]

    expected = own_loop(0.1), (own_loop(0.10001) - own_loop(0.09999)) / 2e-5
    assert_close(jax.value_and_grad(unrolled)(0.1), expected, rtol=1e-6)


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
