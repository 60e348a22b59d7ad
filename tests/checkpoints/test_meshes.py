"""A sharded state moves from four devices in a row to a grid, and from there to one device."""

import chex
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import gradtx
from tests.checkpoints.stores import through_flax, through_orbax, through_pickle
from tests.support import draw, draws, train

SHAPES = {"b": (8,), "w": (4, 6)}
MESHES = [
    ((4,), {"b": jax.P("x"), "w": jax.P("x")}),
    ((2, 2), {"b": jax.P("y"), "w": jax.P("x", "y")}),
    ((1,), {"b": jax.P(), "w": jax.P()}),
]
# No link sums over a leaf, since the order of a sum depends on the mesh.
TX = gradtx.MultiSteps(gradtx.chain(gradtx.clip(1.0), gradtx.adamw(0.1)), 2)


def mixed(tree):
    return tree | {"b": tree["b"].astype(jnp.bfloat16)}


def shardings(tree):
    return jax.tree.map(lambda x: x.sharding, tree)


def assert_sharded_like(slot, params):
    for name, x in slot.items():
        assert x is None or x.sharding.is_equivalent_to(params[name].sharding, x.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
@pytest.mark.parametrize("store", [through_orbax, through_flax, through_pickle])
@pytest.mark.exhaustive
def test_a_run_moves_between_meshes(store, kind, tmp_path):
    start, gradients = mixed(draw(0, shapes=SHAPES)), list(map(mixed, draws(9, shapes=SHAPES)))
    run = None
    for leg, (shape, specs) in enumerate(MESHES):
        mesh = jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape))
        placement = {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}
        params = jax.device_put(start, placement)
        with jax.set_mesh(mesh):
            target = {"params": params, "state": TX.init(params)}
        run = target if run is None else store(run, target, tmp_path)
        if store is not through_orbax:
            # These two hold whole arrays, and know nothing of meshes.
            run = jax.device_put(run, shardings(target))
        with jax.set_mesh(mesh):
            its_gradients = [jax.device_put(g, placement) for g in gradients[3 * leg : 3 * leg + 3]]
            params, state = train(TX, run["params"], its_gradients, run["state"])
        for held in (run["state"], state):
            for slot in (held.mu, held.nu, held.acc_grads, held.unrounded["bfloat16"]):
                assert_sharded_like(slot, target["params"])
        run = {"params": params, "state": state}
    unbroken = train(TX, start, gradients)
    chex.assert_trees_all_equal(*jax.device_get(((params, state), unbroken)), strict=True)
