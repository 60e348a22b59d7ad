"""Where optax is wrong, the results are the authors'.

Recorded numbers are from madgrad 1.3, schedulefree 1.4.1 and torch 2.13.0, in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("x64")


def run(tx, gradients, start=0.0):
    """Each step, and the last params and state."""

    def body(carry, g):
        step, state = tx.update(g, carry[1], carry[0])
        return (carry[0] + step, state), step

    start = jnp.asarray(start)
    (params, state), steps = jax.lax.scan(body, (start, tx.init(start)), np.array(gradients, float))
    return steps, params, state


def assert_steps(tx, gradients, expected, atol=1e-9):
    assert_close(run(tx, gradients)[0], np.array(expected), 0, atol)


def listed(*rates):
    return lambda count: jnp.array(rates)[count]


def test_adan_weighs_the_gradients_change_by_b2():
    assert_steps(gradtx.adan(0.1), [1, -1, 0.5], [-0.1, 0.0454, -0.00245], 5e-5)


def test_adan_is_the_papers_algorithm_with_each_decay_taken_from_1():
    gradients, betas = np.array([1, -2, 0, 0.5, 3]), np.array([0.3, 0.2, 0.4])
    averages, expected = np.zeros(3), []
    for t, g in enumerate(gradients):
        change = (1 - betas[1]) * (g - gradients[max(t - 1, 0)])
        averages += betas * (np.array([g, change, (g + change) ** 2]) - averages)
        m, v, n = averages / (1 - (1 - betas) ** (t + 1))
        expected.append((m + v) / (np.sqrt(n) + 0.01))
    assert_steps(gradtx.scale_by_adan(*(1 - betas), eps=0.01), gradients, expected)


def test_rprop_steps_on_the_present_gradient():
    assert_steps(gradtx.rprop(0.5), [2, 3, -1, -4], [-0.5, -0.6, 0, 0.3])


def test_rprop_bounds_every_step_and_sits_out_flips_and_zeros():
    expected = [-0.45, -0.45, 0, 0, 0.135, 0.2025, 0, -0.1]
    assert_steps(gradtx.rprop(0.5, 0.3, 1.5, 0.1, 0.45), [2, 3, -1, 0, -4, -1, 2, 2], expected)


def test_adafactors_average_starts_at_its_offset():
    tx = gradtx.adafactor(0.1, decay_offset=2, multiply_by_parameter_scale=False)
    decay = 1 - 2**-0.8
    last = -0.1 / np.sqrt(decay * 16 + (1 - decay))
    assert_steps(tx, [2, -3, 4, 1], [-0.1, 0.1, -0.1, last])


def test_adafactors_offset_is_a_whole_number():
    with pytest.raises(ValueError, match="adafactor: decay_offset must be a whole number"):
        gradtx.adafactor(decay_offset=2.3)


@pytest.mark.parametrize(
    ("options", "losses", "scales"),
    [
        ({"patience": 2}, [3] * 5, [1, 1, 0.5, 0.5, 0.25]),
        ({"patience": 2}, [-3] * 5, [1, 1, 0.5, 0.5, 0.25]),
        ({"patience": 1, "rtol": 0.1}, [-10, -9.5, -10.5, -11.5], [1, 0.5, 0.25, 0.25]),
        ({"patience": 0}, [4, 3, 2, 5, 6], [1, 1, 1, 0.5, 0.25]),
        ({"patience": 0, "cooldown": 1}, [1, 2, 2, 2], [1, 0.5, 0.5, 0.25]),
        ({"patience": 1, "rtol": 1.0}, [4, -1, -1], [1, 1, 0.5]),
        ({"patience": listed(9, 9, 9, 1)}, [1] * 4, [1, 1, 1, 0.5]),
    ],
    ids=["flat", "negative", "margin", "impatient", "cooldown", "first value", "less patient"],
)
def test_a_plateau_cuts_the_rate_and_nothing_else_does(options, losses, scales):
    tx = gradtx.reduce_on_plateau(0.5, **options)

    def body(state, loss):
        return tx.update(1.0, state, value=loss)[::-1]

    assert jax.lax.scan(body, tx.init(1.0), np.array(losses, float))[1].tolist() == scales


def test_lbfgs_crosses_a_concave_stretch():
    def loss(x):
        return (x**2 - 1) ** 2

    tx = gradtx.lbfgs(linesearch=gradtx.scale_by_backtracking_linesearch(20))

    def body(_, carry):
        x, state = carry
        value, g = jax.value_and_grad(loss)(x)
        step, state = tx.update(g, state, x, value=value, grad=g, value_fn=loss)
        return x + step, state

    assert_close(jax.lax.fori_loop(0, 20, body, (0.1, tx.init(0.1)))[0], 1.0, 1e-6)


@pytest.mark.parametrize("scaled", [True, False])
def test_lbfgs_is_the_dense_update_on_the_pairs_of_positive_curvature(scaled):
    points, gradients = np.random.default_rng(0).standard_normal((2, 14, 4))
    pairs = list(zip(np.diff(points, axis=0), np.diff(gradients, axis=0), strict=True))
    assert 3 < sum(s @ y > 0 for s, y in pairs) < 10
    expected = []
    for t in range(1, len(points)):
        kept = [(s, y) for s, y in pairs[:t][-3:] if s @ y > 0]
        inverse = np.eye(4)
        if kept and scaled:
            s, y = kept[-1]
            inverse *= s @ y / (y @ y)
        for s, y in kept:
            shear = np.eye(4) - np.outer(s, y) / (s @ y)
            inverse = shear @ inverse @ shear.T + np.outer(s, s) / (s @ y)
        expected.append(inverse @ gradients[t])

    tx = gradtx.scale_by_lbfgs(3, scaled)
    _, directions = jax.lax.scan(
        lambda state, x: tx.update(x[0], state, x[1])[::-1], tx.init(points[0]), (gradients, points)
    )
    assert_close(directions[1:], np.array(expected), 1e-9)


UNEVEN = listed(0.5, 1.0, 0.25, 2.0)


@pytest.mark.parametrize(
    ("tx", "gradients", "average"),
    [
        (gradtx.schedule_free_sgd(1.0, 4), [1] * 5, -1.8916666667),
        (gradtx.schedule_free_adamw(1.0, 3), [1, -2, 3, 0.5, 1], -0.8951362385),
        (gradtx.schedule_free(gradtx.sgd(UNEVEN), UNEVEN), [1, -2, 3, 0.5], 0.18),
    ],
    ids=["sgd", "adamw", "any schedule"],
)
def test_schedule_free_weighs_each_point_by_the_rate_that_made_it(tx, gradients, average):
    _, params, state = run(tx, gradients)
    assert_close(gradtx.schedule_free_eval_params(state, params), average, 1e-9)


def test_madgrad_gathers_nothing_at_a_rate_of_0():
    assert run(gradtx.madgrad(0.0), [1] * 1000)[1] == 0
    expected = [0, -0.027144305, -0.0244298745, -0.0812506667]
    assert_steps(gradtx.madgrad(listed(0.0, 0.1, 0.0, 0.2)), [5, 1, -2, 3], expected)


def test_polyaks_step_is_proportional_to_its_scaling():
    tx = gradtx.polyak_sgd(100.0, listed(1.0, 0.5, 0.1))
    _, steps = jax.lax.scan(
        lambda state, _: tx.update(2.0, state, value=1.0)[::-1], tx.init(0.0), length=3
    )
    assert_close(steps, np.array([-0.5, -0.25, -0.05]), 1e-12)


def test_fromage_moves_a_leaf_of_zeros_by_its_gradient():
    shrink = 1 / np.sqrt(1 + 0.01**2)
    first = -0.01 * 3 * shrink
    assert_steps(gradtx.fromage(0.01), [3, 5], [first, first * (1.01 * shrink - 1)])


def test_a_trust_ratio_alone_still_floors_a_norm_of_0():
    assert_steps(gradtx.scale_by_trust_ratio(0.5), [4], [0.5])


def test_novograds_average_starts_at_the_first_gradient_that_is_not_0():
    last = -0.9 - 3 / np.sqrt(0.98 * 4 + 0.02 * 9)
    assert_steps(gradtx.novograd(1.0, 0.9, 0.98, eps=0.0), [0, 2, 3], [0, -1, last])


def test_centralize_takes_a_mean_for_each_output():
    kernel, tx = np.array([[1.0, 2], [3, 6]]), gradtx.centralize(output_axis=-1)
    assert tx.update(kernel, tx.init(kernel))[0].tolist() == [[-1, -2], [1, 2]]
    tx = gradtx.centralize(output_axis=2)
    with pytest.raises(ValueError, match=r"output_axis is 2, but a leaf has shape \(2, 2\)"):
        tx.update(kernel, tx.init(kernel))
