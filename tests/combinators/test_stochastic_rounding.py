"""`stochastic_rounding` is unbiased, repeats exactly, and keeps nothing in 32 bits."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import gradtx
from benchmarks.state import held_out_loss
from tests.devices.meshes import both_axis_types, jitted_train, mesh_of, place
from tests.support import assert_close, draw, draws, scan_train, step, train

BF16, SIZE = jnp.bfloat16, 2**16
ADAMW = gradtx.stochastic_rounding(gradtx.adamw(0.01))
SGD = gradtx.stochastic_rounding(gradtx.sgd(1.0))


def wide(x):
    return np.asarray(x).astype(float)


def moved(start, by, dtype=BF16, count=0):
    params = jnp.full(SIZE, start, dtype)
    state = SGD.init(params)._replace(count=count)
    return wide(step(SGD, params, state, jnp.full(SIZE, -by, np.float32))[0])


@pytest.mark.parametrize(
    ("dtype", "start", "by", "gap"),
    [
        (BF16, 1.0, 1e-3, 2**-7),
        (BF16, 1.0, -1e-3, 2**-8),  # below a power of two
        (BF16, -3.0, 0.04, 2**-6),
        (BF16, 0.0, 0.3, 2**-9),
        (np.float16, 1.0, 1e-4, 2**-10),
        (np.float16, 0.0, -1e-8, 2**-24),  # below the smallest subnormal number
        (np.float16, 2**-16, 1e-7, 2**-24),
    ],
)
def test_a_value_goes_to_each_neighbour_as_often_as_its_place_says(dtype, start, by, gap):
    result, below = moved(start, by, dtype), np.floor((start + by) / gap) * gap
    share = (start + by - below) / gap
    assert set(result) == {below, below + gap}
    assert abs((result > below).mean() - share) < 4 * np.sqrt(share * (1 - share) / SIZE)


def test_steps_neighbours_and_leaves_round_independently():
    ups = [moved(1.0, 2**-8, count=n) > 1 for n in (0, 1, 2, 1000)]
    params = {"a": jnp.ones(SIZE, BF16), "b": jnp.ones(SIZE, BF16)}
    grads = jax.tree.map(lambda p: p * -(2**-8), params)
    leaves = [wide(x) > 1 for x in step(SGD, params, SGD.init(params), grads)[0].values()]
    correlations = np.corrcoef([*ups, *leaves, *(np.roll(ups[0], n) for n in (1, 2, 256))])
    assert abs(correlations - np.eye(len(correlations))).max() < 4 / np.sqrt(SIZE)


def test_rows_and_columns_round_independently():
    params = jnp.ones((4, 256, 256), BF16)
    ups = np.where(wide(step(SGD, params, SGD.init(params), params * -(2**-8))[0]) > 1, 1, -1)
    shifted = [np.roll(ups, n, axis) for axis in range(3) for n in (1, 2)]
    # A transpose leaves the diagonal in place.
    products = [(ups * x).mean() for x in shifted] + [(ups * ups.mT).mean() - 1 / 256]
    assert max(map(abs, products)) < 6 / np.sqrt(ups.size)


def test_a_zero_step_moves_nothing_and_a_bad_one_shows():
    assert set(moved(0.3125, 0.0)) == {0.3125}
    assert set(moved(1.0, np.inf)) == {np.inf}
    assert np.isnan(moved(1.0, np.uint32(2**31 - 1).view(np.float32))).all()


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_small_steps_add_up_and_slow_averages_keep_moving(dtype):
    params, steps, g = jnp.ones(1024, dtype), 2000, 2.0**-14  # whose square float16 lacks
    tx = gradtx.stochastic_rounding(gradtx.adam(1e-4))
    params, state = jax.jit(scan_train)(tx, params, jnp.full((steps, 1024), g, dtype))
    assert_close(wide(params).mean(), 1 - steps * 1e-4, rtol=5e-3)
    assert_close(wide(state.nu).mean(), g**2 * (1 - 0.999**steps), rtol=1e-2)


def test_only_the_moments_of_16_bit_leaves_are_narrow():
    params = {"wide": jnp.ones(4), "narrow": jnp.ones(4, np.float16)}
    state = ADAMW.init(params)
    assert not state.unrounded
    assert {k: x.dtype for k, x in state.nu.items()} == {"wide": np.float32, "narrow": BF16}
    asked = gradtx.stochastic_rounding(gradtx.adam(0.1, mu_dtype=np.float32))
    assert asked.init(params).mu["narrow"].dtype == np.float32


def test_leaves_outside_it_keep_their_master_weights():
    tx = gradtx.partition({"b": gradtx.adam(0.1), "w": ADAMW}, {"b": "b", "w": "w"})
    _, state = train(tx, draw(0, BF16), draws(2, BF16))
    assert [k for k, x in state.unrounded["bfloat16"].items() if x is not None] == ["b"]


def test_a_16_bit_total_of_gradients_is_rounded_too():
    tx = gradtx.stochastic_rounding(
        gradtx.MultiSteps(gradtx.sgd(1.0), 1000, accumulator_dtype=BF16)
    )
    params, _ = jax.jit(scan_train)(tx, jnp.zeros(1024, BF16), jnp.ones((1000, 1024), BF16))
    assert_close(wide(params).mean(), -1.0, rtol=1e-2)


@pytest.mark.parametrize("tx", [ADAMW, gradtx.quantize_state(ADAMW)], ids=["plain", "quantized"])
def test_a_run_resumes_bit_for_bit(tx):
    shapes = {"b": (3,), "w": (64, 64)}
    start, gradients = draw(0, BF16, shapes), draws(6, BF16, shapes)
    params, state = pickle.loads(pickle.dumps(jax.device_get(train(tx, start, gradients[:3]))))
    assert_close(train(tx, params, gradients[3:], state._asdict()), train(tx, start, gradients), 0)


@pytest.mark.exhaustive
def test_it_goes_inside_or_outside_quantize_state():
    params, gradients = draw(0, BF16, {"w": (64, 64)}), draws(2, BF16, {"w": (64, 64)})
    outside = gradtx.stochastic_rounding(gradtx.quantize_state(gradtx.adamw(0.01)))
    result, state = train(outside, params, gradients)
    assert sum(x.nbytes for x in jax.tree.leaves(state)) < 2.2 * 64**2
    assert_close(result, train(gradtx.quantize_state(ADAMW), params, gradients)[0], rtol=0)


@both_axis_types
@pytest.mark.parametrize("split", [False, True])
def test_four_devices_give_the_bits_of_one(kind, split):
    shapes = {"b": (3,), "v": (8,), "w": (8, 12)}
    whole, gradients = draw(0, BF16, shapes), draws(3, BF16, shapes)
    params, *placed = (place(t, mesh_of(kind), *[jax.P()] * split) for t in (whole, *gradients))
    result = jitted_train(gradtx.shard_state(ADAMW, "x") if split else ADAMW, params, placed)
    assert_close(result, jitted_train(ADAMW, whole, gradients), rtol=0)


def test_flax_applies_the_same_updates():
    params, gradients = draw(0, BF16), draws(3, BF16)
    expected = train(ADAMW, params, gradients)[0]
    state = TrainState.create(apply_fn=None, params=params, tx=ADAMW)
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Dict({k: nnx.Param(jnp.asarray(x)) for k, x in params.items()})
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    for grads in gradients:
        state = state.apply_gradients(grads=grads)
        optimizer.update(model, nnx.State({k: nnx.Param(jnp.asarray(g)) for k, g in grads.items()}))
    assert_close(state.params, expected, rtol=0)
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected, rtol=0)
    assert_close(train(ADAMW, params, gradients, lib=optax)[0], expected, rtol=0)


def test_sparse_rows():
    params = jnp.ones((3, 4096), BF16)
    grads = gradtx.SparseRows(np.array([1]), np.ones((1, 4096), BF16), params.shape)
    result, _ = train(gradtx.stochastic_rounding(gradtx.adam(1e-3)), params, [grads])
    assert_close(wide(result).mean(1), np.array([1, 0.999, 1]), rtol=1e-4)


def test_a_state_with_master_weights_needs_converting():
    params, state = train(ADAMW.inner, draw(0, BF16), draws(2, BF16))
    with pytest.raises(ValueError, match=r"without stochastic_rounding.*convert_state"):
        step(ADAMW, params, state, params)
    _, after = step(ADAMW, params, gradtx.convert_state(ADAMW, state, params), params)
    assert_close(after.mu, step(ADAMW.inner, params, state, params)[1].mu, rtol=2e-2, atol=2e-3)
    with pytest.raises(ValueError, match="no master weights"):
        step(ADAMW.inner, params, after, params)
    assert gradtx.convert_state(ADAMW.inner, after, params).mu["b"].dtype == np.float32


def test_it_needs_the_params():
    with pytest.raises(ValueError, match=r"Call update\(grads, state, params\)"):
        SGD.update(draw(1), SGD.init(draw(0, BF16)))


def test_meta_gradients_pass_through_the_params_but_not_through_16_bit_slots():
    def loss(params, _):
        return jnp.mean(params.astype(np.float32) ** 2) * 512

    def end(factory, rate):
        tx = gradtx.stochastic_rounding(factory(rate))
        return (
            gradtx.meta.unroll(loss, tx, jnp.ones(1024, BF16), steps=10).params.astype(float).mean()
        )

    assert_close(jax.grad(functools.partial(end, gradtx.sgd))(0.02), -10 * 0.98**9, rtol=1e-2)
    with pytest.raises(TypeError, match="stochastic_rounding cannot be differentiated"):
        jax.grad(functools.partial(end, gradtx.adam))(0.02)


@pytest.mark.exhaustive
def test_a_transformer_ends_within_one_percent_of_float32():
    """The benchmark's suite `quantized` has two more seeds."""
    exact = held_out_loss(lambda tx: tx, np.float32, 0)
    assert held_out_loss(gradtx.stochastic_rounding, BF16, 0) < 1.01 * exact
