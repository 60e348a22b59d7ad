"""Steps that are too small for a 16-bit parameter add up all the same."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, step

ONE = jnp.ones((), jnp.bfloat16)

STEPPERS = {
    "adam": gradtx.adam(1e-3),
    "nested": gradtx.chain(gradtx.clip(5), gradtx.chain(gradtx.sgd(2e-3)), gradtx.scale(0.5)),
    "by hand": gradtx.chain(gradtx.scale_by_adam(), gradtx.scale(-1e-3)),
    "optax inside": gradtx.chain(optax.scale_by_adam(), gradtx.sgd(1e-3)),
    "optax last": gradtx.chain(gradtx.clip(5), optax.sgd(1e-3)),
    "accumulated": gradtx.MultiSteps(gradtx.sgd(3e-3), 3),
    "guarded": gradtx.apply_if_finite(gradtx.adam(1e-3), 1),
    "adapted": gradtx.adapt_learning_rate(gradtx.identity(), 1e-3, 0),
    "torch": gradtx.dialects.torch.adam(),
}


def run(tx, start, grad, steps, apply=gradtx.apply_updates):
    def body(carry, _):
        params, state = carry
        updates, state = tx.update(grad, state, params)
        return (apply(params, updates), state), None

    return jax.lax.scan(body, (start, tx.init(start)), length=steps)[0][0]


@pytest.mark.parametrize("name", STEPPERS)
def test_three_thousand_small_steps(name):
    assert_close(run(STEPPERS[name], ONE, ONE, 3000), -2.0, rtol=0.01)


@pytest.mark.parametrize("apply", [optax.apply_updates, eqx.apply_updates])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_through_other_libraries_and_with_float32_gradients(apply, dtype):
    end = run(gradtx.sgd(1e-5), jnp.ones(2, dtype), jnp.ones(2), 10_000, apply)
    assert end.dtype == dtype
    assert_close(end, np.full(2, 0.9), rtol=0.004)


def test_only_trained_16_bit_leaves_pay():
    params = {"narrow": ONE, "wide": 1.0, "frozen": ONE}
    state = gradtx.chain(gradtx.freeze("frozen"), gradtx.sgd(0.1)).init(params)
    assert state.unrounded == {"bfloat16": {"narrow": 1.0, "wide": None, "frozen": None}}
    assert gradtx.scale_by_adam().init(params).unrounded == {}
    assert gradtx.scale(0.5).init(params).unrounded == {}


def test_a_parameter_changed_from_outside_keeps_its_new_value():
    tx = gradtx.sgd(0.25)
    assert step(tx, 5 * ONE, tx.init(ONE), ONE)[0] == 4.75


def test_a_skipped_step_is_exactly_zero():
    tx = gradtx.MultiSteps(gradtx.sgd(3e-3), 2)
    params, state = ONE, tx.init(ONE)
    for _ in range(4):
        update, state = tx.update(ONE, state, params)
        assert update == 0
        params, state = step(tx, params, state, ONE)
    assert params < 1


def test_meta_gradients_ignore_the_rounding():
    def end(rate, start):
        return run(gradtx.sgd(rate), start, ONE, 10).astype(float)

    assert_close(jax.grad(end, (0, 1))(1e-4, ONE), (-10.0, 1.0))


def test_params_narrowed_after_init_are_refused():
    tx = gradtx.sgd(0.1)
    with pytest.raises(ValueError, match=r"params\['w'\] is bfloat16, but was not at init"):
        tx.update({"w": ONE}, tx.init({"w": 1.0}), {"w": ONE})


@pytest.mark.parametrize("name", STEPPERS)
def test_a_step_asks_for_16_bit_params_since_other_code_may_have_changed_them(name):
    with pytest.raises(ValueError, match=r"16 bits.*Call update\(grads, state, params\)"):
        STEPPERS[name].update(ONE, STEPPERS[name].init(ONE))


@pytest.mark.parametrize("changed", [0.0, 2.0**-6, 0.5, 1.0, 80.0])
@pytest.mark.parametrize("gradient", [1.0, -1.0, float("nan")])
def test_after_a_change_or_a_dropped_update_the_next_steps_start_from_the_param(changed, gradient):
    tx, param = gradtx.sgd(1e-3), changed * ONE
    _, state = tx.update(gradient * ONE, tx.init(4 * ONE), 4 * ONE)
    update, state = tx.update(0 * ONE, state, param)
    assert update == 0
    assert abs(state.unrounded["bfloat16"] - changed) <= changed * 2.0**-8
    assert_close(step(tx, param, state, 250 * ONE)[0], changed - 0.25, rtol=2.0**-7)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_an_outer_factor_scales_the_distance_and_does_not_lose_the_rounding_error(dtype):
    one = jnp.ones((), dtype)
    end = run(optax.chain(gradtx.adam(1e-4), optax.scale(2)), one, one, 200)
    assert_close(1 - end.astype(float), 0.04, atol=2.0**-8)


@pytest.mark.parametrize(
    ("last", "copied"),
    [
        (gradtx.sgd(0.1), ["lora"]),
        (gradtx.adam(0.1), ["lora"]),
        (gradtx.adamw(0.1), ["base", "lora"]),
    ],
)
def test_a_leaf_whose_step_is_always_zero_has_no_master_weights(last, copied):
    groups = {"base": gradtx.set_to_zero(), "lora": gradtx.scale_by_adam()}
    tx = gradtx.chain(gradtx.partition(groups, {name: name for name in groups}), last)
    masters = tx.init(dict.fromkeys(groups, ONE)).unrounded["bfloat16"]
    assert [name for name, x in masters.items() if x is not None] == copied
