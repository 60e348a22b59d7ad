"""Meshes of four CPU devices, and a tree that mixes split and replicated leaves."""

import functools
import math
import re

import jax
import pytest
from jax.sharding import AxisType

from tests.support import draw, draws, step

SHAPES = {"b": (3,), "v": (8,), "w": (8, 12)}
SPECS = {"b": jax.P(), "v": jax.P("x"), "w": jax.P(None, "x")}
PARAMS, GRADIENTS = draw(0, shapes=SHAPES), draws(3, shapes=SHAPES)

both_axis_types = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name
)


def mesh_of(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"x": 4}
    if jax.device_count() < math.prod(sizes.values()):
        pytest.skip("it needs more devices; JAX_PLATFORMS=cpu gives four")
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def place(tree, mesh, specs=SPECS):
    return jax.device_put(tree, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def jitted_train(tx, params, gradients):
    carry, jitted = (params, tx.init(params)), jax.jit(functools.partial(step, tx))
    for grads in gradients:
        carry = jitted(*carry, grads)
    return carry


def collectives(function, *args):
    """The kind of each exchange between devices in the compiled program."""
    text = jax.jit(function).lower(*args).compile().as_text()
    return re.findall(r" (all-[a-z-]+|collective-permute|reduce-scatter)\(", text)


def share_on_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def same_sharding(a, b):
    def same(x, y):
        return x.sharding.with_memory_kind("device").is_equivalent_to(
            y.sharding.with_memory_kind("device"), x.ndim
        )

    return jax.tree.all(jax.tree.map(same, a, b))
