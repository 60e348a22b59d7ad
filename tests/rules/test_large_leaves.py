"""Leaves above a size take other paths through the norms, which must give the same numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import gradtx
from tests.devices.meshes import mesh_of, place
from tests.support import assert_close, draw, draws, jitted, outputs

SHAPES = {"even": (136, 128), "odd": (131, 133), "long": (20_001,), "thin": (3, 3, 2048)}


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64])
@pytest.mark.parametrize("name", ["lamb", "adafactor", "clip_by_global_norm"])
def test_they_match_optax(name, dtype):
    trees = draws(3, dtype, SHAPES)
    wide = jax.tree.map(lambda x: x.astype(np.result_type(np.float32, dtype)), trees)
    # The params' own type would round the updates.
    tx = getattr(gradtx, name)(0.1)
    ours = outputs(tx, trees[1:], wide[0])
    theirs = outputs(jitted(getattr(optax, name)(0.1)), wide[1:], wide[0])
    assert_close(ours, theirs, rtol=1e-3, atol=1e-6)


@pytest.mark.exhaustive
def test_their_derivatives_match_optax():
    params, grads, weights = (draw(seed, shapes={"w": (131, 136)}) for seed in range(3))

    def slope(lib):
        tx = lib.adafactor(0.1, clipping_threshold=0.5)
        return jax.grad(lambda g: gradtx.tree.vdot(outputs(tx, [g], params)[0], weights))(grads)

    assert_close(slope(gradtx), slope(optax), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("way", ["shard_map", "Auto", "Explicit"])
@pytest.mark.exhaustive
def test_their_shards_give_one_devices_result(way, dtype):
    def first_update(tx, params):
        return tx.update(params, tx.init(params), params)[0]

    whole = draw(0, dtype, {"a": (512, 136), "b": (512, 136)})
    mesh = mesh_of(getattr(AxisType, way, AxisType.Auto))
    for tx in (gradtx.lamb(0.1), gradtx.quantize_state(gradtx.lamb(0.1), 16), gradtx.adafactor()):
        update = functools.partial(first_update, tx)
        if way == "shard_map" and tx.name == "adafactor":
            continue
        if way == "shard_map":
            update = functools.partial(first_update, gradtx.across_shards(tx, "x"))
            update = jax.shard_map(update, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        result = jax.jit(update)(place(whole, mesh, jax.P("x")))
        assert_close(result, first_update(tx, whole), atol=5e-3 if dtype is np.float32 else 0.04)
