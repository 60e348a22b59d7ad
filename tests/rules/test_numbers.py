"""Values that follow from closed forms, on inputs that are hard in floating point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradtx
from tests.support import assert_close, central_differences, draws, outputs, stack


def last_output(tx, gradients):
    def body(state, g):
        update, state = tx.update(g, state, params)
        return state, update

    params = jax.tree.map(lambda g: g[0], gradients)
    state, updates = jax.lax.scan(body, tx.init(params), gradients)
    return jax.tree.map(lambda u: u[-1], updates), state


def first_output(tx, g):
    return tx.update(g, tx.init(g))[0]


def test_adams_slope_at_a_zero_gradient_is_the_rate_over_eps():
    for differentiate in (jax.grad, jax.jacfwd):
        assert_close(differentiate(lambda g: first_output(gradtx.adam(0.1), g))(0.0), -1e7)


@pytest.mark.parametrize("size", [1e-4, 300])
@pytest.mark.parametrize("params", [None, 0.0])
def test_adam_on_a_float16_gradient(size, params):
    tx = gradtx.adam(0.1)
    update, _ = tx.update(np.float16(size), tx.init(0.0), params)
    assert update.dtype == np.float32
    assert_close(update, -0.1, rtol=1e-3)


def test_slow_averages_of_bfloat16_gradients_do_not_stall():
    gradients = jnp.array([1.0] * 200 + [0.01] * 1800, jnp.bfloat16)
    _, state = last_output(gradtx.adam(0.1), gradients)
    assert_close(state.nu, (1 - 0.999**200) * 0.999**1800 + 1e-4 * (1 - 0.999**1800), rtol=1e-3)
    assert last_output(gradtx.ema(0.999), jnp.ones(2000, jnp.bfloat16))[0] == 1


@pytest.mark.parametrize("eps_in_sqrt", [False, True])
@pytest.mark.parametrize("bias_correction", [False, True])
def test_a_constant_gradient_keeps_the_variance_positive(eps_in_sqrt, bias_correction):
    tx = gradtx.scale_by_stddev(eps_in_sqrt=eps_in_sqrt, bias_correction=bias_correction)
    update, state = last_output(tx, jnp.full(1000, 2.82))
    assert np.isfinite(update)
    assert state.variance >= 0


@pytest.mark.parametrize("b2", [0.9999999, 0.999999999])
def test_adams_first_step_with_b2_close_to_1(b2):
    assert_close(first_output(gradtx.adam(0.1, b2=b2), 1.0), -0.1)


def test_adadelta_on_an_imaginary_gradient():
    assert_close(first_output(gradtx.adadelta(1.0), 1j), -1j * np.sqrt(1e-6 / (0.1 + 1e-6)))


def test_eps_of_zero_leaves_a_dead_unit_alone():
    for tx in (gradtx.adam(0.1, eps=0), gradtx.adagrad(0.1, 0, 0), gradtx.adadelta(1, eps=0)):
        assert first_output(tx, 0.0) == 0


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "build",
    [
        lambda x: gradtx.adam(0.1, b1=x),
        lambda x: gradtx.adam(0.1, b1=x, nesterov=True),
        lambda x: gradtx.adam(0.1, b2=x, eps_root=0.1),
        lambda x: gradtx.sgd(0.1, momentum=x, nesterov=True),
        lambda x: gradtx.dialects.torch.sgd(0.1, momentum=x),
        lambda x: gradtx.adam(x),
        lambda x: gradtx.ema(x),
        lambda x: gradtx.scale_by_stddev(x, eps=0.1),
        lambda x: gradtx.scale_by_stddev(x, eps=0.1, bias_correction=True),
        lambda x: gradtx.scale_by_adadelta(x, eps=0.1),
    ],
)
@pytest.mark.exhaustive
def test_two_derivatives_by_a_hyperparameter_that_is_zero(build):
    gradients = stack([grads | {"dead": 0.0} for grads in draws(3, float)])

    def total(x):
        return sum(jnp.sin(u + 1).sum() for u in last_output(build(x), gradients)[0].values())

    # One type for every point, so that each function is compiled once.
    zero, slope = np.float64(0), jax.jit(jax.grad(total))
    assert_close(slope(zero), central_differences(jax.jit(total), zero), 1e-6, 1e-8)
    assert_close(jax.jit(jax.grad(slope))(zero), central_differences(slope, zero), 1e-6, 1e-8)


@pytest.mark.usefixtures("x64")
def test_a_mixed_second_derivative_where_only_the_outer_variable_reaches_the_root():
    def total(rate, gradients):
        return last_output(gradtx.adam(rate), gradients)[0] ** 2

    mixed = jax.grad(jax.grad(total), argnums=1)(0.1, jnp.zeros(3))
    assert_close(mixed, np.zeros(3))


def test_dampening_spares_the_first_gradient():
    assert_close(outputs(gradtx.trace(0.5, dampening=0.25), [4.0, 4.0]), [4.0, 5.0])


class TestClipping:
    @pytest.mark.parametrize(
        ("gradient", "dtype"), [(300, "float16"), (1e20, "float32"), (3e38, "bfloat16")]
    )
    def test_a_norm_whose_square_overflows(self, gradient, dtype):
        clipped = first_output(gradtx.clip_by_global_norm(1), jnp.full(4, gradient, dtype))
        assert_close(clipped, np.full(4, 0.5))

    def test_zeros_to_zero_and_its_derivatives(self):
        def total(limit, g):
            return first_output(gradtx.clip_by_global_norm(limit), g).sum()

        result = jax.value_and_grad(total, (0, 1))(0.0, jnp.zeros(2))
        assert_close(result, (0.0, (0.0, np.zeros(2))))
        for limit in (1.0, jnp.inf):
            assert_close(jax.grad(total, (0, 1))(limit, jnp.zeros(2)), (0.0, np.ones(2)))

    def test_a_nan_is_not_hidden(self):
        clipped = first_output(gradtx.clip_by_global_norm(1), [jnp.nan, 1.0])
        assert np.isnan(clipped).all()

    def test_a_complex_element_keeps_its_phase(self):
        assert_close(
            first_output(gradtx.clip(1), jnp.array([3 + 4j, 0.5j, 0])),
            np.array([0.6 + 0.8j, 0.5j, 0]),
        )

    @given(st.integers(-36, 38), st.integers(-30, 30), st.integers(0, 99))
    def test_every_finite_gradient_ends_at_the_right_norm(self, size, limit, seed):
        values = np.random.default_rng(seed).uniform(1, 3, (3, 4)) * 10.0**size
        clipped = first_output(gradtx.clip_by_global_norm(10.0**limit), list(np.float32(values)))
        expected = values * min(1, 10.0**limit / np.linalg.norm(values))
        assert_close(np.stack(clipped), expected)
