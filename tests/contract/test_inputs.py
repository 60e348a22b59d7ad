"""Every transformation takes odd leaves, and names what is wrong with bad input."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import gradtx
from tests.contract.catalogue import (
    TRANSFORMATIONS,
    every_rule_in_ci,
    every_transformation,
    has_link,
    is_noisy,
    public_factories,
    required_arguments,
)
from tests.support import assert_close, draw, draws, examples, extra_arguments, step, train

MAX_COUNT = np.iinfo(np.int32).max
MAY_BE_ONE = {
    ("scale_by_sm3", "b2"),
    *((f"schedule_free{x}", "b1") for x in ("", "_sgd", "_adamw")),
}


@every_rule_in_ci
def test_odd_leaves_change_nothing_for_the_others(tx):
    odd = {"integer": np.arange(3), "none": None, "empty": np.zeros((0, 2), np.float32)}
    odd_grads = odd | {"integer": np.zeros(3, jax.dtypes.float0)}
    params, state = train(tx, draw(0) | odd, [grads | odd_grads for grads in draws(2)])
    # The empty leaf takes one of the keys. A zero in its place takes the same one.
    filler = {"empty": np.zeros(1, np.float32)} if is_noisy(tx) else {}
    expected, _ = train(tx, draw(0) | filler, [grads | filler for grads in draws(2)])
    assert_close(params, expected | odd, atol=1e-6)
    assert params["integer"].dtype.kind == "i"
    assert "integer" not in str([path for path, _ in jax.tree.leaves_with_path(state)])


@every_rule_in_ci
def test_a_python_scalar_is_a_leaf_and_an_empty_tree_is_a_tree(tx):
    params, state = train(tx, 0.5, [2.0, -1.0])
    assert_close(params, train(tx, np.float32(0.5), np.float32([2, -1]))[0], rtol=0)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(0.5))
    if tx is not TRANSFORMATIONS["sonnet.rmsprop"]:
        assert train(tx, {}, [{}, {}])[0] == {}


@every_rule_in_ci
def test_a_none_gradient_leaves_its_leaf_and_that_leafs_state_alone(tx):
    def state_of_w(state):
        return [x for path, x in jax.tree.leaves_with_path(state) if "'w'" in str(path)]

    params, state = train(tx, draw(0), draws(3))
    if has_link(tx, "flatten"):
        with pytest.raises(ValueError, match=r"of shape \(3,\), but its state has shape"):
            step(tx, params, state, draw(4) | {"w": None})
        return
    new_params, new_state = step(tx, params, state, draw(4) | {"w": None})
    assert_close(new_params["w"], params["w"], rtol=0)
    # A line search keeps the whole gradient at the new point.
    if not has_link(tx, "scale_by_zoom_linesearch"):
        assert_close(state_of_w(new_state), state_of_w(state), rtol=0)
    assert jax.tree.structure(new_state) == jax.tree.structure(state)


@every_rule_in_ci
def test_counts_saturate(tx):
    def at_maximum(path, x):
        is_count = x.dtype == jnp.int32 and "mini_step" not in str(path)
        return np.full(x.shape, MAX_COUNT, np.int32) if is_count else x

    params, state = train(tx, draw(0), draws(2))
    params, state = train(tx, params, draws(2), jax.tree.map_with_path(at_maximum, state))
    assert state.count == MAX_COUNT
    assert all((x >= 0).all() for x in jax.tree.leaves(state) if x.dtype == jnp.int32)
    assert all(np.isfinite(x).all() for x in params.values())


@every_transformation
@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (np.ones((3, 1), np.float32), r"has shape \(3, 1\), but the parameter has shape \(3,\)"),
        (np.ones(1, np.float32), r"has shape \(1,\)"),
        (1.0, r"has shape \(\)"),
        (np.ones(3, np.complex64), "is complex64"),
        (sparse.BCOO.fromdense(np.ones(4, np.float32)), r"(has shape \(4,\)|is sparse, but must)"),
        ("one", "is a str"),
    ],
    ids=["column", "one element", "scalar", "complex", "sparse", "string"],
)
def test_a_gradient_that_does_not_fit_is_named(tx, bad, complaint):
    params = draw(0)
    if isinstance(bad, np.ndarray) and bad.shape == (3,):
        bad = examples(tx, bad)
    extra = extra_arguments(tx, draw(1), params)
    with pytest.raises(ValueError, match=rf"{tx.name}: the gradient of params\['b'\] {complaint}"):
        tx.update(examples(tx, draw(1)) | {"b": bad}, tx.init(params), params, **extra)


@every_transformation
def test_wrong_arguments_are_named(tx):
    params, grads = draw(0), examples(tx, draw(1))
    state, extra = tx.init(params), extra_arguments(tx, draw(1), params)
    update = functools.partial(tx.update, **extra)
    with pytest.raises(ValueError, match=r"structure: it lacks params\['w'\]"):
        update({"b": grads["b"]}, state, params)
    with pytest.raises(ValueError, match=r"structure: it has an unexpected params\['x'\]"):
        update(grads | {"x": 1.0}, state, params)
    if tx is not TRANSFORMATIONS["with_extra_args_support"]:
        with pytest.raises(
            TypeError, match=r"'parms' of update. Did you mean 'params'|takes 'parms'"
        ):
            update(grads, state, params, parms=params)
    with pytest.raises(TypeError, match=r"update\(grads, state, params\)"):
        update(grads, params, state)
    with pytest.raises(ValueError, match="another optimizer made it"):
        update(grads, gradtx.named_chain(("other", gradtx.ema(0.5))).init(params), params)
    if extra:
        with pytest.raises(TypeError, match=r"needs update\(..., \w+=...\)"):
            tx.update(grads, state, params)


def numeric_arguments():
    for name, factory in public_factories().items():
        required = required_arguments(factory)
        for argument in inspect.signature(factory).parameters.values():
            value = required.get(argument.name, argument.default)
            is_number = type(value) in (int, float) or isinstance(value, gradtx.Schedule)
            is_number &= argument.name != "head_axis"  # Only a leaf can show that it is wrong.
            if is_number or argument.name in ("momentum", "dampening", "learning_rate"):
                yield pytest.param(factory, required, argument.name, id=f"{name}-{argument.name}")


@pytest.mark.parametrize(("factory", "required", "name"), list(numeric_arguments()))
def test_a_bad_value_is_refused_by_name(factory, required, name):
    if name == "dampening" and factory is not gradtx.trace:
        required = required | {"momentum": 0.5}
    bad_values = [float("nan"), "0.1", np.array([0.5, np.nan]), {"w": jnp.nan}]
    if name == "print_win_rate_every_n_steps":
        required = required | {"verbose": True}
    signed = name.startswith("step_size") or name.endswith(
        ("offset", "scale_factor", "f_min", "lower_bound")
    )
    if not signed and factory is not gradtx.add_decayed_weights:
        bad_values += [-0.5, jnp.array(-0.5), gradtx.constant_schedule(-0.5)]
    if name in ("b1", "b2", "b3", "rho") or (name == "alpha" and "rmsprop" in factory.__name__):
        may_be_one = name == "rho" or (factory.__name__, name) in MAY_BE_ONE
        bad_values += [1.5] if may_be_one else [1.0, 1.5]
    for value in bad_values:
        with pytest.raises(ValueError, match=re.escape(f": {name} must be")):
            factory(**required | {name: value})
