"""A state in the wrong optimizer or with the wrong params is refused, at the latest by update."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import gradtx
from tests.checkpoints.stores import STORES, every_store, through_flax, through_orbax
from tests.support import draw, step, train

ADAM, PARAMS = gradtx.adam(0.1), draw(0)
B, W = PARAMS["b"], PARAMS["w"]

# An optimizer and params that Adam's state does not fit, and what the error has to name.
LACKING = {
    "another optimizer": (gradtx.sgd(0.1, 0.9), PARAMS, "trace"),
    "one more link": (gradtx.chain(gradtx.ema(0.5), ADAM), PARAMS, "ema"),
    "a renamed leaf": (ADAM, {"b": B, "kernel": W}, "kernel"),
    "one more leaf": (ADAM, PARAMS | {"gain": B}, "gain"),
    "params cast to 16 bits": (ADAM, draw(0, jnp.bfloat16), "bfloat16|unrounded"),
}
SURPLUS = {
    "one link fewer": (gradtx.sgd(0.1), PARAMS, "scale_by_adam"),
    "one leaf fewer": (ADAM, {"b": B}, r"\['w'\]|mu\.w"),
}


def adams_state():
    return train(ADAM, PARAMS, [draw(1)])[1]


@every_store
@pytest.mark.parametrize("mismatch", LACKING)
def test_what_the_state_lacks_is_named(mismatch, store, tmp_path):
    tx, params, name = LACKING[mismatch]
    with pytest.raises(ValueError, match=name):
        step(tx, params, store(adams_state(), tx.init(params), tmp_path), params)


@every_store
@pytest.mark.parametrize("mismatch", SURPLUS)
def test_what_the_state_has_in_excess_is_named(mismatch, store, tmp_path):
    tx, params, name = SURPLUS[mismatch]

    def restore():
        if store is through_flax:
            # `from_bytes` drops whatever its target lacks, so the guide advises this instead.
            return serialization.msgpack_restore(serialization.to_bytes(adams_state()))
        return store(adams_state(), tx.init(params), tmp_path)

    with pytest.raises(ValueError, match=name):
        step(tx, params, restore(), params)


@every_store
def test_a_leaf_that_was_frozen_is_named(store, tmp_path):
    state = gradtx.chain(gradtx.freeze("b"), ADAM).init(PARAMS)
    with pytest.raises(ValueError, match=r"params\['b'\] has a gradient but no state"):
        step(ADAM, PARAMS, store(state, ADAM.init(PARAMS), tmp_path), draw(1))


# Orbax refuses a target of another shape itself, and leaves reads running that warn in later tests.
@pytest.mark.parametrize("store", [store for store in STORES if store is not through_orbax])
@pytest.mark.parametrize("rows", [1, 3], ids=["broadcasts", "does not"])
def test_a_leaf_of_another_shape_is_named(rows, store, tmp_path):
    params = {"b": B, "w": np.ones((rows, 3), np.float32)}
    with pytest.raises(
        ValueError, match=rf"params\['w'\] needs a state of shape \({rows}, 3\).*\(2, 3\)"
    ):
        step(ADAM, params, store(adams_state(), ADAM.init(params), tmp_path), params)


@every_store
def test_a_new_freeze_and_a_new_slot_type_are_no_mismatch(store, tmp_path):
    tx = gradtx.chain(gradtx.freeze("b"), gradtx.adam(0.1, mu_dtype=jnp.bfloat16))
    params, state = step(tx, PARAMS, store(adams_state(), tx.init(PARAMS), tmp_path), draw(2))
    assert params["b"].tolist() == B.tolist()
    follows_the_target = store is through_orbax
    assert (state.mu["b"] is None) == (state.mu["w"].dtype == jnp.bfloat16) == follows_the_target
