"""Every transformation gives one result, however it is called, and is itself data."""

import functools
import pickle

import jax
import numpy as np
import pytest

import gradtx
from tests.contract.catalogue import (
    QUICK,
    calls_the_loss,
    every_rule,
    every_rule_in_ci,
    every_transformation,
    for_each,
)
from tests.support import assert_close, draw, draws, scan_train, stack, step, train


def nudged(tx, factor):
    """tx with other values for its hyperparameters. Whole numbers may be counts, and stay."""
    return jax.tree.map(lambda x: x if x == int(x) else x * factor, tx)


@every_rule_in_ci
def test_no_jit_jit_scan_and_pmap_agree(tx):
    params, gradients = draw(0), draws(4)
    expected = train(tx, params, gradients)

    jitted, carry = jax.jit(functools.partial(step, tx)), (params, jax.jit(tx.init)(params))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for grads in gradients:
            carry = jitted(*carry, grads)
    assert_close(carry, expected, atol=1e-6)

    scanned = jax.pmap(functools.partial(scan_train, tx), in_axes=(0, None))
    replicas = scanned(stack([params] * 4), stack(gradients))
    assert_close(replicas, stack([expected] * 4), atol=1e-6)


@every_rule_in_ci
def test_vmap_over_hyperparameters_agrees_and_new_values_compile_nothing(tx, compilations):
    params, gradients = draw(0), draws(4)
    expected = [train(nudged(tx, 0.99), params, gradients)[0]]
    compilations.clear()
    expected.append(train(nudged(tx, 0.5), params, gradients)[0])
    # A step that is handed a function is traced at each call, with any loop in it.
    assert calls_the_loss(tx) or not compilations

    both = stack([nudged(tx, 0.99), nudged(tx, 0.5)])
    run = jax.vmap(lambda tx: scan_train(tx, params, stack(gradients))[0], axis_size=2)
    assert_close(jax.jit(run)(both), stack(expected), rtol=1e-4, atol=1e-5)
    assert compilations, "the fixture must notice a compilation"


@every_transformation
def test_is_an_immutable_value(tx):
    init, update = tx
    assert (init, update) == (tx.init, tx.update)
    assert isinstance(tx, gradtx.GradientTransformation)
    assert all(type(leaf) is float for leaf in jax.tree.leaves(tx))
    assert repr(tx).startswith(f"{tx.name}(")

    copy = pickle.loads(pickle.dumps(tx))
    assert copy == tx
    assert hash(copy) == hash(tx)
    assert (jax.tree.map(lambda x: x + 1, tx) == tx) == (not jax.tree.leaves(tx))
    arrays = jax.tree.map(lambda x: np.full(2, x), tx)
    assert arrays == jax.tree.map(np.copy, arrays)
    with pytest.raises(AttributeError):
        setattr(tx, next(iter(vars(tx)), "anything"), 1.0)


@every_rule
def test_a_state_restored_as_plain_containers_continues_the_run(tx):
    params, state = train(tx, draw(0), draws(3))
    restored = jax.tree.map(np.asarray, state)._asdict()
    assert_close(step(tx, params, restored, draw(9)), step(tx, params, state, draw(9)), rtol=0)


@every_rule
def test_every_leaf_of_a_new_state_owns_its_buffer(tx):
    params = jax.device_put(draw(0))
    pointers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, tx.init(params)))]
    assert len(set(pointers)) == len(pointers)


# test_devices.py has every rule on Explicit axes.
@for_each([*sorted(QUICK), "muon", "soap", "lbfgs", "flatten", "sophia"], quick=())
def test_an_explicit_mesh_gives_one_devices_result(tx):
    params, gradients = draw(0), draws(2)
    expected = train(tx, params, gradients)[0]
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        placed = [
            jax.device_put(tree, {"b": jax.P(), "w": jax.P("x")}) for tree in (params, *gradients)
        ]
        result = jax.jit(lambda params, *gradients: train(tx, params, gradients)[0])(*placed)
    assert_close(result, expected, rtol=1e-4, atol=1e-5)


@every_rule
@pytest.mark.exhaustive
def test_lowers_for_gpus_and_tpus(tx):
    params = draw(0)
    export = jax.export.export(jax.jit(functools.partial(step, tx)), platforms=["cuda", "tpu"])
    assert "stablehlo" in export(params, tx.init(params), params).mlir_module()


@every_rule
@pytest.mark.exhaustive
def test_runs_with_jit_disabled(tx):
    params, gradients = draw(0), draws(1)
    with jax.disable_jit():
        ours, _ = train(tx, params, gradients)
    assert_close(ours, train(tx, params, gradients)[0], rtol=1e-4, atol=1e-5)
