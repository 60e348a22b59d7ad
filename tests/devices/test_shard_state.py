"""ZeRO-1. The contract suite runs every transformation."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType

import gradtx
from tests.checkpoints.stores import STORES
from tests.devices.meshes import (
    both_axis_types,
    jitted_train,
    mesh_of,
    place,
    same_sharding,
    share_on_one_device,
)
from tests.support import assert_close, draw, draws, step, train

SHAPES = {"even": (64, 72), "odd": (131, 37), "long": (1001,), "small": (3,), "scalar": ()}
ADAMW = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.01))


def on(mesh, dtype=jnp.float32):
    return [place(tree, mesh, jax.P()) for tree in draws(3, dtype, SHAPES)]


@both_axis_types
@pytest.mark.parametrize(
    ("inner", "dtype"),
    [
        (ADAMW, jnp.float32),
        (gradtx.MultiSteps(ADAMW, 2), jnp.bfloat16),
        (gradtx.quantize_state(ADAMW, 16), jnp.float32),
        (gradtx.chain(optax.adam(0.01)), jnp.float32),
    ],
    ids=["adamw", "16-bit params", "quantized", "optax"],
)
@pytest.mark.exhaustive
def test_a_device_holds_under_30_percent_of_the_state(inner, dtype, kind):
    tx, (params, *gradients) = gradtx.shard_state(inner, "x"), on(mesh_of(kind), dtype)
    result, state = jitted_train(tx, params, gradients)
    for each in (state, jax.jit(tx.init)(params)):
        assert share_on_one_device(each) < 0.3
        assert same_sharding(each, tx.init(params))
    assert same_sharding(result, params)
    expected = jitted_train(inner, *jax.device_get((params, gradients)))[0]
    assert_close(result, expected, rtol=4 * jnp.finfo(dtype).eps.item(), atol=1e-5)


@both_axis_types
def test_params_that_are_split_along_another_axis_stay_so(kind):
    specs = {"a": jax.P(None, "model"), "b": jax.P("model"), "c": jax.P()}
    params = place(
        draw(0, shapes=dict.fromkeys(specs, (16, 24))), mesh_of(kind, data=2, model=2), specs
    )
    result, state = jitted_train(gradtx.shard_state(ADAMW, "data"), params, [params])
    assert same_sharding(result, params)
    assert_close(result, train(ADAMW, *jax.device_get((params, [params])))[0])
    assert share_on_one_device(state.mu["a"]) == 0.25
    assert share_on_one_device(state.mu["b"]) == (0.25 if kind == AxisType.Explicit else 0.5)


@both_axis_types
def test_the_params_of_a_loop_stay_whole(kind):
    tx, params = gradtx.shard_state(ADAMW, "x"), on(mesh_of(kind))[0]

    def loop(*carry):
        return jax.lax.scan(lambda c, _: (step(tx, *c, c[0]), None), carry, length=2)[0]

    result, state = jax.jit(loop)(params, tx.init(params))
    assert same_sharding(result, params)
    assert share_on_one_device(state) < 0.3


def test_flax_nnx_holds_a_padded_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    with jax.set_mesh(mesh_of()):
        model = nnx.Linear(131, 37, rngs=nnx.Rngs(0))
        start = model.kernel[...]
        optimizer = nnx.Optimizer(model, gradtx.shard_state(gradtx.adam(0.1), "x"), wrt=nnx.Param)
        for _ in range(2):
            grads = nnx.grad(lambda m: m.kernel[...].sum())(model)
            nnx.jit(type(optimizer).update)(optimizer, model, grads)
    assert_close(model.kernel[...], start - 0.2, atol=1e-6)
    assert share_on_one_device(nnx.state(optimizer)) < 0.3


def test_a_state_moves_between_meshes_and_forms(tmp_path):
    tx, (params, grads, _) = gradtx.shard_state(ADAMW, "x"), on(mesh_of())
    state = step(tx, params, tx.init(params), grads)[1]
    assert state.mu["odd"].shape == SHAPES["odd"]
    expected = step(tx, params, state, grads)[0]

    params, grads, _ = on(mesh_of(x=2))
    for store in STORES:
        restored = gradtx.convert_state(tx, store(state, tx.init(params), tmp_path), params)
        assert same_sharding(restored, tx.init(params))
        assert_close(step(tx, params, restored, grads)[0], expected, atol=1e-7)
    params, grads = jax.device_get((params, grads))
    whole = gradtx.convert_state(ADAMW, state, params)
    assert_close(step(ADAMW, params, whole, grads)[0], expected, atol=1e-7)


def test_an_axis_that_cannot_be_used_is_named():
    tx = gradtx.shard_state(ADAMW, "data")
    with pytest.raises(ValueError, match=r"mesh with the axes \['data'\].*theirs has \['x'\]"):
        tx.init(on(mesh_of())[0])
    with pytest.raises(ValueError, match=r"jax\.device_put"):
        tx.init(jnp.ones(8))
    with pytest.raises(ValueError, match="not inside shard_map or pmap"):
        jax.pmap(tx.init, "data")(jnp.ones((4, 8)))
