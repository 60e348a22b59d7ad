"""A state in 8 or 16 bits."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import gradtx
from tests.checkpoints.stores import STORES
from tests.contract.catalogue import every_rule_with_state
from tests.support import AS_SHIPPED, assert_close, draw, draws, scan_train, stack, step, train

SHAPES = {"b": (3,), "w": (64, 64)}
ADAM = gradtx.adam(1e-3)
SMALL = gradtx.quantize_state(ADAM)


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def distance(a, b):
    return gradtx.global_norm(gradtx.tree.sub(a, b))


@pytest.mark.exhaustive
@hypothesis.given(st.lists(st.integers(1, 1100), min_size=1, max_size=4))
def test_any_large_shape_takes_under_28_percent(shape):
    hypothesis.assume(4096 <= np.prod(shape, dtype=float) < 2**31)
    param = jax.ShapeDtypeStruct(shape, jnp.float32)
    assert size(jax.eval_shape(SMALL.init, param)) < 0.28 * size(jax.eval_shape(ADAM.init, param))


def test_temporaries_do_not_undo_the_saving():
    param = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    donating = jax.jit(functools.partial(step, SMALL), donate_argnums=(0, 1))
    memory = (
        donating.lower(param, jax.eval_shape(SMALL.init, param), param)
        .compile(AS_SHIPPED)
        .memory_analysis()
    )
    assert memory.temp_size_in_bytes < 0.1 * size(param)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.08), (16, 1e-3)])
def test_a_slow_average_does_not_stall(bits, tolerance):
    # One element in each block keeps its scale fixed, so only the codes can move.
    def gradient(t):
        return jnp.where(jnp.arange(4096) % 64 == 0, 1, jnp.where(t < 200, 1, 0.01))

    tx = gradtx.quantize_state(ADAM, bits)
    nu = jax.jit(scan_train, static_argnums=0)(
        tx, jnp.zeros(4096), jax.vmap(gradient)(jnp.arange(2000))
    )[1].nu
    expected = (1 - 0.999**200) * 0.999**1800 + 1e-4 * (1 - 0.999**1800)
    assert_close(nu.reshape(64, 64)[:, 1:].mean(), expected, tolerance)
    assert_close(nu.reshape(64, 64)[:, 1:], np.full((64, 63), expected), 4 * tolerance)


def test_noisy_moments_of_very_different_sizes_have_no_bias():
    rng = np.random.default_rng(0)
    sizes = np.tile(np.logspace(-3, 0, 64, dtype=np.float32), (64, 1))
    gradients = sizes * (1 + rng.standard_normal((1000, 64, 64), np.float32))
    ours, exact = (scan_train(tx, jnp.zeros((64, 64)), gradients)[0] for tx in (SMALL, ADAM))
    assert_close(ours.mean(0), exact.mean(0), rtol=0.05)


def test_a_tiny_element_beside_a_large_one_takes_no_giant_step():
    grads = jnp.tile(jnp.logspace(-12, 0, 64), 64)
    params, _ = train(SMALL, jnp.zeros(4096), [grads] * 5)
    assert abs(params).max() < 2 * 5e-3


@every_rule_with_state
@pytest.mark.exhaustive
def test_every_transformation_stays_near_its_float32_run(tx):
    start, gradients = draw(0, shapes=SHAPES), stack(draws(4, shapes=SHAPES))
    ours, exact = (scan_train(t, start, gradients)[0] for t in (gradtx.quantize_state(tx, 16), tx))
    assert distance(ours, exact) <= 0.03 * distance(exact, start)


def test_a_meta_gradient_is_refused():
    def final(rate):
        tx = gradtx.quantize_state(gradtx.adam(rate))
        run = gradtx.meta.unroll(
            lambda p, x: jnp.sum((p - x) ** 2), tx, jnp.zeros(4096), jnp.ones(3)
        )
        return run.params.sum()

    for differentiate in (jax.grad, jax.jacfwd):
        with pytest.raises(TypeError, match="quantize_state cannot be differentiated"):
            differentiate(final)(0.1)


def test_it_resumes_bit_for_bit_and_converts(tmp_path):
    params, state = train(SMALL, draw(0, shapes=SHAPES), draws(2, shapes=SHAPES))
    for store in STORES:
        restored = store(state, SMALL.init(params), tmp_path)
        assert_close(
            step(SMALL, params, restored, params)[0], step(SMALL, params, state, params)[0], 0
        )
    whole = gradtx.convert_state(ADAM, state, params)
    assert_close(whole.nu, state.nu, 0)
    assert_close(gradtx.convert_state(SMALL, whole, params), state, 0)
    for tx, wrong in ((ADAM, state), (SMALL, whole), (gradtx.quantize_state(ADAM, 16), state)):
        with pytest.raises(ValueError, match=r"params\['w'\] is .*quantized.*convert_state"):
            step(tx, params, wrong, params)


def test_an_imported_state_is_quantized():
    params, theirs = train(optax.adam(1e-3), draw(0, shapes=SHAPES), draws(2, shapes=SHAPES))
    state = gradtx.from_optax(SMALL, theirs, params)
    assert jax.tree.structure(state) == jax.tree.structure(SMALL.init(params))
    assert distance(state.mu, theirs[0].mu) < 0.03 * gradtx.global_norm(state.mu)


def test_flax_nnx_holds_it():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    tx = gradtx.apply_if_finite(SMALL, 1)
    start, optimizer = model.kernel[...], nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        nnx.jit(type(optimizer).update)(
            optimizer, model, nnx.grad(lambda m: m.kernel[...].sum())(model)
        )
    assert_close(model.kernel[...], start - 2e-3, atol=1e-6)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="bits must be 8 or 16"):
        gradtx.quantize_state(ADAM, 4)
    with pytest.raises(ValueError, match="is not a gradtx rule"):
        gradtx.quantize_state(optax.adam(0.1)).init(jnp.zeros(4096))


@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("outlier", "tolerance"), [(1e2, 0.1), (1e4, 0.1), (1e8, 0.3)])
def test_one_outlier_does_not_stop_its_neighbours(outlier, tolerance, bits):
    gradients = jnp.full((2000, 4096), 0.01).at[0, 0].set(outlier)
    end, _ = jax.jit(scan_train)(gradtx.quantize_state(ADAM, bits), jnp.zeros(4096), gradients)
    assert_close(end[1:], np.full(4095, -2.0), tolerance)


def test_single_elements_of_a_sparse_gradient_stay_lazy():
    table, grads = jnp.zeros((64, 64)), BCOO((jnp.ones(1), jnp.array([[3, 5]])), shape=(64, 64))
    params, state = train(SMALL, table, [table + 1])
    moved = step(SMALL, params, state, grads)[0] != params
    assert np.argwhere(moved).tolist() == [[3, 5]]
