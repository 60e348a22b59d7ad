"""Trees with enough leaves of one shape to be worked on in batches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, central_differences, draw, draws, jitted, stack, step, train

SHAPES = {f"w{n:02}": (4, 2) for n in range(19)} | {"w05b": (4,)}
PARAMS, GRADIENTS = draw(0, shapes=SHAPES), draws(4, shapes=SHAPES)


def clipped(lib, rate=0.1):
    return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(rate, weight_decay=0.1))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "build", [clipped, lambda lib: lib.MultiSteps(lib.lamb(0.1), 2)], ids=["clipped", "gathered"]
)
def test_matches_optax(build):
    ours, _ = train(build(gradtx), PARAMS, GRADIENTS)
    theirs, _ = train(jitted(build(optax)), PARAMS, GRADIENTS, lib=optax)
    assert_close(ours, theirs, atol=1e-5)


def test_each_leaf_keeps_its_own_hyperparameters():
    rates = {name: 0.01 * n for n, name in enumerate(SHAPES)}
    end, _ = train(gradtx.sgd(rates), PARAMS, GRADIENTS[:1])
    assert_close(end, {k: PARAMS[k] - rates[k] * GRADIENTS[0][k] for k in SHAPES}, atol=1e-6)


def test_one_array_may_be_every_leaf():
    @jax.jit
    def updates(g):
        tx = gradtx.sgd(0.5, momentum=0.9)
        return tx.update([g] * 17, tx.init([g] * 17))[0]

    assert_close(updates(2.0), [-1.0] * 17)


def test_a_rule_may_close_over_a_traced_value():
    def first_update(factor):
        class times(gradtx.Rule):
            def direction(self, g, leaf):
                return factor * g

        return times().update(PARAMS, times().init(PARAMS))[0]["w18"].sum()

    assert_close(jax.grad(first_update)(2.0), PARAMS["w18"].sum())


def test_a_side_effect_happens_for_each_leaf():
    calls = []

    class counted(gradtx.Rule):
        def direction(self, g, leaf):
            jax.debug.callback(calls.append, leaf.step)
            return g

    jax.block_until_ready(train(counted(), PARAMS, GRADIENTS[:1]))
    jax.effects_barrier()
    assert len(calls) == len(SHAPES)


def test_small_steps_add_up_in_16_bits():
    params = [jnp.ones(2, jnp.bfloat16)] * 17
    end, _ = train(gradtx.sgd(2.0**-10), params, [params] * 8)
    assert_close(end, [np.full(2, 1 - 2.0**-7)] * 17, rtol=0)


@pytest.mark.exhaustive
def test_meta_gradient(x64):
    def loss(params, target):
        return gradtx.global_norm(gradtx.tree.sub(params, target)) ** 2

    start, targets = draw(0, float, SHAPES), stack(draws(3, float, SHAPES))

    def final_loss(tx):
        return loss(gradtx.meta.unroll(loss, tx, start, targets).params, start)

    tx = gradtx.adam(0.1, eps=1e-3)
    expected = central_differences(jax.jit(final_loss), tx)
    ours = jax.jit(jax.grad(final_loss))(tx)
    assert_close(jax.tree.leaves(ours)[:3], jax.tree.leaves(expected)[:3], rtol=1e-4)


def test_shards_beside_replicas_of_the_same_shape():
    shapes = {f"{kind}{n}": (rows, 2) for kind, rows in [("s", 8), ("r", 2)] for n in range(16)}
    params = draw(0, shapes=shapes)
    specs = {name: jax.P("x") if name[0] == "s" else jax.P() for name in params}
    tx, mesh = gradtx.across_shards(gradtx.lamb(0.1), "x"), jax.sharding.Mesh(jax.devices(), "x")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=specs)
    def one_step(params):
        return train(tx, params, [jax.tree.map(jnp.cos, params)])[0]

    expected, _ = train(optax.lamb(0.1), params, [jax.tree.map(np.cos, params)], lib=optax)
    assert_close(one_step(params), expected, atol=1e-5)


@pytest.mark.parametrize(("platform", "has_barriers"), [("cpu", True), ("tpu", False)])
def test_a_tpu_gets_no_other_platforms_barriers(platform, has_barriers):
    tx = gradtx.adamw(0.1)
    export = jax.export.export(jax.jit(functools.partial(step, tx)), platforms=[platform])
    program = export(PARAMS, tx.init(PARAMS), PARAMS).mlir_module()
    assert ("optimization_barrier" in program) == has_barriers
